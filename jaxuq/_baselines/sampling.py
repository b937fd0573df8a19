"""The sampling baselines, MC-dropout and ensembles, for any `apply` function."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuq._core import checks, outputs
from jaxuq._core.types import InputError, PyTree
from jaxuq._kinds import CLASSES

_MOST_AT_ONCE = 512  # Rows times passes.
_FEWEST_ROWS = 8  # Fewer may look like probabilities by chance.


class Votes(NamedTuple):
    """What several passes made of `n` inputs.

    Attributes:
      counts: How many passes chose each class, `[n, classes]`. A pass whose logits
        have no softmax, as when they hold NaN, casts no vote. One logit
        votes by its sign, for class 0 or 1.
      probabilities: The mean softmax over the passes, `[n, classes]`.
      passes: The number of passes.
    """

    counts: jax.Array
    probabilities: jax.Array
    passes: jax.Array

    @property
    def prediction(self) -> jax.Array:
        """The class with most votes, and the lowest such class in a tie."""
        return self.counts.argmax(-1)

    @property
    def confidence(self) -> jax.Array:
        """The winning class's share of the votes."""
        return self.counts.max(-1) / self.passes

    @property
    def accepted(self) -> jax.Array:
        """Whether that share is above 0.99, compared in whole counts."""
        return 100 * self.counts.max(-1) > 99 * self.passes


class _Tally(NamedTuple):
    counts: jax.Array
    probabilities: jax.Array
    after_sigmoid: jax.Array  # Whether a row's output looks so in every pass.
    after_softmax: jax.Array

    def votes(self, passes: int) -> Votes:
        """Outside `jit`, it also points out probabilities that were given as logits."""
        concrete = not isinstance(self.after_sigmoid, jax.core.Tracer)
        if concrete and self.after_sigmoid.size >= _FEWEST_ROWS:
            if np.all(self.after_sigmoid):
                raise InputError(
                    "`apply` gives one number from 0 to 1 for each row, which never "
                    "votes for class 0. Return the logit, before the sigmoid."
                )
            if np.all(self.after_softmax):
                checks.warn(
                    "`apply` gives probabilities. The counts are right, but for the "
                    "mean `probabilities` return the logits, before the softmax."
                )
        return Votes(self.counts, self.probabilities, jnp.int32(passes))


def _tally(given: jax.Array) -> _Tally:
    """Vote counts and mean probabilities over the leading axis of the logits."""
    one_logit = given.shape[-1] == 1
    if one_logit and not jnp.issubdtype(given.dtype, jnp.floating):
        raise InputError(
            f"`apply` gives one {given.dtype} for each row. Return logits, not classes."
        )
    given = given.astype(jnp.float64 if given.dtype == jnp.float64 else jnp.float32)
    logits = jnp.asarray(CLASSES.canonical(given))
    valid = jnp.isfinite(logits).all(-1, keepdims=True)
    predicted = CLASSES.predict(logits)
    choice = jax.nn.one_hot(predicted, logits.shape[-1], dtype=jnp.int32)
    squashed = jnp.asarray(outputs.forms(given))[..., 0].all(0)
    return _Tally(
        counts=jnp.where(valid, choice, 0).sum(0),
        probabilities=jnp.where(valid, jax.nn.softmax(logits), 0).mean(0),
        after_sigmoid=squashed & one_logit,
        after_softmax=squashed & (not one_logit),
    )


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _logits(output: PyTree) -> jax.Array:
    if not _is_array(output):
        raise InputError(
            f"`apply` must return one array of logits, not a {type(output).__name__}."
        )
    return jnp.asarray(output)


def _only_row(logits: jax.Array) -> jax.Array:
    """The logits of a batch of one row, from which `apply` may have squeezed axes."""
    if logits.ndim < 2:
        return jnp.atleast_1d(logits)
    if len(logits) != 1:
        raise InputError(
            f"`apply` gives shape {logits.shape} for one row. Put the rows first, in "
            "`inputs` and in the logits."
        )
    return logits[0]


def _follows_rows(run: Callable[[PyTree], jax.Array], inputs: PyTree, n: int) -> bool:
    """Whether an output `[n]` has a logit for each row, or one row's, as under `vmap`.

    Only the first grows when some axis of the inputs does.
    """
    shapes = [x.shape for x in jax.tree.leaves(inputs) if _is_array(x)]

    def grown(axis: int, x: PyTree) -> PyTree:
        if _is_array(x) and x.shape[axis : axis + 1] == (n,):
            return jnp.insert(x, 0, 0, axis)
        return x

    def probe(axis: int) -> jax.Array:
        return run(jax.tree.map(functools.partial(grown, axis), inputs))

    for axis in sorted({i for shape in shapes for i in range(len(shape))}):
        with contextlib.suppress(Exception):  # Each framework refuses shapes its way.
            if jax.eval_shape(functools.partial(probe, axis)).shape == (n + 1,):
                return True
    if not shapes or any(len(shape) > 1 and shape[0] == n for shape in shapes):
        raise InputError(
            f"`apply` gives shape ({n},), which may be rows or classes. Return "
            f"[{n}, 1] for one logit a row, or [1, {n}] for one row."
        )
    return False


def _partition(
    tree: PyTree,
) -> tuple[list[jax.Array], Callable[[list[jax.Array]], PyTree]]:
    """The arrays of `tree`, and a function that puts others in their place.

    Its other leaves, such as an Equinox module's functions, cannot be mapped over.
    """
    leaves, structure = jax.tree.flatten(tree)
    static = {i: leaf for i, leaf in enumerate(leaves) if not _is_array(leaf)}
    count = len(leaves)

    def combine(arrays: list[jax.Array]) -> PyTree:
        rest = iter(arrays)
        found = [static[i] if i in static else next(rest) for i in range(count)]
        return jax.tree.unflatten(structure, found)

    return list(filter(_is_array, leaves)), combine


def _ignores_key(run: Callable[[jax.Array], jax.Array], keys: jax.Array) -> bool:
    try:
        jax.eval_shape(jax.vmap(run, out_axes=None), keys)
    except ValueError:  # `vmap` finds that the result varies along the keys.
        return False
    return True


def mc_dropout(
    apply: Callable[[PyTree, PyTree, jax.Array], jax.Array],
    params: PyTree,
    inputs: PyTree,
    key: jax.Array,
    passes: int = 100,
) -> Votes:
    """Votes over `passes` runs with dropout on (Gal and Ghahramani, 2016).

    Each pass has its own split key and so is one thinned network. Every row goes
    through that network by itself, under `vmap`, so its result does not depend on the
    rows beside it, and a mask is drawn once a pass instead of once a row. It takes
    the memory of one plain pass over `inputs`, or over `passes` rows if that is more.

    Args:
      apply: Maps `(params, inputs, key)` to logits, `[n, classes]`, `[n, 1]` or
        `[n]`, with dropout on and batch normalisation in inference mode.
      params: Passed to `apply`.
      inputs: An array, or a pytree of arrays, with a leading axis of `n` rows.
      key: A PRNG key.
      passes: The number of passes. Static under `jit`.
    """
    if passes < 1:
        raise InputError(f"MC-dropout needs at least one pass, not {passes}.")

    keys = jax.random.split(key, passes)

    def tally(row: PyTree) -> _Tally:
        def run(key: jax.Array) -> jax.Array:
            batch = jax.tree.map(lambda x: x[None], row)
            return _only_row(_logits(apply(params, batch, key)))

        if _ignores_key(run, keys):
            checks.warn(
                "The logits do not depend on the key, so MC-dropout accepts every "
                "row. Turn dropout on in `apply`, and give it the key."
            )
        # Under `vmap`, layers before the first dropout run once for all passes.
        return _tally(jax.vmap(run)(keys))

    rows = len(jax.tree.leaves(inputs)[0])
    at_once = max(1, min(rows, _MOST_AT_ONCE) // passes)
    return jax.lax.map(tally, inputs, batch_size=at_once).votes(passes)


def ensemble(
    apply: Callable[[PyTree, PyTree], jax.Array], params: PyTree, inputs: PyTree
) -> Votes:
    """Votes over an ensemble's members (Lakshminarayanan et al., 2017).

    Args:
      apply: Maps one member's `(params, inputs)` to logits, `[n, classes]`, `[n, 1]`
        or `[n]`.
      params: The members' parameters, stacked along a leading axis. Leaves that are
        not arrays are shared, as `equinox.filter_vmap` leaves them.
      inputs: Passed to `apply`.
    """
    arrays, combine = _partition(params)
    sizes = {x.shape[:1] for x in arrays}
    if len(sizes) != 1 or sizes & {(), (0,)}:
        raise InputError(
            "Every array in `params` must have the members along its first axis, but "
            f"their shapes start with {sorted(sizes)}. Stack the members, as "
            "jaxuq.init_ensemble does."
        )

    def member_logits(member: list[jax.Array]) -> jax.Array:
        def run(inputs: PyTree) -> jax.Array:
            return _logits(apply(combine(member), inputs))

        logits = run(inputs)
        if logits.ndim == 1 and _follows_rows(run, inputs, len(logits)):
            return logits[:, None]
        return jnp.atleast_1d(logits)

    logits = jax.lax.map(member_logits, arrays)
    return _tally(logits).votes(len(logits))


def init_ensemble(
    init: Callable[[jax.Array], PyTree], key: jax.Array, members: int = 10
) -> PyTree:
    """Initialises `members` networks under `vmap`, stacked along a leading axis."""
    if members < 1:
        raise InputError(f"An ensemble needs at least one member, not {members}.")
    combine = None

    def arrays(key: jax.Array) -> PyTree:
        nonlocal combine
        params = init(key)
        if any(map(callable, jax.tree.leaves(params))):  # An Equinox module.
            params, combine = _partition(params)
        return params

    stacked = jax.vmap(arrays)(jax.random.split(key, members))
    return stacked if combine is None else combine(stacked)
