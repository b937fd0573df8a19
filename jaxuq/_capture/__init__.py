"""Reading the hidden layers of a model.

An adapter turns the model into a pure function whose modules leave `taps`. Its traced
`program` becomes a graph, in which `layers` are found, named and chosen. `batch` finds
their rows, or `segments` their nodes, and `collection` runs the program, `pooling` each
chosen layer where it is computed. `pytorch` builds the same graph from a module's
operations, and reads the chosen layers by hooks.
"""

from jaxuq._capture.api import capture, list_layers
from jaxuq._capture.pooling import pool
from jaxuq._capture.taps import tap

__all__ = ["capture", "list_layers", "pool", "tap"]
