"""Whether a new class is found in unlabelled traffic, and stopped from then on."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

import jaxuq
from jaxuq import Activations, InputError
from jaxuq_studies.compare import resume
from jaxuq_studies.compare.experiment import KEEP, Experiment
from jaxuq_studies.compare.trial import LabelledRows, hidden
from jaxuq_studies.reporting import tables

_ROWS, _MOST_FRESH = 2000, 2048
_IN_TRAFFIC = 2 / 3  # The most of a trial's rows. The others stay fresh.
_NULL_SHARE, _DEPTH = 0.8, 10  # AdaDetect's, as in its authors' example
# Each case's share of novel rows, and whether they are of one class.
CASES = {
    "one class, 1%": (0.01, True),
    "one class, 5%": (0.05, True),
    "all classes, 10%": (0.1, False),
    "clean": (0, False),
}


class Draw(NamedTuple):
    """Traffic, which of it is novel, and fresh rows of each kind that there is."""

    traffic: Activations
    is_novel: np.ndarray
    fresh: dict[str, Activations]


def _joined(*parts: Activations) -> Activations:
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)


def draw(
    familiar: Activations, novel: LabelledRows, share: float, one: bool, seed: int
) -> Draw:
    """The traffic is smaller than `_ROWS` where the rows do not reach."""
    rng = np.random.default_rng(seed)
    known, order = (
        rng.permutation(len(x.logits)) for x in (familiar, novel.activations)
    )
    chosen = novel.labels[order] == novel.labels[order[:1]] if one else order >= 0
    new, others = (order[chosen], order[~chosen]) if share else (order[:0], order)
    enough = _IN_TRAFFIC * len(new) / share if share else _ROWS
    size = int(min(_ROWS, _IN_TRAFFIC * len(known) / (1 - share), enough))
    count = round(share * size)
    fresh = {
        "familiar": familiar[known[size - count :][:_MOST_FRESH]],
        "new": novel.activations[new[count:][:_MOST_FRESH]],
        "other": novel.activations[others[:_MOST_FRESH]],
    }
    return Draw(
        _joined(novel.activations[new[:count]], familiar[known[: size - count]]),
        np.arange(size) < count,
        {name: rows for name, rows in fresh.items() if len(rows.logits)},
    )


def _adadetect(held_out: Activations, drawn: Draw) -> dict[str, np.ndarray]:
    """Which fresh rows AdaDetect accepts (Marandon, Lei, Mary and Roquain, 2024).

    A random forest tells most held-out rows from the traffic and the other ones. It
    has no threshold for fresh rows, so it gets the one that keeps `KEEP` of them.
    """
    try:
        from sklearn.ensemble import RandomForestClassifier
    except ImportError as error:
        raise InputError("AdaDetect needs `pip install scikit-learn`.") from error

    def features(rows: Activations) -> np.ndarray:
        return np.hstack([x for _, x in sorted(hidden(rows).items())])

    nulls = np.random.default_rng(0).permutation(features(held_out))
    x = np.vstack([nulls, features(drawn.traffic)])
    forest = RandomForestClassifier(max_depth=_DEPTH, random_state=0)
    forest.fit(x, np.arange(len(x)) >= _NULL_SHARE * len(nulls))
    odd = {k: forest.predict_proba(features(x))[:, 1] for k, x in drawn.fresh.items()}
    return {k: x <= np.quantile(odd["familiar"], KEEP) for k, x in odd.items()}


def measure(method: str, experiment: Experiment) -> Iterator[resume.Row]:
    """For each case, what `discover` finds, and the shares of fresh rows accepted."""
    trial, detector = experiment.trial(), experiment.fitted(method)
    assert trial.held_out
    held_out, novel = trial.held_out.activations, trial.novel_rows()
    familiar = trial.test.activations[trial.test.known]
    plain = jaxuq.calibrate(detector, held_out, KEEP)
    for case, (share, one) in CASES.items():
        if share and not len(novel.labels):
            continue
        drawn = draw(familiar, novel, share, one, experiment.split)
        clusters = jaxuq.discover(detector, drawn.traffic, held_out)
        adapted = jaxuq.adapt(detector, drawn.traffic, held_out, clusters, keep=KEEP)
        accepted = {
            name: {
                k: np.asarray(jaxuq.accept(guard, x)) for k, x in drawn.fresh.items()
            }
            for name, guard in (("plain", plain), ("adapted", adapted))
        }
        if share:
            accepted["adadetect"] = _adadetect(held_out, drawn)
        yield {
            "method": method,
            "case": case,
            "rows": len(drawn.is_novel),
            "clusters": len(clusters),
            "purity": drawn.is_novel[clusters[0].rows].mean() if clusters else np.nan,
            **{
                f"{kind}_{name}": x.mean()
                for name, kinds in accepted.items()
                for kind, x in kinds.items()
            },
        }


def summary(rows: pd.DataFrame) -> pd.DataFrame:
    """In percent, by case and problem, as means over the splits."""
    titles = {
        "found": "Found",
        "purity": "Purity",
        "new_plain": "New, accepted",
        "new_adapted": "After `adapt`",
        "new_adadetect": "AdaDetect",
        "other_plain": "Other novel, accepted",
        "other_adapted": "Those, after `adapt`",
        "other_adadetect": "Those, by AdaDetect",
        "familiar_adapted": "Familiar, after `adapt`",
    }
    figures = rows.assign(found=rows["clusters"] > 0).reindex(columns=[*titles])
    groups = figures.groupby([rows["case"], rows["problem"]], sort=False)
    return 100 * groups.mean().rename(columns=titles)


def text(rows: pd.DataFrame) -> list[str]:
    """A table for each case. Purity is the novel share of the first cluster."""
    found = []
    for case, some in summary(rows).groupby("case", sort=False):
        cells = some.droplevel("case").dropna(axis=1, how="all")
        cells.loc["Mean"] = cells.mean()
        body = cells.map(tables.number, digits=1).itertuples()
        found.append(tables.markdown([f"Traffic: {case}", *cells], [*body]))
    return found
