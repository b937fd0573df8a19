"""Running the examples on a page of the manual."""

import functools
import re
import shlex

import flax.linen as nn
import jax
import numpy as np
import optax
from support import blobs

import jaxuq
from jaxuq._kinds.synthetic import tags


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@functools.cache
def trained():
    """The names that the task pages assume."""
    rows, labels = blobs(4000)
    x = rows.layers["b"]
    model = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(8), nn.tanh, nn.Dense(3)])

    def step(_, variables):
        def loss(v):
            return optax.softmax_cross_entropy_with_integer_labels(
                model.apply(v, x), labels
            ).mean()

        return optax.tree.add_scale(variables, -0.3, jax.grad(loss)(variables))

    @jax.jit
    def train():
        return jax.lax.fori_loop(0, 100, step, model.init(jax.random.key(0), x))

    variables = train()
    forward = jaxuq.capture(model, variables)
    return {
        "jax": jax,
        "jaxuq": jaxuq,
        "np": np,
        "model": model,
        "variables": variables,
        "forward": forward,
        "embed": np.tanh,
        "detector": jaxuq.fit(forward(x[:3000]), labels[:3000]),
        "x_train": x[:3000],
        "y_train": labels[:3000],
        "x_held_out": x[3000:3800],
        "y_held_out": labels[3000:3800],
        "x_new": x[3800:],
        "y_new": labels[3800:],
    }


def tagged():
    """The names that the page on multi-label models assumes."""
    rows, labels = tags(1400)
    parts = {"train": rows[:1000], "held_out": rows[1000:1200], "new": rows[1200:]}
    return parts | {"tags_train": labels[:1000], "tags_held_out": labels[1000:1200]}


def run_python(page, **names):
    """Runs a page's blocks in order, and gives the names that they define."""
    names["__name__"] = __name__
    for code in blocks(page.read_text("utf-8"), "python"):
        exec(compile(code, page.name, "exec"), names)
    return names


def run_commands(page, command):
    """Writes the files that a page's first shell block reads, and runs that block."""
    for seed, name in enumerate(["train", "held_out", "test", "novel"]):
        rows, labels = blobs(600, seed)
        np.savez(name, logits=rows.logits, labels=labels, **rows.layers)
    for line in blocks(page.read_text("utf-8"), "sh")[0].splitlines():
        command(*shlex.split(line)[1:])
