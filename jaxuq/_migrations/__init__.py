"""All that reads or scores a file of an earlier format.

Importing the package registers the earlier states' names, by which `load` finds them,
and the earlier names of layers, by which `capture` does.
"""

from jaxuq._migrations import (
    calibration4,
    distances2,
    distances3,
    heads,
    layers,
    monitors,
    neighbors,
    novelty4,
    records,
    regression,
    regression4,
    version1,
)

__all__ = [
    "calibration4",
    "distances2",
    "distances3",
    "heads",
    "layers",
    "monitors",
    "neighbors",
    "novelty4",
    "records",
    "regression",
    "regression4",
    "version1",
]
