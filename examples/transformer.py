"""Guards a small Flax NNX transformer on padded sequences, beside an ensemble.

Each class is a topic with favourite words of its own. Novel sequences are on a topic
that the network has not met, whose favourites it knows only as rare words.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxuq

CLASSES, WORDS_PER_TOPIC, LENGTH, WIDTH, PAD = 3, 6, 16, 16, 0
WORDS = (CLASSES + 1) * WORDS_PER_TOPIC


def sequences(rng: np.random.Generator, topics: np.ndarray) -> np.ndarray:
    """Between 8 and 16 tokens on each topic, and then padding."""
    shape = (len(topics), LENGTH)
    favourite = WORDS_PER_TOPIC * topics[:, None] + rng.choice(WORDS_PER_TOPIC, shape)
    words = np.where(rng.random(shape) < 0.7, favourite, rng.choice(WORDS, shape))
    lengths = rng.integers(8, LENGTH + 1, (len(topics), 1))
    return np.where(np.arange(LENGTH) < lengths, 1 + words, PAD)


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm1 = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array, real: jax.Array) -> jax.Array:
        x += self.attention(self.norm1(x), mask=real[:, None, None, :])
        return x + self.down(nnx.relu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(1 + WORDS, WIDTH, rngs=rngs)
        self.positions = nnx.Param(jnp.zeros((LENGTH, WIDTH)))
        self.blocks = nnx.List([Block(rngs), Block(rngs)])
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        real = tokens != PAD
        x = self.words(tokens) + self.positions[...]
        for block in self.blocks:
            x = block(x, real)
        return self.head(x.mean(1, where=real[..., None]))


@jax.jit
def train(key: jax.Array, tokens: np.ndarray, labels: np.ndarray) -> Transformer:
    """A network after one pass of Adam over the rows, in batches of 30."""
    optimizer = optax.adam(3e-3)

    def loss(model: Transformer, tokens: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model(tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(carry: Any, batch: Any) -> tuple[Any, None]:
        model, state = carry
        updates, state = optimizer.update(jax.grad(loss)(model, *batch), state)
        return (optax.apply_updates(model, updates), state), None

    model: Any = Transformer(nnx.Rngs(key))
    batches = tokens.reshape(-1, 30, LENGTH), labels.reshape(-1, 30)
    (model, _), _ = jax.lax.scan(step, (model, optimizer.init(model)), batches)
    return model


def main() -> dict[str, float]:
    rng = np.random.default_rng(0)
    labels, test_labels = rng.choice(CLASSES, 3000), rng.choice(CLASSES, 1000)
    tokens, familiar = sequences(rng, labels), sequences(rng, test_labels)
    held_out = sequences(rng, rng.choice(CLASSES, 1000))
    novel = sequences(rng, np.full(1000, CLASSES))

    members = jaxuq.init_ensemble(
        lambda key: train(key, tokens, labels), jax.random.key(0), members=3
    )
    model = jax.tree.map(lambda stacked: stacked[0], members)

    forward = jaxuq.capture(model, layers="blocks/*", mask=lambda x: x != PAD)
    detector = jaxuq.fit(forward(tokens), labels)
    detector = jaxuq.calibrate(detector, forward(held_out), keep=0.95)
    guarded = jax.jit(jaxuq.guard(forward, detector))
    verdict = guarded(familiar)

    @jax.jit
    def vote(tokens: jax.Array) -> jaxuq.Votes:
        return jaxuq.ensemble(lambda member, x: member(x), members, tokens)

    shares = {
        "accuracy": verdict.prediction == test_labels,
        "familiar accepted": verdict.accepted,
        "novel accepted": guarded(novel).accepted,
        "familiar accepted by the ensemble": vote(familiar).accepted,
        "novel accepted by the ensemble": vote(novel).accepted,
    }
    return {name: float(np.asarray(rows).mean()) for name, rows in shares.items()}


if __name__ == "__main__":
    for name, share in main().items():
        print(f"{name}: {share:.1%}")
