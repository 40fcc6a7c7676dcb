"""Run tasks on the active Dask scheduler."""

import math
import pickle
import tempfile
import uuid
from collections.abc import Callable, Sequence
from functools import reduce
from threading import local
from typing import Any

import cloudpickle
import numpy as np

from pymc_stein.runtime.progress import track_progress
from pymc_stein.runtime.threads import disable_threading, limit_blas_threads

REDUCE_BATCH_SIZE = 4
PERSIST_BATCH_SIZE = 24


class BroadcastObject:
    """A pickled object that each worker thread unpickles once.

    The thread caches its copy, including any state that tasks add to it, until the scheduler
    releases the key.
    """

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled
        self.thread_cache = local()

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return BroadcastObject, (self.pickled,)

    def load_contents(self) -> Any:
        if not hasattr(self.thread_cache, "contents"):
            self.thread_cache.contents = pickle.loads(self.pickled)
        return self.thread_cache.contents


def broadcast_object(contents: Any) -> Any:
    """Store ``contents`` under one key of the task graph, and return it as a task argument."""
    import dask

    broadcast = BroadcastObject(cloudpickle.dumps(contents))
    return dask.delayed(broadcast, name=f"broadcast-{uuid.uuid4().hex}", traverse=False)


def create_task(function: Callable[..., Any], *arguments: Any) -> Any:
    """Create a delayed call of ``function``.

    ``arguments`` may include other tasks, chunked Datasets and results of ``broadcast_object``.
    """
    import dask

    name = f"{function.__name__}-{uuid.uuid4().hex}"
    return dask.delayed(run_task)(function, *arguments, dask_key_name=name)


def run_task(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call ``function`` on one thread, with broadcast arguments replaced by their contents."""
    with disable_threading(), limit_blas_threads():
        loaded_arguments = [
            argument.load_contents() if isinstance(argument, BroadcastObject) else argument
            for argument in arguments
        ]
        return function(*loaded_arguments)


def compute_tasks(tasks: Sequence[Any]) -> list[Any]:
    import dask

    # One limit covers all the tasks that run in this process's threads.
    with limit_blas_threads():
        return list(dask.compute(*tasks))


def reduce_tasks(function: Callable[..., Any], tasks: list[Any], *leading_arguments: Any) -> Any:
    """Create a tree reduction of ``tasks``, in an order that is independent of the scheduler.

    Each node of the tree calls ``function(*leading_arguments, *results)``.
    """
    while len(tasks) > 1:
        tasks = [
            create_task(function, *leading_arguments, *tasks[start : start + REDUCE_BATCH_SIZE])
            for start in range(0, len(tasks), REDUCE_BATCH_SIZE)
        ]
    return tasks[0]


def sum_arrays(*arrays: np.ndarray) -> np.ndarray:
    return reduce(np.add, arrays)


def persist_arrays(tasks: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    """Compute float arrays with the given ``shapes``, and return them as Dask arrays.

    The results need not fit in memory: they are stored on the workers of a cluster, or otherwise
    in a temporary file.
    """
    import dask
    import dask.array as da

    if dask.config.get("scheduler", None) == "dask.distributed":
        tasks = dask.persist(*tasks)
    else:
        starts = range(0, len(tasks), PERSIST_BATCH_SIZE)
        with tempfile.TemporaryFile() as file:
            for start in track_progress(starts, len(starts)):
                for values in compute_tasks(tasks[start : start + PERSIST_BATCH_SIZE]):
                    values.tofile(file)
            mapped_values = np.asarray(np.memmap(file, float, "c"))
        parts = np.split(mapped_values, np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
        views = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        tasks = [dask.delayed(view, name=f"persisted-{uuid.uuid4().hex}") for view in views]
    return [da.from_delayed(task, shape, float) for task, shape in zip(tasks, shapes, strict=True)]
