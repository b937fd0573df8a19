"""Guards a force field, with a score for each atom and an interval for each force.

A small SchNet (Schütt et al., 2017) learns acetylacetone at 300 K, and then meets it
at 600 K. The data are by Batatia et al. (2022). It draws force_field.png.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxuq
from jaxuq_studies.data.molecules import PARTS, Frames, acetylacetone

COVERAGE, KEEP = 0.9, 0.95
CUTOFF = 5.0  # Å
COLOURS = {"300 K": "#0072B2", "600 K": "#D55E00"}


class Interaction(nn.Module):
    """Each atom sums its neighbours' features, filtered by their distances."""

    @nn.compact
    def __call__(self, atoms: jax.Array, basis: jax.Array) -> jax.Array:
        width = atoms.shape[-1]
        filters = nn.Dense(width, use_bias=False)(basis)
        heard = (filters * nn.Dense(width)(atoms)[:, None]).sum(2)
        return atoms + nn.Dense(width)(nn.silu(nn.Dense(width)(heard)))


class SchNet(nn.Module):
    """Maps positions, `[molecules, atoms, 3]`, to energies."""

    numbers: tuple[int, ...]
    width: int = 32
    blocks: int = 3

    @nn.compact
    def __call__(self, positions: jax.Array) -> jax.Array:
        squares = jnp.square(positions[:, :, None] - positions[:, None]).sum(-1)
        # An atom is no neighbour of its own.
        distances = jnp.sqrt(squares + CUTOFF**2 * jnp.eye(len(self.numbers)))[
            ..., None
        ]
        fade = jnp.square(jnp.cos(jnp.pi / 2 * jnp.minimum(distances / CUTOFF, 1)))
        centres = jnp.linspace(0.6, CUTOFF, 16)
        basis = fade * jnp.exp(-jnp.square((distances - centres) / 0.35))
        elements = nn.Embed(9, self.width, embedding_init=nn.initializers.normal(1))
        atoms = elements(jnp.array(self.numbers))[None]
        for i in range(self.blocks):
            atoms = Interaction(name=f"block{i}")(atoms, basis)
        return nn.Dense(1)(nn.silu(nn.Dense(self.width)(atoms))).sum((1, 2))


def forces(model: Any, positions: jax.Array) -> jax.Array:
    return -jax.grad(lambda x: model(x).sum())(positions)


def train(model: SchNet, frames: Frames, steps: int) -> Any:
    """The variables, after Adam on the forces of random batches."""
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 20, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule))
    positions, targets = jnp.asarray(frames.positions), jnp.asarray(frames.forces)

    def loss(variables: Any, rows: jax.Array) -> jax.Array:
        predicted = forces(model.bind(variables), positions[rows])
        return jnp.square(predicted - targets[rows]).mean()

    def step(carry: Any, rows: Any) -> Any:
        variables, state = carry
        updates, state = optimizer.update(jax.grad(loss)(variables, rows), state)
        return (optax.apply_updates(variables, updates), state), None

    variables = jax.jit(model.init)(jax.random.key(0), positions[:1])
    batches = np.random.default_rng(0).integers(len(positions), size=(steps, 4))
    return jax.lax.scan(step, (variables, optimizer.init(variables)), batches)[0][0]


class Atoms(NamedTuple):
    """Results with a row for each atom. Forces are in meV/Å."""

    score: np.ndarray
    rejected: np.ndarray
    error: np.ndarray  # [atoms, 3]
    half_width: np.ndarray  # [atoms, 3]
    covered: np.ndarray  # [atoms, 3]


def judge(detector: jaxuq.Detector, rows: jaxuq.Activations, true: np.ndarray) -> Atoms:
    low, high = jaxuq.interval(detector, rows, COVERAGE)
    return Atoms(
        score=np.ravel(jaxuq.score(detector, rows, raw=True)),
        rejected=~np.ravel(jaxuq.accept(detector, rows)),
        error=1000 * np.abs(rows.logits - true).reshape(-1, 3),
        half_width=1000 * np.asarray(high - low).reshape(-1, 3) / 2,
        covered=np.reshape((low <= true) & (true <= high), (-1, 3)),
    )


def draw(results: dict[str, Atoms], threshold: float) -> Figure:
    """Where the scores lie, and errors and intervals in each tenth of the atoms."""
    figure = Figure((9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    every = np.concatenate([atoms.score for atoms in results.values()])
    bins = np.linspace(np.quantile(every, 0.003), every.max(), 50).tolist()
    for name, atoms in results.items():
        label, colour = f"{name}: {atoms.rejected.mean():.0%} rejected", COLOURS[name]
        left.hist(atoms.score, bins, density=True, alpha=0.6, color=colour, label=label)
        tenths = np.array_split(atoms.score.argsort(), 10)
        scores = [np.median(atoms.score[rows]) for rows in tenths]
        errors = [np.quantile(atoms.error[rows], COVERAGE) for rows in tenths]
        widths = [atoms.half_width[rows].mean() for rows in tenths]
        label = f"{name}: {COVERAGE:.0%} of errors are below"
        right.plot(scores, errors, "o", color=colour, label=label)
        label = f"{name}: mean interval ({atoms.covered.mean():.0%} covered)"
        right.plot(scores, widths, color=colour, label=label)
    left.margins(y=0.25)
    left.set(ylabel="Density of atoms", title="Rejection")
    right.set(ylabel="Error or half-width (meV/Å)", title="Force components", ylim=0)
    for axes in (left, right):
        axes.axvline(threshold, color="black", linestyle=":", label="Threshold")
        axes.set_xlabel("An atom's raw score (higher is more trusted)")
        axes.legend(
            loc="upper center",
            bbox_to_anchor=(0.5, -0.2),
            ncols=2,
            frameon=False,
            fontsize=7,
        )
    return figure


def main(
    path: str = "force_field.png", steps: int = 10_000, blocks: int = 3, every: int = 1
) -> dict[str, dict[str, float]]:
    """Fewer `steps` and `blocks`, and only one frame in `every`, make it quicker."""
    known, cool, hot = (
        Frames(numbers, *(x[::every] for x in rest))
        for numbers, *rest in map(acetylacetone, PARTS)
    )
    model = SchNet(tuple(known.numbers.tolist()), blocks=blocks)
    variables = train(model, known, steps)

    # A row for each atom. Whole frames are held out, since their atoms go together.
    forward = jaxuq.capture(model, variables, call=forces, pool=None, batch_size=25)
    held_out, test = np.split(np.arange(len(cool.positions)), 2)
    method = jaxuq.LatentRegression()
    detector = jaxuq.fit(forward(known.positions), known.forces, method)
    rows = forward(cool.positions)
    detector = jaxuq.calibrate(
        detector, rows[held_out], keep=KEEP, labels=cool.forces[held_out]
    )

    results = {
        "300 K": judge(detector, rows[test], cool.forces[test]),
        "600 K": judge(detector, forward(hot.positions), hot.forces),
    }
    draw(results, np.asarray(detector.raw_threshold).item()).savefig(path, dpi=130)
    return {
        name: {
            "mean error": atoms.error.mean(),
            "mean half-width": atoms.half_width.mean(),
            "rejected": atoms.rejected.mean(),
            "covered": atoms.covered.mean(),
            "mean error if accepted": atoms.error[~atoms.rejected].mean(),
            "mean error if rejected": atoms.error[atoms.rejected].mean(),
        }
        for name, atoms in results.items()
    }


if __name__ == "__main__":
    for temperature, figures in main().items():
        print(temperature, *(f"{k}: {x:.3g}" for k, x in figures.items()), sep="\n  ")
