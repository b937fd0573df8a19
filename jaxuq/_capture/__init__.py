"""Reading the hidden layers of Flax linen, Flax NNX and Equinox models."""

from jaxuq._capture.api import capture, list_layers

__all__ = ["capture", "list_layers"]
