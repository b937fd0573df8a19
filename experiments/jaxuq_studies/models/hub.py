"""A pretrained model's files, from the Hugging Face hub or from this machine."""

import hashlib
import importlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import numpy as np

from jaxuq import InputError, load_arrays
from jaxuq_studies.files import expanded

# The commits that the published figures were measured on.
REVISIONS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "714eb0fa89d2f80546fda750413ed43d93601a13"
    ),
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "sentence-transformers/all-MiniLM-L6-v2": (
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
    ),
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}
served: dict[str, str] = {}  # The commit of each model read so far, for result files.


def extra(name: str) -> ModuleType:
    """Imports a package of the `pretrained` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            "Pretrained models need the pretrained extra. In a checkout, run "
            "`pip install '.[pretrained]'`."
        ) from error


def file(source: str, name: str) -> Path:
    """The file `name` of `source`, which is a folder or a model's name on the hub."""
    if (folder := expanded(source)).is_dir():
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}. Copy it there from the hub.")
        return folder / name
    download = extra("huggingface_hub").hf_hub_download
    pinned = served.get(source, REVISIONS.get(source))
    try:
        path = Path(download(source, name, revision=pinned))
    except Exception as error:  # The hub passes on those of whichever client it uses.
        raise InputError(
            f"{source} is no folder, and the Hugging Face hub did not give its {name} "
            f"at revision {pinned or 'main'} ({type(error).__name__}). Check the name "
            "and the network and try again, or give a folder that holds the file."
        ) from error
    served[source] = path.parents[name.count("/")].name
    return path


def weights(source: str) -> dict[str, np.ndarray]:
    """The tensors in a file of arrays, or in the `model.safetensors` of `source`."""
    path = expanded(source)
    is_file = path.is_file() or path.suffix.lower() in (".safetensors", ".npz")
    return load_arrays(path if is_file else file(source, "model.safetensors"))


def digest(tensors: Mapping[str, np.ndarray]) -> str:
    """A fingerprint of the weights, wherever they came from."""
    content = b"".join(tensors[name].data for name in sorted(tensors))
    return hashlib.sha256(content).hexdigest()[:12]
