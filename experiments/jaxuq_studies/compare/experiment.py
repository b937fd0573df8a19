"""One problem in one split: its trial, its detectors and its stored rows."""

import functools
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jaxuq
from jaxuq import InputError
from jaxuq_studies.compare import resume
from jaxuq_studies.compare.trial import Trial
from jaxuq_studies.holdout import detectors

KEEP = 0.95


class Experiment:
    """Builds the trial only if a row is missing, and shares fits among the questions.

    Attributes:
      folder: Where its rows are kept.
      key: A fingerprint of what decides the trial.
    """

    def __init__(
        self, problem: str, split: int, out: Path, key: str, build: Callable[[], Trial]
    ) -> None:
        self.problem, self.split, self.key = problem, split, key
        self.folder, self.trial = out / "compared", functools.cache(build)
        self.fitted = functools.lru_cache(2)(self._fit)
        self.calibrated = functools.lru_cache(1)(self._calibrate)

    def _fit(self, method: str, **settings: Any) -> jaxuq.Detector:
        trial = self.trial()
        return detectors.fitted(method, *trial.train, trial.last, **settings)

    def _calibrate(self, method: str) -> jaxuq.Detector:
        """With the held-out labels, but for the default of those who have none."""
        held_out = self.trial().held_out
        assert held_out
        labels = None if method == "neighbors" else held_out.labels
        detector = self.fitted(method)
        return jaxuq.calibrate(detector, held_out.activations, keep=KEEP, labels=labels)

    def rows(
        self,
        question: str,
        method: str,
        measure: Callable[[str, "Experiment"], Iterable[resume.Row]],
        version: str = "",
    ) -> list[resume.Row]:
        """What `measure` gives, or gave. A method that refuses the rows is left out."""

        def measured() -> list[resume.Row]:
            test = self.trial().test
            accuracy = test.correct[test.known].mean()
            try:
                return [{"accuracy": accuracy} | row for row in measure(method, self)]
            except InputError as error:
                message = f"{method} is left out. {error}"
                warnings.warn(message, jaxuq.InputWarning, stacklevel=1)
                return []

        name = f"{self.problem}_{self.split}_{self.key}_{question}".removesuffix(
            "_auroc"
        )
        found = resume.rows(self.folder / f"{name}.json", method, measured, version)
        place = {"problem": self.problem, "split": self.split, "question": question}
        return [place | row for row in found]
