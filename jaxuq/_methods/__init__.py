"""The detection methods, one to a file."""

from jaxuq._methods.base import Method
from jaxuq._methods.latent_gaussian import LatentGaussian
from jaxuq._methods.max_softmax import MaxSoftmax

# The names stand in saved files and on command lines, so they never change.
METHODS: dict[str, type[Method]] = {"latent": LatentGaussian, "softmax": MaxSoftmax}


def name_of(method: Method) -> str:
    """The name under which `METHODS` lists a method's class."""
    return {kind: name for name, kind in METHODS.items()}[type(method)]
