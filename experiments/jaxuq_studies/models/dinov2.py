"""The image encoder DINOv2-small, a vision transformer of twelve blocks, in Flax linen.

The model is that of Oquab et al., DINOv2: Learning Robust Visual Features without
Supervision, 2024.
"""

from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxuq import InputError
from jaxuq_studies.annotations import PyTree
from jaxuq_studies.models import backbone, minilm

NAME = "facebook/dinov2-small"
LAYER = "dinov2"
PATCH = 14
_WIDTH, _DEPTH, _HEADS = 384, 12, 6
_GRID = 37  # Patches each way in training.
_BATCH = 16
_IN_A_BLOCK = {
    "norm1": "norm1",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "norm2": "norm2",
    "expand": "mlp.fc1",
}
_SCALED = {
    "mix": ("attention.output.dense", "layer_scale1"),
    "contract": ("mlp.fc2", "layer_scale2"),
}


class Block(nn.Module):
    """Self-attention and a perceptron, each of the normalised input and added to it."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        normed = nn.LayerNorm(name="norm1")(x)
        query, key, value = (
            nn.Dense(_WIDTH, name=name)(normed).reshape(*x.shape[:2], _HEADS, -1)
            for name in ("query", "key", "value")
        )
        heads = nn.dot_product_attention(query, key, value)
        x += nn.Dense(_WIDTH, name="mix")(heads.reshape(x.shape))
        wide = nn.Dense(4 * _WIDTH, name="expand")(nn.LayerNorm(name="norm2")(x))
        return x + nn.Dense(_WIDTH, name="contract")(nn.gelu(wide, approximate=False))


class DINOv2(nn.Module):
    """Maps `[n, height, width, 3]` pixels from 0 to 1 to the class token.

    Images are first resized to `side` pixels each way, a multiple of `PATCH`.
    """

    side: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = backbone.prepared(x, self.side)
        x = nn.Conv(_WIDTH, (PATCH, PATCH), PATCH, "VALID", name="patches")(x)
        x = jnp.pad(x.reshape(len(x), -1, _WIDTH), ((0, 0), (1, 0), (0, 0)))
        x += self.param("positions", nn.initializers.zeros, (1, *x.shape[1:]))
        for i in range(1, _DEPTH + 1):
            x = Block(name=f"block{i}")(x)
        return nn.LayerNorm(name="norm")(x[:, 0])


def _bicubic(old: int, new: int) -> np.ndarray:
    """`[new, old]` weights that resample as PyTorch does, whose kernel is not JAX's."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    gaps, slope = abs(taps - centres), -0.75
    near = (slope + 2) * gaps**3 - (slope + 3) * gaps**2 + 1
    far = slope * (gaps - 1) * (gaps - 2) ** 2
    sources = np.eye(old)[taps.clip(0, old - 1)]
    return np.einsum("nt,nto->no", np.where(gaps <= 1, near, far), sources)


def _positions(weights: Mapping[str, np.ndarray], side: int) -> np.ndarray:
    """What is added to each token: the class token itself, then one for each patch."""
    (table,) = weights["embeddings.position_embeddings"]
    resample = _bicubic(_GRID, side // PATCH)
    grid = table[1:].reshape(_GRID, _GRID, _WIDTH)
    grid = np.einsum("ai,bj,ijc->abc", resample, resample, grid, optimize=True)
    first = table[:1] + weights["embeddings.cls_token"][0]
    return np.vstack([first, grid.reshape(-1, _WIDTH)], dtype=np.float32)[None]


def variables(weights: Mapping[str, np.ndarray], side: int) -> PyTree:
    """The variables of `DINOv2(side)`, each LayerScale folded into its linear layer."""

    def block(prefix: str) -> PyTree:
        params = {
            ours: minilm.layer(weights, f"{prefix}.{theirs}")
            for ours, theirs in _IN_A_BLOCK.items()
        }
        for ours, (theirs, scale) in _SCALED.items():
            gain = weights[f"{prefix}.{scale}.lambda1"]
            linear = minilm.layer(weights, f"{prefix}.{theirs}")
            params[ours] = {name: x * gain for name, x in linear.items()}
        return params

    try:
        params = {f"block{i + 1}": block(f"encoder.layer.{i}") for i in range(_DEPTH)}
        params["norm"] = minilm.layer(weights, "layernorm")
        patches = minilm.layer(weights, "embeddings.patch_embeddings.projection")
        if weights["embeddings.position_embeddings"].shape[1:] != (
            _GRID**2 + 1,
            _WIDTH,
        ):
            raise InputError(f"The encoder is of another size. Give that of {NAME}.")
        params["positions"] = _positions(weights, side)
    except KeyError as error:
        raise InputError(
            f"The encoder has no tensor {error}. Give the weights of {NAME}."
        ) from error
    params["patches"] = patches | {"kernel": patches["kernel"].swapaxes(0, 1)}
    return {"params": params}


def encode(
    weights: Mapping[str, np.ndarray], images: np.ndarray, side: int
) -> np.ndarray:
    """The class token of every image."""
    forward = jax.jit(DINOv2(side).apply)
    on_device = jax.device_put(variables(weights, side))
    # The last batch is filled with the first rows, so that it compiles nothing.
    batches = np.resize(np.arange(len(images)), (-(-len(images) // _BATCH), _BATCH))
    tokens = [np.asarray(forward(on_device, images[rows])) for rows in batches]
    return np.concatenate(tokens)[: len(images)]
