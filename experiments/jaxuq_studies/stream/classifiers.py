"""Guards of a classifier through a stream, with labels after each batch."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from scipy import optimize, special

import jaxuq
from jaxuq import Activations
from jaxuq_studies.stream.problems import Stream

METHODS = "frozen", "softmax", "refit", "update", "amend"
_REMEMBERED = 512  # Labels, as many as `update` holds
_STEPS, _RIDGE = 30, 1 / 128  # Of the mean squared length of a row


class LastLayer:
    """A change to the model's last layer, refitted to the latest labels.

    It is a ridge logistic regression that leans towards the trained weights.
    """

    def __init__(self, stream: Stream) -> None:
        rows = stream.traffic.activations
        self._logits, self._labels = np.asarray(rows.logits), stream.traffic.labels
        self._x = np.pad(rows.layers[stream.last], ((0, 0), (0, 1)), constant_values=1)
        trained_on = stream.train.activations.layers[stream.last]
        self._ridge = _RIDGE * np.square(trained_on).sum(1).mean()
        self._change = np.zeros((self._x.shape[1], self._logits.shape[1]))
        self._labelled = np.zeros(0, int)

    def logits(self, rows: np.ndarray) -> np.ndarray:
        return np.float32(self._logits[rows] + self._x[rows] @ self._change)  # type: ignore[return-value]

    def refit(self, rows: np.ndarray) -> None:
        known = rows[self._labels[rows] != jaxuq.OTHER]
        rows = self._labelled = np.r_[self._labelled, known][-_REMEMBERED:]
        x, true = self._x[rows], np.eye(self._logits.shape[1])[self._labels[rows]]

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            change = flat.reshape(self._change.shape)
            logs = special.log_softmax(self._logits[rows] + x @ change, 1)
            gradient = x.T @ (np.exp(logs) - true) + self._ridge * change
            return self._ridge * flat @ flat / 2 - np.sum(logs * true), gradient.ravel()

        options = {"maxiter": _STEPS}
        start = self._change.ravel()
        found = optimize.minimize(
            loss, start, jac=True, method="L-BFGS-B", options=options
        )
        self._change = found.x.reshape(self._change.shape)


def _calibrated(stream: Stream, method: str, default: jaxuq.Detector) -> jaxuq.Detector:
    """The two peers read the logits alone, and get our rule for thresholds."""
    held_out, labels = stream.held_out
    if method in ("softmax", "refit"):
        train, held_out = (
            Activations({}, x.logits) for x in (stream.train[0], held_out)
        )
        default = jaxuq.fit(train, stream.train.labels, jaxuq.MaxSoftmax())
    goal = {"max_error": stream.max_error, "amend": method == "amend"}
    return jaxuq.calibrate(default, held_out, labels=labels, **goal)  # type: ignore[arg-type]


def run(
    stream: Stream, method: str, default: jaxuq.Detector, audit: float, seed: int
) -> Iterator[dict[str, float]]:
    """Counts for each batch. A frozen guard's reviews are its rejected rows."""
    detector, (traffic, labels) = _calibrated(stream, method, default), stream.traffic
    layer = LastLayer(stream)
    for start in range(0, len(labels), stream.batch):
        rows = np.arange(start, min(start + stream.batch, len(labels)))
        batch = traffic[rows]
        if method in ("softmax", "refit"):
            batch = Activations({}, layer.logits(rows))
        verdict = jax.device_get(jaxuq.guard(lambda x: x, detector)(batch))
        reviewed = rows[~verdict.accepted]
        if method != "frozen":
            key = jax.random.fold_in(jax.random.key(seed), start)
            review = jaxuq.review(detector, batch, key, audit=audit)
            reviewed = rows[review.rows]
            detector = jaxuq.update(detector, review, labels[reviewed])
        if method == "refit":
            layer.refit(reviewed)
        wrong = verdict.prediction != labels[rows]
        yield {
            "start": start,
            "rows": len(rows),
            "reviewed": len(reviewed),
            "wrong": wrong.sum(),
            "accepted": verdict.accepted.sum(),
            "wrong_accepted": wrong[verdict.accepted].sum(),
        }


def compared(
    stream: Stream, methods: Sequence[str], audit: float, seed: int
) -> Iterator[dict[str, object]]:
    """A row of counts for each method and batch. The methods share one fit."""
    default = jaxuq.fit(*stream.train)
    for method in methods:
        place = {"seed": seed, "method": method, "max_error": stream.max_error}
        yield from (place | x for x in run(stream, method, default, audit, seed))
