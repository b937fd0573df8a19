"""The latest labelled rows, and Gaussian-process regressions on them.

Each regression is an *expert*, with a Gaussian kernel that also fades with the labels'
age. They differ in width and in how soon they forget. Fits run in NumPy, and `predict`
takes NumPy's arrays or JAX's.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._numerics import nystrom
from jaxuq._numerics.matrices import product

SIZE = 512
# Saved detectors are scored with these, so they never change.
_POWERS = 1, 4, 1  # Of the widest kernel
EXPERTS, WIDEST, NARROWEST = len(_POWERS), 0, 1

_LIFETIMES = 1000, 1000, 60  # In labels
_NOISE = 0.3  # A target's variance, over the kernel's
_MOST_COUNTED = 2**30


@saved_as("feedback.Memory")
class Memory(NamedTuple):
    """The newest row is last. Until it is full, the first ones are empty."""

    points: Array  # [dimensions, SIZE]
    targets: Array  # [SIZE, columns]
    known: Array  # [SIZE, columns], false in a gap
    keys: Array  # [SIZE], by which a row's later targets find it
    weights: Array  # [EXPERTS, SIZE, columns]
    seen: Array  # [1], how many rows it has ever taken

    def predict(self, points: Array) -> Array:
        """Each expert's posterior mean, `[n, EXPERTS, columns]`, or 0 far from all."""
        kernel = nystrom.kernel(points, self.points)
        means = [product(kernel**k, self.weights[i]) for i, k in enumerate(_POWERS)]
        return kernel.__array_namespace__().stack(means, axis=1)


def empty(dimensions: int, columns: int) -> Memory:
    """For points of so many `dimensions`, with so many targets each."""
    return Memory(
        np.zeros((dimensions, SIZE), np.float32),
        np.zeros((SIZE, columns), np.float32),
        np.zeros((SIZE, columns), bool),
        np.zeros(SIZE, np.uint32),
        np.zeros((EXPERTS, SIZE, columns), np.float32),
        np.zeros(1, np.int32),
    )


def appended(earlier: Array, rows: np.ndarray) -> np.ndarray:
    """As many of the latest rows as there were `earlier` ones."""
    return np.concatenate([earlier, rows], dtype=earlier.dtype)[-len(earlier) :]


def _innovations(root: np.ndarray, targets: Array, known: Array) -> np.ndarray:
    """`root⁻¹ targets`, where a gap is taken to be what the rows before it predict.

    That is exact for gaps at the end, as a forecast's later steps leave.
    """
    found = linalg.solve_triangular(root, targets, lower=True, check_finite=False)
    for i in range(len(root) if known.all() else known.all(1).argmin(), len(root)):
        found[i] = known[i] * (targets[i] - root[i, :i] @ found[:i]) / root[i, i]
    return found


def _weights(memory: Memory) -> np.ndarray:
    count = min(int(memory.seen[0]), SIZE)
    points, targets, known = (
        x[-count:] for x in (memory.points.T, memory.targets, memory.known)
    )
    kernel, found = nystrom.kernel(points, points.T), np.zeros_like(memory.weights)
    for i, (power, lifetime) in enumerate(zip(_POWERS, _LIFETIMES, strict=True)):
        fading = np.exp(-np.arange(count) / lifetime, dtype=np.float32)
        gram = kernel**power * linalg.toeplitz(fading)
        gram.flat[:: count + 1] += _NOISE
        root = linalg.cholesky(gram, lower=True, check_finite=False)
        innovations = _innovations(root, targets, known)
        solved = linalg.solve_triangular(root, innovations, "T", True)
        found[i, -count:] = fading[::-1, None] * solved
    return found


def taught(
    memory: Memory, keys: np.ndarray, points: np.ndarray, targets: np.ndarray
) -> Memory:
    """With these rows, whose `targets` are NaN in a gap. The oldest make room."""
    known, targets = ~np.isnan(targets), np.nan_to_num(targets)
    filled, is_known = np.array(memory.targets), np.array(memory.known)
    _, slots, again = np.intersect1d(memory.keys, keys, return_indices=True)
    filled[slots] = np.where(known[again], targets[again], filled[slots])
    is_known[slots] |= known[again]
    new = np.delete(np.arange(len(keys)), again)
    memory = Memory(
        np.ascontiguousarray(appended(memory.points.T, points[new]).T),
        appended(filled, targets[new]),
        appended(is_known, known[new]),
        appended(memory.keys, keys[new]),
        memory.weights,
        np.minimum(memory.seen + len(new), _MOST_COUNTED),
    )
    return memory._replace(weights=_weights(memory))
