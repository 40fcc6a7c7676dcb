"""Implement linear algebra Ops on stacks of matrices and vectors, whose leading axes broadcast.

Each ``build_*`` function is an ``OpRule``, as defined in ``numpy_ops``.
"""

import math
from collections.abc import Callable, Sequence
from ctypes import (
    CFUNCTYPE,
    PYFUNCTYPE,
    byref,
    c_char_p,
    c_double,
    c_int64,
    c_void_p,
    py_object,
    pythonapi,
)
from functools import cache
from itertools import compress, pairwise
from typing import Any

import numpy as np
import scipy
from pytensor.graph import Apply

from pymc_stein.graphs.evaluate.elementwise import ArrayFunction

# Above this order, one BLAS call per matrix is faster than one NumPy call per row of the stack.
MAX_SMALL_MATRIX_ORDER = 48


def build_dot(node: Apply, _is_varying: Sequence[bool]) -> ArrayFunction:
    """Build a matrix product, which is a single BLAS call if all the draws share one operand."""

    def multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        if math.prod(right.shape[:-2]) == 1:
            rows = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
            product = rows @ right.reshape(right.shape[-2:])
            return product.reshape(*left.shape[:-1], right.shape[-1])
        if math.prod(left.shape[:-2]) == 1:
            return multiply_matrices(right.mT, left.mT).mT
        # NumPy's matmul is slow for outer products.
        return left * right if left.shape[-1] == 1 else left @ right

    return lambda left, right: np.asarray(multiply_matrices(left, right), node.out.dtype)


def build_sparse_dot(node: Apply, is_varying: Sequence[bool]) -> ArrayFunction | None:
    """Build the product of a constant sparse matrix and a dense (draw, ...) operand, in any order.

    Return ``None`` if a sparse operand depends on the draw, or the output is sparse.
    """
    is_sparse = [hasattr(variable.type, "format") for variable in node.inputs]
    if any(compress(is_varying, is_sparse)) or hasattr(node.out.type, "format"):
        return None

    def multiply_along_axis(matrix: Any, dense: np.ndarray, axis: int) -> np.ndarray:
        moved = np.moveaxis(dense, axis, 0)
        product = matrix @ moved.reshape(len(moved), math.prod(moved.shape[1:]))
        product = product.reshape(len(product), *moved.shape[1:])
        return np.asarray(np.moveaxis(product, 0, axis), node.out.dtype)

    if is_sparse[0]:
        return lambda matrix, dense: multiply_along_axis(matrix, dense, 1)
    return lambda dense, matrix: multiply_along_axis(matrix.T, dense, -1)


def build_convolve(node: Apply, is_varying: Sequence[bool]) -> ArrayFunction | None:
    """Build a convolution along the last axis, unless its mode depends on the draw."""
    if is_varying[2]:
        return None

    def convolve_arrays(first: np.ndarray, second: np.ndarray, is_full: np.ndarray) -> np.ndarray:
        kernel, signal = sorted((first, second), key=lambda array: array.shape[-1])
        kernel_length = kernel.shape[-1]
        if is_full.all():
            padding = [(0, 0)] * (signal.ndim - 1) + [(kernel_length - 1, kernel_length - 1)]
            signal = np.pad(signal, padding)
        windows = np.lib.stride_tricks.sliding_window_view(signal, kernel_length, axis=-1)
        result = np.einsum("...ij,...j->...i", windows, kernel[..., ::-1], dtype=node.out.dtype)
        return np.broadcast_to(result, np.broadcast_shapes(result.shape, (*is_full.shape, 1)))

    return convolve_arrays


def build_cholesky(node: Apply, _is_varying: Sequence[bool]) -> ArrayFunction:
    """Build a Cholesky factorization that gives NaN for a matrix that is not positive definite."""

    def compute_cholesky(matrices: np.ndarray) -> np.ndarray:
        try:
            return np.linalg.cholesky(matrices, upper=not node.op.lower)
        except np.linalg.LinAlgError:
            if matrices.ndim == 2:
                return np.full(matrices.shape, np.nan)
            return np.array([compute_cholesky(matrix) for matrix in matrices])

    return lambda matrices: np.asarray(compute_cholesky(matrices), node.out.dtype)


def build_block_diagonal(node: Apply, _is_varying: Sequence[bool]) -> ArrayFunction:
    def join_blocks(*blocks: np.ndarray) -> np.ndarray:
        corners = np.cumsum([(0, 0), *(block.shape[-2:] for block in blocks)], axis=0)
        batch_shape = np.broadcast_shapes(*(block.shape[:-2] for block in blocks))
        result = np.zeros((*batch_shape, *corners[-1]), node.out.dtype)
        for block, (start, stop) in zip(blocks, pairwise(corners), strict=True):
            result[..., start[0] : stop[0], start[1] : stop[1]] = block
        return result

    return join_blocks


def build_solve_triangular(node: Apply, _is_varying: Sequence[bool]) -> ArrayFunction:
    """Build a triangular solver that treats right-hand sides with a common matrix as columns."""
    op = node.op

    def solve_systems(matrices: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        if op.b_ndim == 1:
            rhs = rhs[..., None]
        batch_shape = matrices.shape[:-2]
        order = matrices.shape[-1]
        matrix_count = math.prod(batch_shape)
        rhs_shape = np.broadcast_shapes(batch_shape, rhs.shape[:-2]) + rhs.shape[-2:]
        # Move the axes along which the matrix is broadcast to the end, and merge them into columns.
        broadcast_axes = [axis for axis, length in enumerate(batch_shape) if length == 1]
        trailing_axes = list(range(-len(broadcast_axes), 0))
        rhs = np.moveaxis(np.broadcast_to(rhs, rhs_shape), broadcast_axes, trailing_axes)
        column_count = math.prod(rhs.shape[-1 - len(broadcast_axes) :])
        is_small = order <= min(MAX_SMALL_MATRIX_ORDER, matrix_count)
        solver = solve_by_substitution if is_small else solve_with_blas
        solution = solver(
            matrices.reshape(matrix_count, order, order),
            rhs.reshape(matrix_count, order, column_count),
            op.lower,
            op.unit_diagonal,
        )
        solution = np.moveaxis(solution.reshape(rhs.shape), trailing_axes, broadcast_axes)
        return np.asarray(solution[..., 0] if op.b_ndim == 1 else solution, node.out.dtype)

    return solve_systems


def solve_by_substitution(
    matrices: np.ndarray, rhs: np.ndarray, is_lower: bool, has_unit_diagonal: bool
) -> np.ndarray:
    """Solve the systems of ``solve_with_blas`` row by row, vectorized over the matrices."""
    order = matrices.shape[-1]
    solution = np.empty(rhs.shape)
    for row in range(order) if is_lower else reversed(range(order)):
        solved = slice(row) if is_lower else slice(row + 1, order)
        residual = rhs[:, row] - (matrices[:, row, None, solved] @ solution[:, solved])[:, 0]
        solution[:, row] = residual if has_unit_diagonal else residual / matrices[:, row, row, None]
    return solution


def solve_with_blas(
    matrices: np.ndarray, rhs: np.ndarray, is_lower: bool, has_unit_diagonal: bool
) -> np.ndarray:
    """Solve ``matrices @ solution = rhs`` with one call of BLAS ``dtrsm`` for each matrix.

    Parameters
    ----------
    matrices : ndarray of shape (matrix, order, order)
    rhs : ndarray of shape (matrix, order, column)
    is_lower : bool
        Whether to read the lower or the upper triangle of each matrix.
    has_unit_diagonal : bool
        Whether to assume ones on the diagonal.

    Returns
    -------
    ndarray of shape (matrix, order, column)
    """
    solution = np.array(rhs, float, order="C")
    if not solution.size:
        return solution
    is_transposed = matrices.mT.flags.c_contiguous
    matrices = np.ascontiguousarray(matrices.mT if is_transposed else matrices, float)
    # BLAS reads a row-major matrix as its transpose, so it solves from the right.
    side = b"R"
    triangle = b"L" if is_lower == is_transposed else b"U"
    transpose = b"T" if is_transposed else b"N"
    diagonal = b"U" if has_unit_diagonal else b"N"
    order = byref(c_int64(solution.shape[1]))
    column_count = byref(c_int64(solution.shape[2]))
    alpha = byref(c_double(1))
    common_arguments = (side, triangle, transpose, diagonal, column_count, order, alpha)
    for matrix, columns in zip(matrices, solution, strict=True):
        load_dtrsm()(*common_arguments, matrix.ctypes, order, columns.ctypes, column_count)
    return solution


@cache
def load_dtrsm() -> Callable[..., None]:
    """Load ``dtrsm`` from SciPy's Cython API, since its Python wrapper would hold the GIL."""
    # Numba can look up the address, but importing it takes a quarter of a second.
    capsule = py_object(scipy.linalg.cython_blas.__pyx_capi__["dtrsm"])
    get_name = PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", pythonapi))
    get_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))
    return CFUNCTYPE(None, *[c_void_p] * 11)(get_pointer(capsule, get_name(capsule)))
