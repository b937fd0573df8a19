"""A pretrained ResNet-18 in Flax linen, and a linear classifier on its features.

The network is that of He et al., Deep Residual Learning for Image Recognition, 2016.
Weights are read under the names that torchvision and timm give them.
"""

from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxuq import Activations, InputError, capture
from jaxuq_studies.annotations import PyTree
from jaxuq_studies.models.model import dense

NAME = "timm/resnet18.a1_in1k"
LAYERS = ("stage1", "stage2", "stage3", "stage4")
WIDTHS = (64, 128, 256, 512)
_GREY_SIDE = 96
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def prepared(x: jax.Array, side: int) -> jax.Array:
    """Pixels from 0 to 1, resized and standardised as models of ImageNet take them."""
    x = jax.image.resize(x, (len(x), side, side, x.shape[3]), "bilinear")
    return (x - jnp.array(_IMAGENET_MEAN)) / jnp.array(_IMAGENET_STD)


def _conv(x: jax.Array, width: int, size: int, stride: int, name: str) -> jax.Array:
    return nn.Conv(width, (size, size), stride, size // 2, name=name)(x)


class Stage(nn.Module):
    """Two residual blocks. The first halves the map where it widens it."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for block in range(2):
            stride = self.width // x.shape[-1]
            y = nn.relu(_conv(x, self.width, 3, stride, f"first{block}"))
            if stride > 1:
                x = _conv(x, self.width, 1, stride, "shortcut")
            x = nn.relu(x + _conv(y, self.width, 3, 1, f"second{block}"))
        return x


class ResNet18(nn.Module):
    """Maps `[n, height, width, 1 or 3]` pixels from 0 to 1 to the last stage's mean.

    Images are first resized to `side` pixels each way.
    """

    side: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(_conv(prepared(x, self.side), WIDTHS[0], 7, 2, "stem"))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for name, width in zip(LAYERS, WIDTHS, strict=True):
            x = Stage(width, name=name)(x)
        return x.mean((1, 2))


def variables(weights: Mapping[str, np.ndarray]) -> PyTree:
    """The variables of `ResNet18`, each batch norm folded into its convolution."""

    def folded(conv: str, norm: str) -> dict[str, np.ndarray]:
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        mean, variance, scale, shift = (
            weights[f"{norm}.{part}"]
            for part in ("running_mean", "running_var", "weight", "bias")
        )
        gain = scale / np.sqrt(variance + 1e-5)
        return {"kernel": kernel * gain, "bias": shift - mean * gain}

    def stage(i: int) -> PyTree:
        convs = {
            f"{name}{b}": folded(f"layer{i}.{b}.conv{j}", f"layer{i}.{b}.bn{j}")
            for b in range(2)
            for j, name in enumerate(("first", "second"), 1)
        }
        if i > 1:
            convs["shortcut"] = folded(*(f"layer{i}.0.downsample.{j}" for j in (0, 1)))
        return convs

    try:
        stem = folded("conv1", "bn1")
        stages = {name: stage(i) for i, name in enumerate(LAYERS, 1)}
    except KeyError as error:
        raise InputError(
            f"The backbone has no tensor {error}. Give the weights of a ResNet-18."
        ) from error
    if "layer1.2.conv1.weight" in weights:
        raise InputError("The backbone is deeper. Give the weights of a ResNet-18.")
    return {"params": {"stem": stem, **stages}}


def encode(
    weights: Mapping[str, np.ndarray], images: np.ndarray, side: int
) -> Activations:
    """Each stage's mean over the image, for every image."""
    forward = capture(ResNet18(side), variables(weights), layers=LAYERS, batch_size=64)
    return jax.device_get(forward(images))


def summary(images: np.ndarray) -> np.ndarray:
    """The layer `input` that `capture` gives a `ResNet18`, without running one."""
    convolution = nn.Conv(1, (1, 1))
    weights = convolution.init(jax.random.key(0), images[:1])

    def call(model: nn.Module, x: jax.Array) -> None:
        model(x)

    forward = capture(convolution, weights, layers="input", call=call, batch_size=256)
    return np.asarray(forward(images).layers["input"])


def features(weights: Mapping[str, np.ndarray], grey: np.ndarray) -> np.ndarray:
    """The four stages side by side, for `[n, height, width]` images from 0 to 1."""
    layers = encode(weights, grey[..., None], _GREY_SIDE).layers
    return np.hstack([layers[name] for name in LAYERS])


class Probe(nn.Module):
    """A linear classifier on the last stage of `features`.

    Its layers are the four stages and, if a `summary` follows them, `input`.
    """

    classes: int
    last = "stage4"

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> Activations:
        *stages, rest = jnp.split(x, np.cumsum(WIDTHS), axis=1)
        layers = dict(zip(LAYERS, stages, strict=True))
        layers |= {"input": rest} if rest.shape[1] else {}
        return Activations(layers, dense(stages[-1], self.classes, "output"))
