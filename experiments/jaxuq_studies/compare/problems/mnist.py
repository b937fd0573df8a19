"""The five problems on MNIST and Fashion-MNIST, with one class held out at a time."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np

from jaxuq import Activations, InputError, capture, load_arrays
from jaxuq_studies.compare.trial import Head, LabelledRows, Trial, kept
from jaxuq_studies.data import junk, shifts, sources
from jaxuq_studies.data.datasets import Dataset, Split, digest, hold_out
from jaxuq_studies.models import backbone, hub
from jaxuq_studies.models.model import CNN, MLP, activations
from jaxuq_studies.models.networks import Trainer, store_for
from jaxuq_studies.models.training import Recipe

FASHION = "/usr/share/datasets/fashion-mnist"  # Where Debian's package puts it.
_BACKBONE_ROWS = 12_000, 5_000  # The first training and test images.
_HELD_OUT_SHARE = 4  # One in so many of the known classes' test images.
_SHIFTED_ROWS = 640  # The same in every split, which tests over 400 of them.


class Problem(NamedTuple):
    """A network to train, given the number of classes, and when to stop."""

    data: str
    network: str  # The name that its weights are kept under.
    model: Callable[[int], nn.Module]
    recipe: Recipe


_SMALL = functools.partial(MLP, 4, 256, rate=0.25)
_WIDE = functools.partial(MLP, 2, 1024, rate=0.5)
PROBLEMS = {
    "4x256": Problem("mnist", "4x256_0.25", _SMALL, Recipe()),
    "2x1024": Problem("mnist", "2x1024_0.5", _WIDE, Recipe()),
    "fashion": Problem("fashion", "4x256_0.25", _SMALL, Recipe(target=0.85)),
    "cnn": Problem("mnist", "cnn", CNN, Recipe(target=0.97)),
    "resnet18": Problem("features", "probe", backbone.Probe, Recipe(3e-3, target=0.85)),
}


@dataclasses.dataclass(frozen=True)
class Library:
    """Where the problems' data are, and a `cache` folder for the backbone's."""

    mnist: str
    fashion: str
    resnet18: str
    cache: Path

    def check(self, kinds: Iterable[str]) -> None:
        """Says at once how to get what is missing."""
        wanted = set(kinds)
        if (
            wanted - {"mnist"}
            and self.fashion == FASHION
            and not Path(FASHION).exists()
        ):
            raise InputError(
                "Fashion-MNIST is missing. Run `apt install dataset-fashion-mnist`, "
                "give --fashion=FOLDER, or choose --problems=4x256,2x1024,cnn."
            )

    def load(self, data: str, developing: bool = False) -> Dataset:
        dataset = self._images(data)
        if data == "features":
            pairs = zip(("train", "test"), _BACKBONE_ROWS, dataset[:2], strict=True)
            train, test = (
                Split(self._features(dataset, name, pixels[:rows]), labels[:rows])
                for name, rows, (pixels, labels) in pairs
            )
            dataset = Dataset(train, test, train.images.shape[1:])
        return development(dataset) if developing else dataset

    def junk(self, data: str, developing: bool = False) -> np.ndarray:
        """The kinds of `junk.IMAGES`, as the networks on `data` take their inputs."""
        dataset = self._images(data)
        familiar = (dataset.train if developing else dataset.test).images
        pixels = junk.images(familiar.reshape(-1, *dataset.shape), int(developing))
        return self._inputs(data, dataset, "junk", pixels)

    def shifted(
        self, data: str, developing: bool, rows: np.ndarray
    ) -> dict[str, np.ndarray]:
        """These test `rows` under each kind of shift, likewise."""
        dataset = self._images(data)
        test = (development(dataset) if developing else dataset).test
        kinds = shifts.shifted(
            test.images[rows].reshape(-1, *dataset.shape), developing
        )
        return {k: self._inputs(data, dataset, "shift", x) for k, x in kinds.items()}

    def _inputs(
        self, data: str, dataset: Dataset, what: str, pixels: np.ndarray
    ) -> np.ndarray:
        if data != "features":
            return pixels.reshape(len(pixels), -1)
        name = f"{what}-{hashlib.sha256(pixels.data).hexdigest()[:12]}"
        return self._features(dataset, name, pixels)

    def _images(self, data: str) -> Dataset:
        return sources.load(self.mnist if data == "mnist" else self.fashion)

    def _features(self, images: Dataset, name: str, pixels: np.ndarray) -> np.ndarray:
        weights = hub.weights(self.resnet18)
        folder = self.cache / "features" / f"{hub.digest(weights)}-{digest(images)}"
        grey = pixels.reshape(-1, *images.shape[:2])
        path = kept(
            folder / f"{name}.safetensors",
            lambda: {"features": backbone.features(weights, grey)},
        )
        stages = load_arrays(path)["features"]
        return np.hstack([stages, backbone.summary(grey[..., None])])


def development(dataset: Dataset) -> Dataset:
    """The training images alone, with every fifth standing in for the test images."""
    spare = np.arange(len(dataset.train.labels)) % 5 == 0
    images, labels = dataset.train
    train, test = (Split(images[rows], labels[rows]) for rows in (~spare, spare))
    return Dataset(train, test, dataset.shape)


def trial(
    name: str,
    dataset: Dataset,
    label: int,
    out: Path,
    captured: bool = True,
    junk_inputs: np.ndarray | None = None,
    shifted_inputs: Callable[[np.ndarray], dict[str, np.ndarray]] = lambda _: {},
) -> Trial:
    """The activations of the problem `name`, trained without the class `label`.

    The network is kept under `out`, where `jaxuq paper` would keep it. Its layers are
    those that `capture` picks by default, or unless `captured` those it reports. The
    ResNet's stages are captured either way. The held-out rows are a quarter of the
    known classes' test images, which are then not tested.
    """
    problem, task = PROBLEMS[name], hold_out(dataset, [label])
    model = problem.model(len(task.classes))
    store = store_for(out, digest(dataset), 0, problem.recipe, ())
    trainer = Trainer(model, problem.recipe, 0, store / f"{problem.network}_{label}")
    params = next(trainer.members(task.train, 1)).params
    forward: Callable[..., Activations] = functools.partial(activations, model, params)
    last = model.last
    if captured and problem.data != "features":
        forward = capture(model, params, call=lambda model, x: model(x).logits)
        last = "logits:input"
    train, rest = (
        LabelledRows(jax.device_get(forward(x.images)), x.labels)
        for x in (task.train, task.test)
    )
    known = np.random.default_rng(0).permutation(np.flatnonzero(rest.known))
    spare = known[::_HELD_OUT_SHARE]
    tested = np.delete(np.arange(len(rest.labels)), spare)

    def shifted() -> dict[str, LabelledRows]:
        pool = np.random.default_rng(1).permutation(len(rest.labels))[:_SHIFTED_ROWS]
        usable = rest.known[pool] & ~np.isin(pool, spare)
        return {
            kind: LabelledRows(jax.device_get(forward(x)), rest.labels[pool]).take(
                usable
            )
            for kind, x in shifted_inputs(pool).items()
        }

    found = Trial(train, rest.take(spare), rest.take(tested), last, shifted=shifted)
    if junk_inputs is None:
        return found
    head = Head(last, **params["params"]["output"])
    return found.with_junk(jax.device_get(forward(junk_inputs)), junk.IMAGES, head, 0)
