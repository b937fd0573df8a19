"""Serves a guard over HTTP, tells Prometheus how it fares, and learns from labels.

    pip install fastapi uvicorn prometheus-client scikit-learn
    python examples/service.py FOLDER --port=8000

    POST /predict           {"inputs": [[...], ...]}, and answers which rows to label
    POST /labels/{request}  {"3": 7, "12": -111}, by row. -111 is `jaxuq.OTHER`.
    GET  /labels/{request}  Those that it has
    GET  /metrics

To serve your own model, replace `forward` and `prepare`. Run one process for each
FOLDER. It has no authentication, so it listens on loopback alone.

A label is acknowledged only once it is in the journal. After a crash, the service loads
its last checkpoint and learns the later labels again. It loses only the evidence of the
unlabelled rows since that checkpoint.
"""

import argparse
import json
import secrets
import socket
import sqlite3
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, cast

import fastapi
import jax
import numpy as np
import prometheus_client
import pydantic
import uvicorn
from prometheus_client.core import GaugeMetricFamily

import jaxuq

WIDTH = 64  # Of an input
BATCH = 32  # Requests are padded to this many rows, so that one program serves all.
AUDIT = 0.1  # The share of accepted rows to label
CHECKPOINT_EVERY = 100  # Requests
NO_LABEL = -100

Input = Annotated[list[float], pydantic.Field(min_length=WIDTH, max_length=WIDTH)]
Inputs = Annotated[
    list[Input], fastapi.Body(embed=True, min_length=1, max_length=BATCH)
]
Labels = dict[int, Annotated[int, pydantic.Field(strict=True, gt=-(2**31), lt=2**31)]]


@jax.jit
def forward(weights: dict[str, Any], x: np.ndarray) -> jaxuq.Activations:
    hidden = jax.nn.relu(x @ weights["w1"] + weights["b1"])
    return jaxuq.Activations({"hidden": hidden}, hidden @ weights["w2"] + weights["b2"])


def prepare(folder: Path) -> None:
    """Trains a perceptron on scikit-learn's digits, and saves it and its monitor."""
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    x, y = load_digits(return_X_y=True)
    train, held_out = np.split(np.random.default_rng(0).permutation(1400), [800])
    model = MLPClassifier([32], solver="lbfgs", random_state=0).fit(x[train], y[train])
    arrays = map(np.float32, [*model.coefs_, *model.intercepts_])
    weights: dict[str, Any] = dict(zip(["w1", "w2", "b1", "b2"], arrays, strict=True))
    detector = jaxuq.fit(forward(weights, x[train]), y[train])
    rows = forward(weights, x[held_out])
    detector = jaxuq.calibrate(detector, rows, labels=y[held_out], max_error=0.05)
    np.savez(folder / "weights.npz", **weights)
    np.save(folder / "familiar.npy", x[held_out[:BATCH]])
    monitor = jaxuq.watch(detector, on=("novelty", "accuracy"))
    jaxuq.save(monitor, folder / "monitor.safetensors", metadata={"entry": "0"})


def taught(monitor: jaxuq.Monitor, review: jaxuq.Review, labels: Any) -> jaxuq.Monitor:
    """With the evidence of these labels, and a detector that has learnt them."""
    labels = np.array(labels, int)
    monitor = jaxuq.observe(monitor, review=review, labels=labels)
    return monitor.with_detector(jaxuq.update(monitor.detector, review, labels))


class Service:
    """The monitor holds the detector. One lock guards it, and the journal."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.checkpoint = folder, folder / "monitor.safetensors"
        self.lock, self.requests = threading.Lock(), 0
        self.weights = jax.device_put(jaxuq.load_arrays(folder / "weights.npz"))
        self.monitor = cast(jaxuq.Monitor, jaxuq.load(self.checkpoint))
        self.entry = int(jaxuq.load_metadata(self.checkpoint)["entry"])
        self.journal = sqlite3.connect(folder / "labels.db", check_same_thread=False)
        self.journal.executescript("""
            CREATE TABLE IF NOT EXISTS journal (
                entry INTEGER PRIMARY KEY, request TEXT, labels TEXT
            );
            CREATE INDEX IF NOT EXISTS by_request ON journal (request);
        """)
        query = "SELECT * FROM journal WHERE entry > ? ORDER BY entry"
        for entry, request, labels in self.journal.execute(query, [self.entry]):
            self.monitor = taught(
                self.monitor, self.review(request), json.loads(labels)
            )
            self.entry = entry

        self.registry = prometheus_client.CollectorRegistry()
        self.rows, self.labels, self.compilations = (
            prometheus_client.Counter(name, text, by, "jaxuq", registry=self.registry)
            for name, text, by in (
                ("rows", "Rows judged", ["reason"]),
                ("labels", "Labels acknowledged", []),
                ("compilations", "Programs compiled while serving", []),
            )
        )
        self.warm_up(np.load(folder / "familiar.npy"))
        self.registry.register(self)
        jax.monitoring.register_event_duration_secs_listener(self.count_compilation)

    def warm_up(self, inputs: np.ndarray) -> None:
        """Compiles all that one row or many need, and keeps none of the results."""
        verdict, *_ = jaxuq.judge(self.monitor, self.padded(inputs))
        for some in inputs, inputs[[np.argmax(verdict.accepted)]]:
            rows, key = self.padded(some), jax.random.key(0)
            review = jaxuq.review(self.monitor.detector, rows, key, audit=1)
            taught(self.monitor, review, np.zeros(len(review.rows)))
        list(self.collect())

    def count_compilation(self, event: str, duration_secs: float, **_: Any) -> None:
        self.compilations.inc(int(event.endswith("backend_compile_duration")))

    def padded(self, inputs: Any) -> jaxuq.Activations:
        x = np.zeros((BATCH, WIDTH), np.float32)
        x[: len(inputs)] = inputs
        rows = forward(self.weights, x)
        return jaxuq.Activations(
            rows.layers, rows.logits, np.arange(BATCH) < len(inputs)
        )

    def review_path(self, request: uuid.UUID | str) -> Path:
        return self.folder / "reviews" / f"{request}.safetensors"

    def review(self, request: uuid.UUID | str) -> jaxuq.Review:
        if not self.review_path(request).exists():
            raise fastapi.HTTPException(404, f"Request {request} has no row to label.")
        return cast(jaxuq.Review, jaxuq.load(self.review_path(request)))

    def swap_in(self, monitor: jaxuq.Monitor) -> None:
        """Its arrays have the shapes of the last one's, so nothing compiles."""
        self.monitor, self.requests = monitor, self.requests + 1
        if self.requests % CHECKPOINT_EVERY == 0:
            jaxuq.save(monitor, self.checkpoint, metadata={"entry": str(self.entry)})

    def predict(self, inputs: Inputs) -> dict[str, Any]:
        """The guard's answers, and the rows that someone should label."""
        request, rows, real = uuid.uuid4(), self.padded(inputs), slice(len(inputs))
        key = jax.random.key(secrets.randbits(31))
        with self.lock:
            *answer, monitor = jaxuq.judge(self.monitor, rows)
            review = jaxuq.review(monitor.detector, rows, key, audit=AUDIT)
            if not len(review.rows):  # No label will come, yet its rows must count.
                monitor = jaxuq.observe(monitor, review=review, labels=review.rows)
            self.swap_in(monitor)
        if len(review.rows):
            jaxuq.save(review, self.review_path(request))
        verdict, assessment = jax.device_get(answer)
        reasons = [jaxuq.Reason(x).name.lower() for x in assessment.reason[real]]
        for reason in reasons:
            self.rows.labels(reason).inc()
        return {
            "request": request,
            "predictions": verdict.prediction[real].tolist(),
            "accepted": verdict.accepted[real].tolist(),
            "p_correct": assessment.p_correct[real].tolist(),
            "reasons": reasons,
            "to_label": review.rows.tolist(),
        }

    def so_far(self, request: uuid.UUID, review: jaxuq.Review) -> dict[int, int]:
        query = "SELECT labels FROM journal WHERE request = ? ORDER BY entry DESC"
        latest = self.journal.execute(query, [str(request)]).fetchone()
        labels = json.loads(latest[0]) if latest else [NO_LABEL] * len(review.rows)
        return dict(zip(review.rows.tolist(), labels, strict=True))

    def take_labels(self, request: uuid.UUID, labels: Labels) -> dict[str, int]:
        """Labels may come a few at a time, and be sent again. None can be changed."""
        review = self.review(request)
        with self.lock:
            before = self.so_far(request, review)
            for row, label in labels.items():
                if row not in before:
                    raise fastapi.HTTPException(422, f"Row {row} is not one to label.")
                if before[row] not in (NO_LABEL, label):
                    raise fastapi.HTTPException(409, f"Row {row} has another label.")
            after = [*(before | labels).values()]
            if new := sum(label != before[row] for row, label in labels.items()):
                try:
                    monitor = taught(self.monitor, review, after)
                except jaxuq.InputError as error:
                    raise fastapi.HTTPException(422, str(error)) from error
                with self.journal:  # The commit returns once the entry is on disk.
                    entry = self.entry + 1, str(request), json.dumps(after)
                    self.journal.execute("INSERT INTO journal VALUES (?, ?, ?)", entry)
                self.entry += 1
                self.swap_in(monitor)
        self.labels.inc(new)
        return {"new": new}

    def give_labels(self, request: uuid.UUID) -> dict[int, int]:
        """Those that have been acknowledged, by row."""
        with self.lock:
            labels = self.so_far(request, self.review(request))
        return {row: label for row, label in labels.items() if label != NO_LABEL}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Prometheus's client calls this for each scrape."""
        monitor = self.monitor
        yield GaugeMetricFamily("jaxuq_alarm", "1 once raised", float(monitor.alarm))
        text = "Labels that the monitor has counted"
        yield GaugeMetricFamily("jaxuq_labelled", text, float(monitor.labelled))
        text = "At 1, a test raises the alarm"
        gauge = GaugeMetricFamily("jaxuq_evidence", text, labels=["test", "span"])
        for span, tests in (("greatest", monitor.evidence), ("recent", monitor.recent)):
            for test, value in tests.items():
                gauge.add_metric([test, span], float(value))
        yield gauge

    def metrics(self) -> fastapi.Response:
        """In Prometheus's text format."""
        text = prometheus_client.generate_latest(self.registry)
        return fastapi.Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves a guard over HTTP.")
    parser.add_argument("folder", type=Path, help="Where its state is kept.")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one.")
    arguments = parser.parse_args()
    if not (arguments.folder / "monitor.safetensors").exists():
        arguments.folder.mkdir(parents=True, exist_ok=True)
        prepare(arguments.folder)
    service, app = Service(arguments.folder), fastapi.FastAPI(title="A jaxuq guard")
    app.post("/predict")(service.predict)
    app.post("/labels/{request}")(service.take_labels)
    app.get("/labels/{request}")(service.give_labels)
    app.get("/metrics")(service.metrics)
    with socket.create_server(("127.0.0.1", arguments.port)) as listener:
        print("http://{}:{}".format(*listener.getsockname()), flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    main()
