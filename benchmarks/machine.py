"""Peak arithmetic throughput and memory bandwidth of this machine, on all its cores."""

from functools import cache

import numpy as np

from benchmarks.report import measure_min_time
from pymc_stein.core.kernel.cpu.backend import MIN_FLOAT32_DIM
from pymc_stein.runtime.threads import get_thread_count, limit_blas_threads, map_in_threads

CORE_COUNT = get_thread_count(np.inf)
# A pair of draws takes three multiply-adds per coordinate. The kernel's square root and
# division take about as long as this many more.
KERNEL_INSTRUCTION_COUNT = 25


def time_on_all_cores(function):
    with limit_blas_threads():
        return measure_min_time(
            lambda: list(map_in_threads(function, range(CORE_COUNT), CORE_COUNT)), 0.3
        )[0]


@cache
def measure_instruction_rate():
    """Measure the multiply-adds per second in a large matrix product."""
    left, right = np.ones((2, 1500, 1500))
    return CORE_COUNT * 1500**3 / time_on_all_cores(lambda _: left @ right)


@cache
def measure_bandwidth(byte_count):
    """Measure the bytes per second when reading ``byte_count`` bytes repeatedly."""
    buffers = np.ones((CORE_COUNT, max(byte_count // 8 // CORE_COUNT, 1)))
    repeat_count = max(10**9 // byte_count, 1)
    seconds = time_on_all_cores(lambda k: [buffers[k].dot(buffers[k]) for _ in range(repeat_count)])
    return byte_count * repeat_count / seconds


def estimate_min_selection_time(sample_count, dim, thinned_count):
    """Return a lower bound in seconds on greedy selection, which reads all draws per step."""
    item_size = 4 if dim >= MIN_FLOAT32_DIM else 8
    byte_count = sample_count * (2 * dim * item_size + 8)
    arithmetic_seconds = (
        sample_count
        * (3 * dim * item_size / 8 + KERNEL_INSTRUCTION_COUNT)
        / measure_instruction_rate()
    )
    return thinned_count * max(arithmetic_seconds, byte_count / measure_bandwidth(byte_count))
