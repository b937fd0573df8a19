"""The flags and the labels that set a threshold, for `fit` and `adapt`."""

from typing import Any

import numpy as np
from absl import flags

from jaxuq._cli import options
from jaxuq._detector.calibration.request import requested
from jaxuq._io import saved
from jaxuq._methods import Method

_GOALS = {
    "keep": (None, "The share of familiar rows to accept: 0.95 without --max_error."),
    "max_error": (None, "The error rate to allow among accepted rows. Needs labels."),
    "confidence": (None, "How sure --max_error must be: 0.95 unless set."),
}


def define(values: flags.FlagValues) -> None:
    options.define(values, flags.DEFINE_float, _GOALS)
    flags.DEFINE_bool("per_class", False, "A threshold for each class.", values)
    text = (
        "Let the guard give its own answer in the place of the model's. Needs labels."
    )
    flags.DEFINE_bool("amend", False, text, values)


def asked(values: flags.FlagValues) -> dict[str, Any]:
    """The keywords of `calibrate` that were given, checked."""
    found = options.given(values, (*_GOALS, "per_class", "amend"))
    # Labels and any earlier goal are read later, so all that can be wrong yet is these.
    requested(**found, labels=needs_labels(values) or None)
    return found


def needs_labels(values: flags.FlagValues) -> bool:
    """Whether these flags cannot do without held-out labels."""
    return values.max_error is not None or bool(values.amend)


def arrays(held_out: saved.Saved, labels: np.ndarray | None) -> dict[str, Any]:
    """The keywords of `calibrate` from a file. Its own spread is of use with labels."""
    own = {} if labels is None else held_out.own_spread
    return {"labels": labels, "groups": held_out.groups, **own}


def labels(held_out: saved.Saved, method: Method, needed: bool) -> np.ndarray | None:
    """The file's labels, checked. A threshold by --keep can do without any."""
    # Labels that refer to the logits say nothing where there are none.
    columns = held_out.activations.logits.shape[1]
    has_answers = columns or method.output.outcomes(columns)
    if needed or (held_out.labels is not None and has_answers):
        return held_out.known_labels(method.output)
    return None
