"""The questions that every problem asks, and which methods answer each."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

import jaxuq
from jaxuq_studies.compare import resume
from jaxuq_studies.compare.experiment import Experiment
from jaxuq_studies.compare.questions import (
    brier,
    encoders,
    labels,
    peers,
    ranking,
    rare,
    shift,
    traffic,
)

NAMES = ("auroc", "junk", "few_rows", "shift", "rare", "brier", "traffic", "marked")
SLOW = ("worth",)  # Asked only by name
_COVERAGE = 0.9
_CHOICES = " as of 0.3"  # Earlier releases stored these peers with fewer choices.


def junk(method: str, experiment: Experiment) -> Iterator[resume.Row]:
    """What a calibrated detector says of each kind of junk, as means over its rows."""
    detector, kinds = experiment.calibrated(method), experiment.trial().junk
    rows = jax.tree.map(lambda *x: np.concatenate(x), *kinds.values())
    assessed = jaxuq.assess(detector, rows)
    found = {
        "accepted": assessed.reason == jaxuq.Reason.ACCEPTED,
        "novel": assessed.reason == jaxuq.Reason.NOVEL,
    }
    if method != "neighbors":
        sizes = jaxuq.label_set(detector, rows, _COVERAGE).sum(1)
        found |= {"p_correct": assessed.p_correct, "one_class": sizes == 1}
    by_kind = {
        k: np.asarray(x, float).reshape(len(kinds), -1) for k, x in found.items()
    }
    for i, kind in enumerate(kinds):
        row = {"method": method, "case": kind, "chance": 1 / rows.logits.shape[1]}
        yield row | {name: x[i].mean() for name, x in by_kind.items()}


def rows(question: str, method: str, experiment: Experiment) -> list[resume.Row]:
    """The rows of `method` for one of `NAMES` or `SLOW`, if it is asked that."""
    if question == "auroc":
        measure = peers.MEASURES.get(method, ranking.measure)
        version = _CHOICES if method in peers.MEASURES else ""
        on_each = functools.partial(encoders.on_each, measure)
        return experiment.rows(question, method, on_each, version)
    if question == "junk" and method in ("default", "neighbors", "softmax"):
        return experiment.rows(question, method, junk, resume.code_digest())
    if question == "few_rows" and method == "default":
        return experiment.rows(question, method, ranking.few_rows)
    if question == "shift" and method == "default":
        return experiment.rows(question, method, shift.measure, repr(shift.PEERS))
    if question == "rare" and method in ("default", "softmax"):
        return experiment.rows(question, method, rare.measure, resume.code_digest())
    if question == "brier" and method == "default":
        return experiment.rows(question, method, brier.measure)
    if question == "traffic" and method == "default":
        return experiment.rows(question, method, traffic.measure)
    if question == "marked" and method == "default":
        return experiment.rows(question, method, labels.marked)
    if question == "worth" and method == "default":
        return experiment.rows(question, method, labels.worth)
    return []
