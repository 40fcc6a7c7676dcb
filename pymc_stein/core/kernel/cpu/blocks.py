"""The packed layout of draws, and the sums over coordinates between one draw and a block of them.

Draws are packed as ``(block, group, coordinate, lane)``, so that a pass reads memory sequentially
and the sums of a group stay in SIMD registers.
"""

import numpy as np

from pymc_stein.core.kernel.cpu.llvm_vectors import (
    VECTOR_BYTES,
    accumulate_vector,
    broadcast_scalar,
    compute_abs,
    gather_vector,
    load_vector,
    store_vector,
)
from pymc_stein.core.kernel.marginal_terms import (
    CROSS_TERM,
    ENERGY_TERM,
    LINEAR_TERM,
    QUADRATIC_TERM,
)
from pymc_stein.runtime.jit import compile_cached, compile_inline
from pymc_stein.runtime.slicing import divide_rounding_up

BLOCK_SIZE = 256  # The four sums of a block fit the L1 cache.
CACHE_LINE_BYTES = 64
# The rows of the (4, BLOCK_SIZE) buffer of sums. The kernel values overwrite the first row.
DISTANCE_ROW, EXTRA_ROW, DRIFT_ROW, SCORE_PRODUCT_ROW = range(4)
KERNEL_ROW = DISTANCE_ROW
# The content of EXTRA_ROW, with u = x − y.
EXTRA_SUM_NONE = 0  # First order with unit precision, where |Λu|² is the squared distance.
EXTRA_SUM_NORM = 1  # First order: |Λu|².
EXTRA_SUM_SCORE = 2  # Second order: u · score(x).
# The row of the (5, marginal) coefficients that follows the four terms, and holds the draw's value.
VALUE_ROW = 4


def allocate_blocks(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Allocate the packed layout of a (sample, dim) array.

    The array is aligned to a cache line, because a load across two lines takes twice as long.
    """
    sample_count, dim = shape
    block_count = divide_rounding_up(sample_count, BLOCK_SIZE)
    itemsize = np.dtype(dtype).itemsize
    lane_count = VECTOR_BYTES // itemsize
    byte_count = block_count * BLOCK_SIZE * dim * itemsize
    buffer = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    aligned: np.ndarray = buffer[start : start + byte_count].view(dtype)
    return aligned.reshape(block_count, BLOCK_SIZE // lane_count, dim, lane_count)


@compile_cached
def pack_rows(
    rows: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
    packed: np.ndarray,
    squared_norms: np.ndarray,
) -> None:
    """Write ``(rows − center) × scale`` to ``packed``, and its row norms to ``squared_norms``.

    ``rows`` is (sample, dim). The last block is padded with ``center``, which packs to zero.
    """
    dim = packed.shape[2]
    lane_count = VECTOR_BYTES // packed.itemsize
    rows_per_vector = VECTOR_BYTES // rows.itemsize
    for first in range(0, len(packed) * BLOCK_SIZE, rows_per_vector):
        source = rows
        start = first * dim
        if first + rows_per_vector > len(rows):
            source = np.empty((rows_per_vector, dim))
            start = 0
            for j in range(rows_per_vector):
                for k in range(dim):
                    source[j, k] = rows[first + j, k] if first + j < len(rows) else center[k]
        squared_norm = broadcast_scalar(rows, 0)
        for k in range(dim):
            centered = gather_vector(source, start + k, dim) - broadcast_scalar(rows, center[k])
            scaled = centered * broadcast_scalar(rows, scale[k])
            flat_index = (first // lane_count * dim + k) * lane_count + first % lane_count
            store_vector(packed, flat_index, scaled)
            squared_norm += scaled * scaled
        store_vector(squared_norms, first, squared_norm)


@compile_inline
def unpack_row(packed: np.ndarray, index: int, out: np.ndarray) -> None:
    """Copy the coordinates of draw ``index`` to the (dim,) array ``out``."""
    lane_count = VECTOR_BYTES // packed.itemsize
    block = index // BLOCK_SIZE
    group = index % BLOCK_SIZE // lane_count
    for k in range(packed.shape[2]):
        out[k] = packed[block, group, k, index % lane_count]


@compile_inline
def fill_sums(
    extra_sum_kind: int,
    x: np.ndarray,
    score: np.ndarray,
    precision: np.ndarray,
    block: int,
    draw: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Compute the kernel's sums over coordinates between one draw and each draw of a block.

    Parameters
    ----------
    x, score
        The packed positions and scores.
    precision
        A (dim,) array, which is read only for ``EXTRA_SUM_NORM``.
    draw
        The position and the score of the one draw, as (2, dim).
    sums
        The output, as (4, BLOCK_SIZE). ``symbolic.stein`` defines the sums.
    """
    dim = x.shape[2]
    lane_count = VECTOR_BYTES // x.itemsize
    for first in range(0, BLOCK_SIZE, lane_count):
        squared_distance = extra_sum = drift = score_product = broadcast_scalar(x, 0)
        for k in range(dim):
            flat_index = (block * BLOCK_SIZE + first) * dim + k * lane_count
            difference = load_vector(x, flat_index) - broadcast_scalar(x, draw[0, k])
            if extra_sum_kind == EXTRA_SUM_NORM:
                scaled = difference * broadcast_scalar(x, precision[k])
            else:
                scaled = difference
            block_score = load_vector(score, flat_index)
            draw_score = broadcast_scalar(x, draw[1, k])
            squared_distance += scaled * difference
            extra_sum += scaled * (scaled if extra_sum_kind == EXTRA_SUM_NORM else block_score)
            drift += scaled * (block_score - draw_score)
            score_product += block_score * draw_score
        store_vector(sums, DISTANCE_ROW * BLOCK_SIZE + first, squared_distance)
        if extra_sum_kind != EXTRA_SUM_NONE:
            store_vector(sums, EXTRA_ROW * BLOCK_SIZE + first, extra_sum)
        store_vector(sums, DRIFT_ROW * BLOCK_SIZE + first, drift)
        store_vector(sums, SCORE_PRODUCT_ROW * BLOCK_SIZE + first, score_product)


@compile_inline
def fill_marginal_coefficients(
    marginals: np.ndarray, term_weights: np.ndarray, index: int, coefficients: np.ndarray
) -> None:
    """Fill the (5, marginal) ``coefficients`` with ``w₀``, ``w₁v``, ``w₂v²``, ``w₃v`` and ``v``.

    ``v`` holds the values of the packed ``marginals`` at draw ``index``.
    """
    unpack_row(marginals, index, coefficients[VALUE_ROW])
    for k in range(marginals.shape[2]):
        v = coefficients[VALUE_ROW, k]
        coefficients[ENERGY_TERM, k] = term_weights[ENERGY_TERM, k]
        coefficients[LINEAR_TERM, k] = term_weights[LINEAR_TERM, k] * v
        coefficients[QUADRATIC_TERM, k] = term_weights[QUADRATIC_TERM, k] * v * v
        coefficients[CROSS_TERM, k] = term_weights[CROSS_TERM, k] * v


@compile_inline
def add_marginal_terms(
    marginals: np.ndarray, block: int, coefficients: np.ndarray, sums: np.ndarray
) -> None:
    """Add ``Σₖ (−w₀|u − v| + w₁uv + w₂u²v²) + (Σₖ w₃uv)²`` to ``sums[KERNEL_ROW]``.

    ``u`` ranges over the draws of a block of the packed ``marginals``. ``coefficients`` is the
    output of ``fill_marginal_coefficients``.
    """
    marginal_count = marginals.shape[2]
    lane_count = VECTOR_BYTES // marginals.itemsize
    for first in range(0, BLOCK_SIZE, lane_count):
        moments = energy = cross = broadcast_scalar(marginals, 0)
        for k in range(marginal_count):
            flat_index = (block * BLOCK_SIZE + first) * marginal_count + k * lane_count
            u = load_vector(marginals, flat_index)
            energy_weight = broadcast_scalar(marginals, coefficients[ENERGY_TERM, k])
            v = broadcast_scalar(marginals, coefficients[VALUE_ROW, k])
            energy += energy_weight * compute_abs(u - v)
            linear = broadcast_scalar(marginals, coefficients[LINEAR_TERM, k])
            quadratic = broadcast_scalar(marginals, coefficients[QUADRATIC_TERM, k])
            moments += u * (linear + quadratic * u)
            cross += u * broadcast_scalar(marginals, coefficients[CROSS_TERM, k])
        accumulate_vector(sums, KERNEL_ROW * BLOCK_SIZE + first, moments - energy + cross * cross)
