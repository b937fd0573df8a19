"""`examples/service.py`, on loopback: under several threads, and after a kill."""

import contextlib
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sklearn.datasets import load_digits
from support import ROOT

import jaxuq

DIGITS, LABELS = (x[1400:] for x in load_digits(return_X_y=True))
TURNED = DIGITS.reshape(-1, 8, 8).swapaxes(1, 2).reshape(-1, 64)


@contextlib.contextmanager
def served(folder):
    line = [sys.executable, ROOT / "examples" / "service.py", folder, "--port=0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()


def predict(client, x):
    return (
        client.post("/predict", json={"inputs": x.tolist()}).raise_for_status().json()
    )


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = itertools.chain(*(family.samples for family in families))
    return {" ".join([x.name, *x.labels.values()]): x.value for x in samples}


def ask_and_label(client, seed):
    """A request of any size, half of it turned. Gives its labels once acknowledged."""
    random = np.random.default_rng(seed)
    rows = random.choice(len(DIGITS), random.integers(1, 33), replace=False)
    is_turned = random.random(len(rows)) < 0.5
    answer = predict(client, np.where(is_turned[:, None], TURNED[rows], DIGITS[rows]))
    truth = np.where(is_turned, jaxuq.OTHER, LABELS[rows])
    labels = {str(row): int(truth[row]) for row in answer["to_label"]}
    if labels:
        client.post(f"/labels/{answer['request']}", json=labels).raise_for_status()
    return answer, labels


def check_refusals(client):
    answer = predict(client, TURNED[:4])
    url, row = f"/labels/{answer['request']}", str(answer["to_label"][0])
    for labels, status in [
        ({row: 10}, 422),
        ({"31": 1}, 422),
        ({row: jaxuq.OTHER}, 200),
        ({row: jaxuq.OTHER}, 200),
        ({row: 1}, 409),
    ]:
        assert client.post(url, json=labels).status_code == status
    assert client.get(url).json() == {row: jaxuq.OTHER}
    assert client.get(f"/labels/{'0' * 32}").status_code == 404
    assert client.post("/predict", json={"inputs": [[1.0]]}).status_code == 422


def until_killed(process, client):
    """Kills the server while four threads send labels. Gives those acknowledged."""
    done, seeds, enough = [], itertools.count(1000), threading.Event()

    def work():
        try:
            while True:
                done.append(ask_and_label(client, next(seeds)))
                if len(done) >= 8:
                    enough.set()
        except httpx.TransportError:
            pass
        finally:
            enough.set()

    with ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work) for _ in range(4)]
        enough.wait()
        process.kill()
    for worker in workers:
        worker.result()
    return done


@pytest.mark.slow
def test_it_learns_without_compiling_and_loses_no_label_to_a_kill(tmp_path):
    with served(tmp_path) as (process, client):
        before = predict(client, TURNED[:32])
        with ThreadPoolExecutor(4) as pool:
            done = [*pool.map(lambda seed: ask_and_label(client, seed), range(56))]
        found = metrics(client)
        accepted = sum(sum(x["accepted"]) for x, _ in [(before, {}), *done])
        assert found["jaxuq_rows_total accepted"] == accepted
        assert found["jaxuq_labels_total"] == sum(len(labels) for _, labels in done)
        assert found["jaxuq_alarm"] == 1
        assert found["jaxuq_evidence greatest accuracy"] > 1
        after = predict(client, TURNED[:32])
        assert np.mean(after["p_correct"]) < np.mean(before["p_correct"]) / 2
        check_refusals(client)
        assert metrics(client)["jaxuq_compilations_total"] == 0
        done += until_killed(process, client)

    acknowledged = sum(len(labels) for _, labels in done)
    assert 0 < jaxuq.load(tmp_path / "monitor.safetensors").labelled < acknowledged
    with served(tmp_path) as (_, client):
        for answer, labels in done:
            if labels:
                assert client.get(f"/labels/{answer['request']}").json() == labels
        found = metrics(client)
        assert found["jaxuq_alarm"] == 1
        assert found["jaxuq_labelled"] >= acknowledged  # Some may have had no reply.
