"""What a few labels buy: a measured accuracy, and a new class that is stopped."""

from collections.abc import Iterator

import jax
import numpy as np
import pandas as pd

import jaxuq
from jaxuq_studies.compare import resume
from jaxuq_studies.compare.experiment import Experiment
from jaxuq_studies.compare.trial import LabelledRows
from jaxuq_studies.reporting import tables

BUDGET = 100
MARKS = 1, 5, 20
_MOST_ROWS, _FEWEST_FRESH = 512, 10
# Draws go on while the worth is within three standard errors of a random label's.
_FIRST_DRAWS, _MOST_DRAWS = 200, 1600
_SLACK = 1e-6  # For the end of a range that is exact
_CLASSES = 3  # New ones, in each trial


def label_worth(detector: jaxuq.Detector, rows: LabelledRows) -> resume.Row:
    """How well reviews of `BUDGET` rows measure the accuracy.

    A label's *worth* is the variance of a simple random sample's accuracy, without
    replacement, over the mean squared error of the estimate.
    """
    count, truth = len(rows.labels), rows.correct.mean()
    accepted = np.asarray(jaxuq.accept(detector, rows.activations))
    error = np.sum(accepted & ~rows.correct) / max(accepted.sum(), 1)
    variance = truth * (1 - truth) / BUDGET * (count - BUDGET) / (count - 1)
    traffic = jax.device_put(rows.activations)

    def drawn(seed: int) -> tuple[float, bool, bool]:
        review = jaxuq.review(detector, traffic, jax.random.key(seed), budget=BUDGET)
        labels = rows.labels[review.rows]
        x = jaxuq.estimate_accuracy(detector, traffic, review=review, labels=labels)
        holds = x.low - _SLACK <= truth <= x.high + _SLACK
        low, high = x.error_low or 0, x.error_high or 0
        return (x.accuracy - truth) ** 2, holds, low - _SLACK <= error <= high + _SLACK

    found = [drawn(seed) for seed in range(_FIRST_DRAWS)]
    while len(found) < _MOST_DRAWS:
        squares = np.array(found)[:, 0]
        if abs(variance - squares.mean()) > 3 * squares.std() / len(found) ** 0.5:
            break
        found += [drawn(len(found) + i) for i in range(len(found))]
    squared_error, holds, error_holds = np.mean(found, 0)
    return {
        "truth": truth,
        "draws": len(found),
        "worth": variance / squared_error,
        "holds": holds,
        "error_holds": error_holds,
    }


def worth(method: str, experiment: Experiment) -> Iterator[resume.Row]:
    """On the known test rows, and on each shift of them."""
    trial, detector = experiment.trial(), experiment.calibrated(method)
    sets = {"none": trial.test.take(trial.test.known), **trial.shifted()}
    for name, rows in sets.items():
        some = np.random.default_rng(0).permutation(len(rows.labels))[:_MOST_ROWS]
        if len(some) > BUDGET and 0 < rows.correct[some].mean() < 1:
            found = label_worth(detector, rows.take(some))
            yield {"method": method, "case": name} | found


def marked(method: str, experiment: Experiment) -> Iterator[resume.Row]:
    """The share of a new class that is accepted, once some of it is marked `OTHER`."""
    trial, detector = experiment.trial(), experiment.calibrated(method)
    assert trial.held_out
    (held_out, labels), novel = trial.held_out, trial.novel_rows()
    random = np.random.default_rng(experiment.split)
    for label in random.permutation(np.unique(novel.labels))[:_CLASSES]:
        rows = random.permutation(np.flatnonzero(novel.labels == label))
        if len(rows) < MARKS[-1] + _FEWEST_FRESH:
            continue
        guards = {"marked_0": detector}
        for count in MARKS:
            shown, marks = novel.activations[rows[:count]], np.full(count, jaxuq.OTHER)
            guards[f"marked_{count}"] = jaxuq.adapt(
                detector, shown, held_out, [], marked=marks, labels=labels
            )
        fresh = novel.activations[rows[MARKS[-1] :][:_MOST_ROWS]]
        found = {
            k: np.mean(np.array(jaxuq.accept(x, fresh))) for k, x in guards.items()
        }
        familiar = trial.test.activations[trial.test.known][:_MOST_ROWS]
        kept = np.mean(np.array(jaxuq.accept(guards["marked_5"], familiar)))
        yield {"method": method, "case": str(label), "kept": kept} | found


def worth_text(rows: pd.DataFrame) -> list[str]:
    """For each problem, over its sets of rows."""
    columns = {
        "Worth, median": ("worth", "median"),
        "Mean": ("worth", "mean"),
        "Least": ("worth", "min"),
        "Accuracy in range": ("holds", "mean"),
        "Error rate in range": ("error_holds", "mean"),
    }
    every = pd.concat([rows, rows.assign(problem="All")])
    found = every.groupby("problem", sort=False).agg(**columns)
    cells = found.map(tables.number, digits=2)
    return [tables.markdown([f"{BUDGET} labels", *cells], [*cells.itertuples()])]


def marked_summary(rows: pd.DataFrame) -> pd.DataFrame:
    """In percent, by problem and then over the problems."""
    titles = {f"marked_{count}": f"{count} marked" for count in (0, *MARKS)}
    titles["kept"] = "Familiar, with 5"
    found = rows.groupby("problem", sort=False)[[*titles]].mean()
    found.loc["Mean"] = found.mean()
    return 100 * found.rename(columns=titles)


def marked_text(rows: pd.DataFrame) -> list[str]:
    cells = marked_summary(rows).map(tables.number, digits=0)
    return [tables.markdown(["A new class accepted, %", *cells], [*cells.itertuples()])]
