"""What `calibrate` was asked for. A detector keeps it, so that it can be repeated."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxuq._core import checks, own_spread
from jaxuq._core.types import InputError

DEFAULT_KEEP, _DEFAULT_CONFIDENCE = 0.95, 0.95
_ARRAYS = "labels", "groups", *own_spread.NAMES


class Request(NamedTuple):
    """The arguments of `calibrate`, checked and with their defaults.

    Attributes:
      keep: The share of rows to accept, or under `max_error` to call familiar.
      given: Which of `labels`, `groups`, `scale` and `quantiles` there were.
    """

    keep: float = DEFAULT_KEEP
    max_error: float | None = None
    confidence: float = _DEFAULT_CONFIDENCE
    per_class: bool = False
    given: tuple[str, ...] = ()
    amend: bool = False

    @property
    def goal(self) -> dict[str, float]:
        """The arguments that set the guarantee."""
        if self.max_error is None:
            return {"keep": self.keep}
        return {"confidence": self.confidence, "max_error": self.max_error}

    @property
    def has_own_spread(self) -> bool:
        """Whether a regressor gave its own `scale` or `quantiles`."""
        return any(name in self.given for name in own_spread.NAMES)

    def repeated(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """These keywords of `calibrate`, with this request in what they leave open."""
        asked = {name: x for name, x in arguments.items() if x is not None}
        for name in self.given:
            if name not in asked:
                raise InputError(
                    f"The detector was calibrated with `{name}`, and what that gave "
                    f"would be lost, as there is now no array named {name!r}. Give the "
                    "held-out rows', or first calibrate the detector without it."
                )
        is_other_goal = ("keep" if self.max_error else "max_error") in asked
        goal = {} if is_other_goal else self.goal
        return goal | {"per_class": self.per_class, "amend": self.amend} | asked


def requested(
    keep: float | None = None,
    *,
    per_class: bool = False,
    max_error: float | None = None,
    confidence: float | None = None,
    amend: bool = False,
    **arrays: Any,
) -> Request:
    """The request in these keywords of `calibrate`."""
    for name in arrays.keys() - _ARRAYS:
        raise TypeError(f"jaxuq.calibrate has no argument {name!r}.")
    if np.ndim(per_class):
        raise InputError("`per_class` is True or False. Pass an array as `groups`.")
    if amend and arrays.get("labels") is None:
        raise InputError("`amend` needs the held-out rows' `labels`. Give them.")
    given = tuple(name for name in _ARRAYS if arrays.get(name) is not None)
    bounds_errors = max_error is not None and "labels" in given and keep is None
    if not bounds_errors and (max_error is not None or confidence is not None):
        raise InputError(
            "Give either `keep`, to accept a share of the rows on average, or both "
            "`labels` and `max_error`, to bound the error rate at some `confidence`."
        )
    shares = {"keep": keep, "max_error": max_error, "confidence": confidence}
    goal = {name: value for name, value in shares.items() if value is not None}
    for name, value in goal.items():
        checks.check_share(name, value)
    floats = {name: float(value) for name, value in goal.items()}
    return Request(**floats, per_class=bool(per_class), given=given, amend=bool(amend))
