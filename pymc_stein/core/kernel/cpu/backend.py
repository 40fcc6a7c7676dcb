"""The Stein kernel and the selection objective on the CPU, using the compiled loops."""

from collections.abc import Sequence
from functools import partial
from threading import Thread
from typing import Any, NamedTuple, Self

import numpy as np

from pymc_stein.core.kernel.base_kernel import BaseKernel
from pymc_stein.core.kernel.cpu import float32_greedy, loops, spin_pool
from pymc_stein.core.kernel.cpu.blocks import (
    BLOCK_SIZE,
    EXTRA_SUM_NONE,
    EXTRA_SUM_NORM,
    EXTRA_SUM_SCORE,
    allocate_blocks,
    pack_rows,
)
from pymc_stein.core.kernel.interface import MarginalKernel, SteinKernel
from pymc_stein.core.kernel.objective import RunningObjective
from pymc_stein.core.kernel.preconditioner import KernelSpace
from pymc_stein.runtime.limits import KERNEL_FORMULA_COST
from pymc_stein.runtime.progress import track_progress
from pymc_stein.runtime.slicing import divide_rounding_up, make_chunk_slices, subsample_evenly
from pymc_stein.runtime.threads import get_thread_count, map_in_threads

MAX_CACHED_ELEMENTS = 2.1e7  # 170 MB of kernel columns, which a sweep need not recompute.
# A spinning thread responds in a microsecond, so it pays off on less work than a sleeping one.
SPIN_WAIT_SPEEDUP = 10
# In fewer dimensions the scalar formula dominates the time, and near ties are frequent.
MIN_FLOAT32_DIM = 4
# Above this squared norm, the product of two norms could overflow float32.
MAX_FLOAT32_SQUARED_NORM = 1e30
# Selection restarts in float64 once this fraction of the kernel values has needed float64.
MAX_EXACT_FRACTION = 0.15
# Python handles an interrupt only between compiled calls. A call of this cost takes about 50 ms.
COST_PER_CALL = 1e9


class PackedRows(NamedTuple):
    """The (block, group, coordinate, lane) blocks of an array, and its (sample,) squared norms."""

    blocks: np.ndarray
    squared_norms: np.ndarray


def pack_arrays(
    sources: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]], dtype: type = float
) -> list[PackedRows]:
    """Pack ``(rows − center) × scale`` for each ``(rows, center, scale)`` in ``sources``.

    Every ``rows`` has the same shape, (sample, dim). ``center`` and ``scale`` are (dim,).
    """
    sample_count, dim = sources[0][0].shape
    block_count = divide_rounding_up(sample_count, BLOCK_SIZE)
    all_blocks = [allocate_blocks((sample_count, dim), dtype) for _ in sources]
    all_squared_norms = np.empty((len(sources), block_count * BLOCK_SIZE))

    def pack_chunk(block_slice: slice) -> None:
        draw_slice = slice(block_slice.start * BLOCK_SIZE, block_slice.stop * BLOCK_SIZE)
        for index, (rows, center, scale) in enumerate(sources):
            pack_rows(
                np.require(rows[draw_slice], float, ["C", "W"]),
                center,
                scale,
                all_blocks[index][block_slice],
                all_squared_norms[index, draw_slice],
            )

    chunks = make_chunk_slices(block_count, BLOCK_SIZE * dim, 1)
    list(map_in_threads(pack_chunk, chunks, get_thread_count(len(sources) * sample_count * dim)))
    return [
        PackedRows(blocks, squared_norms[:sample_count])
        for blocks, squared_norms in zip(all_blocks, all_squared_norms, strict=True)
    ]


class CpuKernel(SteinKernel):
    """The Stein kernel of draws that are packed for the compiled loops.

    Attributes
    ----------
    dtype
        The dtype of the packed draws; that of ``space.x`` by default.
    loop_constants
        The digest and the kind of extra sum, for which the loops are compiled.
    packed_arrays
        The packed positions and scores, the precision and its trace.
    squared_norms
        The squared norm of each centered and scaled position, as (sample,).
    """

    def __init__(self, space: KernelSpace, base_kernel: BaseKernel, dtype: Any = None) -> None:
        self.dtype: type = dtype or space.x.dtype.type
        super().__init__(space, base_kernel)

    def load_draws(self, space: KernelSpace, base_kernel: BaseKernel) -> np.ndarray:
        scale, precision = self.get_scale_and_precision(space, base_kernel)
        if base_kernel.order == 2:
            extra_sum_kind = EXTRA_SUM_SCORE
        elif space.precision is None:
            extra_sum_kind = EXTRA_SUM_NONE
        else:
            extra_sum_kind = EXTRA_SUM_NORM
        self.loop_constants = (base_kernel.digest, extra_sum_kind)
        self.loops = loops.compile_loops(*self.loop_constants)
        # Centering on an approximate median minimizes the rounding error of the positions.
        sorted_subsample = np.sort(subsample_evenly(space.x, 15), axis=0).astype(float)
        center = sorted_subsample[len(sorted_subsample) // 2]
        x, score = pack_arrays(
            [(space.x, center, scale), (space.score, np.zeros_like(scale), 1 / scale)], self.dtype
        )
        trace = float(precision.sum())
        self.packed_arrays = (x.blocks, score.blocks, precision, trace)
        self.squared_norms = x.squared_norms
        self.block_count = len(x.blocks)
        diagonal = score.squared_norms
        self.loops.fill_diagonal(diagonal, trace)
        return diagonal

    @classmethod
    def select_greedy(
        cls, space: KernelSpace, base_kernel: BaseKernel, thinned_count: int
    ) -> np.ndarray:
        """Select greedily in float32 where possible, and fall back to float64."""
        if space.precision is None and space.x.shape[1] >= MIN_FLOAT32_DIM:
            float32_kernel = cls(space, base_kernel, np.float32)
            epsilon = float(np.finfo(np.float32).eps) * (4 + np.sqrt(float32_kernel.dim))
            max_value = max(float32_kernel.squared_norms.max(), float32_kernel.diagonal.max())
            if max_value < MAX_FLOAT32_SQUARED_NORM:
                selected = float32_kernel.run_greedy_loop(space, thinned_count, epsilon)
                if len(selected) == thinned_count:
                    return selected
            del float32_kernel
        return cls(space, base_kernel).run_greedy_loop(space, thinned_count, 0.0)

    def run_greedy_loop(self, space: KernelSpace, thinned_count: int, epsilon: float) -> np.ndarray:
        """Select draw indices greedily, resolving near ties in float64.

        ``epsilon`` bounds the relative rounding error of the kernel, and 0 disables the check.
        The result is shorter than ``thinned_count`` if near ties exceed ``MAX_EXACT_FRACTION``.
        """
        x = np.require(space.x, requirements=["C", "W"])
        score = np.require(space.score, requirements=["C", "W"])
        selected = np.empty(thinned_count, np.int64)
        selected_count = 0
        steps_per_call = (
            int(COST_PER_CALL / self.sample_count / (self.dim + KERNEL_FORMULA_COST)) + 1
        )
        stops = range(steps_per_call, thinned_count + steps_per_call, steps_per_call)
        max_exact_count = MAX_EXACT_FRACTION * self.sample_count * thinned_count
        with CpuObjective(self, self.diagonal) as objective:
            extend_selection = partial(
                float32_greedy.compile_greedy_loop(*self.loop_constants),
                *objective.loop_arguments,
                (x, score, space.scale),
                self.diagonal,
                self.squared_norms,
                epsilon,
                self.diagonal.max(),
                max_exact_count,
                float32_greedy.create_state(),
            )
            for stop in track_progress(stops, len(stops), "Selecting draws"):
                selected_count = extend_selection(selected[:stop], selected_count)
                if selected_count < stop:
                    break
        return selected[:selected_count]

    def sum_pairs(self, weights: np.ndarray | None = None) -> float:
        weight_blocks = np.zeros((self.block_count, BLOCK_SIZE))
        weight_blocks.ravel()[: self.sample_count] = 1 if weights is None else weights
        sum_block = partial(
            self.loops.sum_pairs, self.packed_arrays, weight_blocks, self.sample_count
        )
        thread_count = get_thread_count(self.sample_count**2)
        return sum(map_in_threads(sum_block, range(self.block_count), thread_count))

    def compute_rows(self, indices: np.ndarray, column_count: int | None = None) -> np.ndarray:
        if column_count is None:
            column_count = self.sample_count
        rows = np.empty((len(indices), divide_rounding_up(column_count, BLOCK_SIZE), BLOCK_SIZE))
        indices = np.ascontiguousarray(indices, dtype=np.int64)
        self.loops.fill_columns(self.packed_arrays, indices, rows)
        return rows.reshape(len(indices), -1)[:, :column_count]

    def create_objective(
        self,
        initial_values: np.ndarray,
        stein_weight: float = 1.0,
        marginal_kernel: MarginalKernel | None = None,
        cache_size: float = np.inf,
    ) -> RunningObjective:
        return CpuObjective(self, initial_values, stein_weight, marginal_kernel, cache_size)


class CpuObjective(RunningObjective):
    """An objective that compiled loops update. Its worker threads run inside the ``with`` block.

    Attributes
    ----------
    value_blocks, values
        The objective as (block, BLOCK_SIZE), and a (sample,) view of it without the padding.
    accumulator
        The array to which the loop adds a column: a buffer if columns are cached, and otherwise
        ``value_blocks`` itself.
    column_factor
        A (1,) array that holds the multiplier of the column, shared with the worker threads.
    """

    def __init__(
        self,
        stein_kernel: CpuKernel,
        initial_values: np.ndarray,
        stein_weight: float = 1.0,
        marginal_kernel: MarginalKernel | None = None,
        cache_size: float = np.inf,
    ) -> None:
        sample_count = stein_kernel.sample_count
        # The padding of the last block must never be the minimum.
        self.value_blocks = np.full((stein_kernel.block_count, BLOCK_SIZE), np.finfo(float).max / 2)
        self.values = self.value_blocks.ravel()[:sample_count]
        self.values[:] = initial_values

        if marginal_kernel is None:
            marginal_blocks = allocate_blocks((sample_count, 0), stein_kernel.dtype)
            term_weights = np.zeros((4, 0))
        else:
            ones = np.ones(marginal_kernel.values.shape[1])
            source = (marginal_kernel.values, np.zeros_like(ones), ones)
            marginal_blocks = pack_arrays([source], stein_kernel.dtype)[0].blocks
            term_weights = marginal_kernel.weights

        # Most selected draws survive a sweep, so their columns are cached if they fit.
        self.column_cache: dict[int, np.ndarray] = {}
        uses_cache = cache_size * sample_count <= MAX_CACHED_ELEMENTS
        self.accumulator = np.empty_like(self.value_blocks) if uses_cache else self.value_blocks

        pair_cost = stein_kernel.dim + term_weights.shape[1] + KERNEL_FORMULA_COST
        thread_count = min(
            get_thread_count(SPIN_WAIT_SPEEDUP * sample_count * pair_cost), stein_kernel.block_count
        )
        self.pool_state = spin_pool.create_state(thread_count)
        self.column_factor = np.full(1, 2.0)
        block_minima = self.value_blocks.min(axis=1)
        self.loop_arguments = (
            stein_kernel.packed_arrays,
            (marginal_blocks, term_weights, float(stein_weight)),
            (self.accumulator, block_minima, self.column_factor, self.pool_state),
        )
        self.add_column = partial(stein_kernel.loops.add_column, *self.loop_arguments)
        self.worker_threads = [
            Thread(target=self.add_column, args=(thread_index, 0), daemon=True)
            for thread_index in range(1, thread_count)
        ]

    def __enter__(self) -> Self:
        try:
            for thread in self.worker_threads:
                thread.start()
        except BaseException:
            # Threads that have started would otherwise spin forever, even after an interrupt.
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.pool_state[spin_pool.CLOSED_SLOT] = 1
        for thread in filter(Thread.is_alive, self.worker_threads):
            thread.join()

    def add_point(self, index: int, weight: float) -> int:
        if self.accumulator is self.value_blocks:
            self.column_factor[0] = 2 * weight
            return self.add_column(0, index)
        if index not in self.column_cache:
            self.accumulator.fill(0)
            self.add_column(0, index)
            self.column_cache[index] = self.accumulator.copy()
        if weight > 0:
            self.value_blocks += self.column_cache[index]
        else:
            self.value_blocks -= self.column_cache[index]
        return int(self.values.argmin())

    def subtract_reward(self, reward: np.ndarray) -> None:
        self.values -= reward

    def get_values(self) -> np.ndarray:
        return self.values

    def evict_column(self, index: int) -> None:
        self.column_cache.pop(index, None)
