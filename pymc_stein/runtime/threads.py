"""Distribute work over the package's own threads, with BLAS limited to one thread."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from pymc_stein.runtime.columns import ColumnValues
from pymc_stein.runtime.progress import track_progress
from pymc_stein.runtime.slicing import make_chunk_slices

Item = TypeVar("Item")
Result = TypeVar("Result")

# Dispatching to a thread takes tens of microseconds, which outweighs the gain on fewer elements.
ELEMENTS_PER_THREAD = 300_000
# NumPy code holds the GIL between calls, and each thread allocates its own temporary arrays.
MAX_NUMPY_THREADS = 4
COLUMNS_PER_PASS = 16  # Fewer columns waste most of each cache line.

is_threading_disabled = ContextVar("is_threading_disabled", default=False)
blas_lock = Lock()


@contextmanager
def disable_threading() -> Iterator[None]:
    """Start no threads in this context, because a scheduler has already allocated the cores."""
    token = is_threading_disabled.set(True)
    try:
        yield
    finally:
        is_threading_disabled.reset(token)


def get_thread_count(element_count: float) -> int:
    """Return the number of threads for a task that processes ``element_count`` array elements."""
    useful_count = element_count / ELEMENTS_PER_THREAD
    if useful_count < 2 or is_threading_disabled.get():
        return 1
    available_count = int(os.environ.get("NUMBA_NUM_THREADS") or count_available_cpus())
    return max(int(min(useful_count, available_count)), 1)


def count_available_cpus() -> int:
    """Count the CPUs that the affinity mask and the cgroup (v1 or v2) CPU quota allow."""
    # Imported on first use, which a small problem never reaches.
    import joblib

    return joblib.cpu_count()


def map_in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    max_thread_count: int = MAX_NUMPY_THREADS,
    title: str | None = None,
) -> Iterator[Result]:
    """Yield ``function(item)`` for each item in order, using up to ``max_thread_count`` threads.

    An exception or an interrupt cancels the calls that have not started. ``title`` labels the
    progress bar.
    """
    items = list(items)
    thread_count = get_thread_count(min(max_thread_count, len(items)) * ELEMENTS_PER_THREAD)
    if thread_count <= 1:
        yield from track_progress(map(function, items), len(items), title)
        return
    # Many items occupy all the cores, so nested loops must not start more threads.
    is_saturated = len(items) > 2 * thread_count
    with ThreadPoolExecutor(
        thread_count, initializer=is_threading_disabled.set, initargs=(is_saturated,)
    ) as pool:
        yield from track_progress(pool.map(function, items), len(items), title)


def map_column_chunks(function: Callable[[np.ndarray], Any], array: ColumnValues) -> np.ndarray:
    """Apply ``function`` to chunks of the last axis, and concatenate the results along that axis.

    Chunking keeps the temporary arrays smaller than ``array``.
    """
    chunks = make_chunk_slices(array.shape[-1], math.prod(array.shape[:-1]), COLUMNS_PER_PASS)
    # With no columns, one empty chunk determines the shape of the result.
    results = map_in_threads(lambda chunk: function(array[..., chunk]), chunks or [slice(0)])
    return np.concatenate(list(results), axis=-1)


@cache
def get_threadpool_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller finds it)

    # Until glibc has freed a block this large, it returns the pages of every temporary array to
    # the system, and faulting them back in takes longer than the arithmetic.
    np.empty(30_000_000, np.uint8)
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread in this context.

    NumPy and SciPy each load a BLAS whose idle threads spin, competing with each other and with
    the package's threads. BLAS rounding also depends on the thread count, and results must not.

    The limit is process-wide, and only the thread that set it can restore the previous value.
    Among overlapping calls, the first therefore does both.
    """
    if not blas_lock.acquire(blocking=False):
        yield
        return
    try:
        with get_threadpool_controller().limit(limits=1, user_api="blas"):
            yield
    finally:
        blas_lock.release()
