"""What each method costs in plain forward passes, and each default's size.

Run `python benchmarks/default.py [ARCH ...]` on an idle machine.
"""

import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from common import Case, Work, cases, race, timed

import jaxuq
from jaxuq_studies.holdout import scorers
from jaxuq_studies.models.model import activations, logits

REPEATS = 200  # Of a single row, which is too quick to time alone.


def megabytes(detector: jaxuq.Detector) -> str:
    with tempfile.TemporaryDirectory() as folder:
        jaxuq.save(detector, Path(folder) / "guard")
        return f"{(Path(folder) / 'guard').stat().st_size / 1e6:.1f} MB"


def other_defaults(case: Case) -> dict[str, Work]:
    """The network's hidden layers, as if it were a tagger, an encoder or a regressor.

    The tagger's labels are one-hot. The regressor's target is its first logit, with
    noise.
    """
    model, params, images = case.model, case.params, jnp.asarray(case.images)

    def tagger(rows: jaxuq.Activations) -> jaxuq.Activations:
        log_p = jax.nn.log_softmax(rows.logits)
        return jaxuq.Activations(rows.layers, log_p - np.log(0.5))

    def encoder(rows: jaxuq.Activations) -> jaxuq.Activations:
        return jaxuq.Activations(rows.layers)

    def regressor(rows: jaxuq.Activations) -> jaxuq.Activations:
        return jaxuq.Activations(rows.layers, rows.logits[:, :1])

    def targets(rows: jaxuq.Activations) -> np.ndarray:
        return np.random.default_rng(0).normal(regressor(rows).logits)

    def guarded(ask: Callable, read: Callable, detector: jaxuq.Detector) -> Work:
        call = jax.jit(lambda p, d, x: ask(d, read(activations(model, p, x))))
        return lambda: call(params, detector, images)

    train, test = case.train, case.test
    one_hot = np.eye(train.logits.shape[1], dtype=int)[case.labels]
    tags = jaxuq.fit(tagger(train), one_hot, jaxuq.LatentMultiLabel())
    embeddings = jaxuq.fit(encoder(train))
    numbers = jaxuq.fit(regressor(train), targets(train), jaxuq.LatentRegression())
    numbers = jaxuq.calibrate(numbers, regressor(test), labels=targets(test))
    for detector in (tags, embeddings, numbers):
        print(f"  {type(detector.method).__name__} saved: {megabytes(detector)}")
    return {
        "multi-label, accept": guarded(jaxuq.accept, tagger, tags),
        "embeddings, accept": guarded(jaxuq.accept, encoder, embeddings),
        "regressor, accept": guarded(jaxuq.accept, regressor, numbers),
        "regressor, interval": guarded(jaxuq.interval, regressor, numbers),
    }


def main(case: Case) -> None:
    model, params, images = case.model, case.params, jnp.asarray(case.images)
    fit = functools.partial(jaxuq.fit, case.train, case.labels)
    (default, cold), (_, warm) = timed(fit), timed(fit)
    print(f"  fit: {warm:.1f} s, or {cold:.1f} s cold. Saved: {megabytes(default)}")

    latent, fewer = fit(jaxuq.LatentGaussian()), fit(jaxuq.LatentDistances(patches=8))
    captured = jaxuq.capture(model, params, call=lambda model, x: model(x).logits)
    guard = jaxuq.guard(captured, jaxuq.fit(captured(case.train_images), case.labels))
    call = jax.jit(lambda guard, x: guard(x))
    # An ensemble's cost does not depend on its weights, so ten copies stand for it.
    stacked = jax.tree.map(lambda x: jnp.stack([x] * 10), params)
    forward = jax.jit(functools.partial(logits, model))
    guarded = jax.jit(lambda p, d, x: jaxuq.score(d, activations(model, p, x)))
    key = jax.random.key(0)
    contenders: dict[str, Work] = {
        "forward": lambda: forward(params, images),
        "default, every layer": lambda: guarded(params, default, images),
        "default, as guard(capture)": lambda: call(guard, images),
        "default, 8 patches": lambda: guarded(params, fewer, images),
        **other_defaults(case),
        "latent": lambda: guarded(params, latent, images),
        "ensemble of 10": lambda: scorers.ensemble_votes(model, stacked, images),
    }
    slow = {
        "forward": contenders["forward"],
        "MC-dropout": lambda: scorers.mc_dropout_votes(model, params, images, key, 100),
    }
    for rounds, works in ((7, contenders), (1, slow)):
        colds = [timed(work)[1] for work in works.values()]
        times = race(rounds, *works.values())
        for name, seconds, cold in zip(works, times, colds, strict=True):
            print(
                f"  {name:28}{seconds:7.3f} s ({cold:5.1f} s cold): "
                f"{seconds / times[0]:5.1f} forward passes"
            )

    def repeated(work: Work) -> Work:
        jax.block_until_ready(work())
        return lambda: [jax.block_until_ready(work()) for _ in range(REPEATS)]

    row = images[:1]
    singly: dict[str, Work] = {
        "forward": lambda: forward(params, row),
        "default, every layer": lambda: guarded(params, default, row),
        "default, as guard(capture)": lambda: call(guard, row),
        "default, 8 patches": lambda: guarded(params, fewer, row),
    }
    times = race(5, *map(repeated, singly.values()))
    for name, seconds in zip(singly, times, strict=True):
        print(
            f"  one row, {name:28}{1000 * seconds / REPEATS:.2f} ms: "
            f"{seconds / times[0]:.1f} forward passes"
        )


if __name__ == "__main__":
    for case in cases(sys.argv[1:]):
        main(case)
