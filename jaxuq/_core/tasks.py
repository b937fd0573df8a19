"""Independent tasks, dealt among devices and processes so that each is done once."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxuq._core.types import PyTree

T = TypeVar("T")


def holders(tree: PyTree) -> list[Any]:
    """The devices that these arrays were placed on, taking the processes in turn."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    devices: set[Any] = {
        device for x in arrays if x.committed for device in x.sharding.device_set
    }
    by_process = itertools.groupby(
        sorted(devices, key=lambda d: (d.process_index, d.id)),
        lambda d: d.process_index,
    )
    turns = itertools.zip_longest(*(list(group) for _, group in by_process))
    return [device for turn in turns for device in turn if device is not None]


def distribute(
    function: Callable[[PyTree], T],
    tasks: Sequence[PyTree],
    devices: Sequence[Any] = (),
) -> list[T]:
    """`function` of each task, in NumPy, with the `devices` working at the same time.

    Every process that has one of the devices must make the same call, and gets all the
    results. With no devices, the default one does all the work.

    Args:
      function: From arrays to arrays. It must be traceable, to give their shapes.
      tasks: Pytrees of NumPy arrays.
      devices: Each takes the next task in turn.
    """
    here = jax.process_index()
    results: dict[int, T] = {}

    def work(device: Any, indices: range) -> None:
        for index in indices:  # One at a time, which bounds the device's memory.
            with jax.set_mesh(None), jax.default_device(device):
                results[index] = jax.device_get(function(tasks[index]))

    if not devices:
        return [jax.device_get(function(task)) for task in tasks]
    with ThreadPoolExecutor(len(devices)) as pool:
        jobs = [
            pool.submit(work, device, range(first, len(tasks), len(devices)))
            for first, device in enumerate(devices)
            if device.process_index == here
        ]
    for job in jobs:
        job.result()

    if any(device.process_index != here for device in devices):
        for index, task in enumerate(tasks):
            is_source = index in results
            if not is_source:
                shapes = jax.eval_shape(function, task)
                results[index] = jax.tree.map(
                    lambda x: np.zeros(x.shape, x.dtype), shapes
                )
            results[index] = multihost_utils.broadcast_one_to_all(
                results[index], is_source
            )
    return [results[index] for index in range(len(tasks))]
