"""The compiled loops over draws.

They release the GIL, so Python threads can run them in parallel. Unlike Numba's thread pool, Python
threads leave no state that breaks a later ``fork``.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from pymc_stein.core.kernel.cpu import spin_pool
from pymc_stein.core.kernel.cpu.blocks import (
    BLOCK_SIZE,
    DISTANCE_ROW,
    DRIFT_ROW,
    EXTRA_ROW,
    EXTRA_SUM_NONE,
    KERNEL_ROW,
    SCORE_PRODUCT_ROW,
    add_marginal_terms,
    fill_marginal_coefficients,
    fill_sums,
    unpack_row,
)
from pymc_stein.core.kernel.cpu.codegen import evaluate_pair_kernel
from pymc_stein.core.kernel.cpu.llvm_vectors import reduce_min
from pymc_stein.runtime.jit import compile_cached, compile_inline

# The packed positions, the packed scores, the (dim,) precision and its trace.
PackedArrays = tuple[np.ndarray, np.ndarray, np.ndarray, float]
# The packed marginals, their (4, marginal) term weights, and the weight of the Stein kernel.
MarginalArrays = tuple[np.ndarray, np.ndarray, float]
# The (block, BLOCK_SIZE) objective, the minimum of each block, the (1,) multiplier of the column,
# and the state of the spin pool.
ObjectiveState = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class KernelLoops(NamedTuple):
    """The compiled functions of one kernel. ``compile_loops`` documents each."""

    fill_diagonal: Callable[..., None]
    add_column: Callable[..., int]
    sum_pairs: Callable[..., float]
    fill_columns: Callable[..., None]


@compile_cached
def add_squared_distances(x: np.ndarray, out: np.ndarray) -> None:
    """Add the squared distance of each pair of draws in (coordinate, draw) ``x`` to ``out``.

    ``out`` holds the strict lower triangle of the distance matrix, row by row.
    """
    dim, sample_count = x.shape
    for i in range(sample_count):
        row = out[i * (i - 1) // 2 :]
        for k in range(dim):
            for j in range(i):
                row[j] += (x[k, j] - x[k, i]) ** 2


@compile_inline
def fill_column(
    digest: int,
    extra_sum_kind: int,
    packed: PackedArrays,
    block: int,
    draw: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Write the kernel between ``draw`` and the draws of a block to ``sums[KERNEL_ROW]``."""
    x, score, precision, trace = packed
    fill_sums(extra_sum_kind, x, score, precision, block, draw, sums)
    for j in range(BLOCK_SIZE):
        extra_sum = sums[DISTANCE_ROW if extra_sum_kind == EXTRA_SUM_NONE else EXTRA_ROW, j]
        sums[KERNEL_ROW, j] = evaluate_pair_kernel(
            digest,
            sums[DISTANCE_ROW, j],
            extra_sum,
            sums[DRIFT_ROW, j],
            sums[SCORE_PRODUCT_ROW, j],
            trace,
        )


@compile_inline
def unpack_draw(packed: PackedArrays, index: int, draw: np.ndarray) -> None:
    """Copy one position to ``draw[0]`` and its score to ``draw[1]``."""
    unpack_row(packed[0], index, draw[0])
    unpack_row(packed[1], index, draw[1])


@compile_inline
def allocate_buffers(packed: PackedArrays) -> tuple[np.ndarray, np.ndarray]:
    """Allocate a (2, dim) buffer for a draw, and a (4, BLOCK_SIZE) buffer for its sums."""
    x = packed[0]
    return np.empty((2, x.shape[2]), x.dtype), np.empty((4, BLOCK_SIZE))


@compile_inline
def update_objective(
    digest: int,
    extra_sum_kind: int,
    packed: PackedArrays,
    marginals: MarginalArrays,
    objective_state: ObjectiveState,
    thread_index: int,
    draw_index: int,
) -> int:
    """Add the column of ``draw_index`` to the objective, and return the index of its minimum.

    Ties resolve to the lowest index. Thread 0 starts a step and returns when it is complete. Other
    threads ignore ``draw_index`` and work on every step until the pool closes.
    """
    marginal_blocks, term_weights, stein_weight = marginals
    objective, block_minima, column_factor, pool_state = objective_state
    marginal_count = marginal_blocks.shape[2]
    draw, sums = allocate_buffers(packed)
    coefficients = np.empty((5, marginal_count), marginal_blocks.dtype)
    if thread_index == 0:
        pool_state[spin_pool.INDEX_SLOT] = draw_index
        spin_pool.add_atomic(pool_state, spin_pool.STEP_SLOT, 1)
    while True:
        part = spin_pool.claim_part(pool_state, thread_index)
        if part == spin_pool.NO_PART:
            break
        current_index = pool_state[spin_pool.INDEX_SLOT]
        unpack_draw(packed, current_index, draw)
        fill_marginal_coefficients(marginal_blocks, term_weights, current_index, coefficients)
        part_count = len(pool_state) - spin_pool.FIRST_CLAIM_SLOT
        factor = column_factor[0]
        # Alternating the direction starts each pass with the blocks that are still in the cache.
        is_reversed = pool_state[spin_pool.STEP_SLOT] % 2
        first_block = len(block_minima) * part // part_count
        last_block = len(block_minima) * (part + 1) // part_count - 1
        for offset in range(last_block - first_block + 1):
            block = last_block - offset if is_reversed else first_block + offset
            fill_column(digest, extra_sum_kind, packed, block, draw, sums)
            for j in range(BLOCK_SIZE):
                sums[KERNEL_ROW, j] *= stein_weight
            if marginal_count:
                add_marginal_terms(marginal_blocks, block, coefficients, sums)
            for j in range(BLOCK_SIZE):
                objective[block, j] += factor * sums[KERNEL_ROW, j]
            block_minima[block] = reduce_min(objective, block * BLOCK_SIZE, BLOCK_SIZE)
        spin_pool.add_atomic(pool_state, spin_pool.DONE_SLOT, 1)
    best_block = 0
    for block in range(len(block_minima)):
        best_block = block if block_minima[block] < block_minima[best_block] else best_block
    best_offset = 0
    minimum = block_minima[best_block]
    while best_offset < BLOCK_SIZE - 1 and objective[best_block, best_offset] > minimum:
        best_offset += 1
    return best_block * BLOCK_SIZE + best_offset


@cache
def compile_loops(digest: int, extra_sum_kind: int) -> KernelLoops:
    """Compile the loops for one kernel. Both arguments are compile-time constants and cache keys.

    Parameters
    ----------
    digest
        The key of the kernel in ``KERNEL_REGISTRY``.
    extra_sum_kind
        One of the ``EXTRA_SUM_*`` constants.
    """

    @compile_cached
    def fill_diagonal(values: np.ndarray, trace: float) -> None:
        """Replace the squared score norms in ``values`` with the kernel's diagonal."""
        for i in range(len(values)):
            values[i] = evaluate_pair_kernel(digest, 0.0, 0.0, 0.0, values[i], trace)

    @compile_cached
    def add_column(
        packed: PackedArrays,
        marginals: MarginalArrays,
        objective_state: ObjectiveState,
        thread_index: int,
        draw_index: int,
    ) -> int:
        """Call ``update_objective`` with the constants of this kernel."""
        return update_objective(
            digest, extra_sum_kind, packed, marginals, objective_state, thread_index, draw_index
        )

    @compile_cached
    def sum_pairs(
        packed: PackedArrays, weights: np.ndarray, sample_count: int, block: int
    ) -> float:
        """Sum the weighted kernel over the ordered pairs whose earlier draw is in ``block``."""
        draw, sums = allocate_buffers(packed)
        total = 0.0
        for index in range(block * BLOCK_SIZE, sample_count):
            unpack_draw(packed, index, draw)
            fill_column(digest, extra_sum_kind, packed, block, draw, sums)
            row_sum = 0.0
            for j in range(BLOCK_SIZE):
                row_sum += weights[block, j] * sums[KERNEL_ROW, j]
            row_sum *= weights[index // BLOCK_SIZE, index % BLOCK_SIZE]
            # A pair from different blocks also stands for its transpose.
            total += row_sum if index // BLOCK_SIZE == block else 2 * row_sum
        return total

    @compile_cached
    def fill_columns(packed: PackedArrays, indices: np.ndarray, out: np.ndarray) -> None:
        """Fill (index, block, BLOCK_SIZE) ``out`` with the kernel against the leading blocks."""
        draw, sums = allocate_buffers(packed)
        for block in range(out.shape[1]):
            for row in range(len(indices)):
                unpack_draw(packed, indices[row], draw)
                fill_column(digest, extra_sum_kind, packed, block, draw, sums)
                for j in range(BLOCK_SIZE):
                    out[row, block, j] = sums[KERNEL_ROW, j]

    return KernelLoops(fill_diagonal, add_column, sum_pairs, fill_columns)
