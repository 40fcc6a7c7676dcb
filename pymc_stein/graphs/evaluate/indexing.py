"""Implement the indexing Ops on arrays that have the draws on their first axis.

An index is resolved by applying it, with NumPy, to the flat indices of the elements of one draw. So
none of the rules of advanced indexing is reimplemented here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy
from pytensor.graph import Apply

from pymc_stein.graphs.evaluate.elementwise import ArrayFunction
from pymc_stein.graphs.inspect import get_op_name
from pymc_stein.internals import indices_from_subtensor


def build_index(node: Apply, index_inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Build the NumPy index of ``node`` from the values of its index inputs."""
    return indices_from_subtensor(index_inputs, getattr(node.op, "idx_list", None))


def select_draw(values: Sequence[Any], draw_index: int) -> list[Any]:
    """Select one draw from each of ``values``, whose draw axis may have length 1.

    Slices and ``None``, which PyTensor 2 passes as inputs, have no draw axis and are unchanged.
    """
    return [
        value[draw_index % len(value)] if isinstance(value, np.ndarray) else value
        for value in values
    ]


def has_static_shape(node: Apply, operand_count: int, is_varying: Sequence[bool]) -> bool:
    """Return whether the index of ``node`` selects the same shape at every draw.

    The index inputs follow the first ``operand_count`` inputs. An integer index may depend on the
    draw, but a mask or the bound of a slice may not.
    """
    index_inputs = node.inputs[operand_count:]
    # With input numbers in place of values, the entries that are not slices identify their inputs.
    index = build_index(node, range(len(index_inputs)))
    non_slice_inputs = [entry for entry in index if isinstance(entry, int)]
    return all(
        input_number in non_slice_inputs and "int" in index_inputs[input_number].dtype
        for input_number in np.flatnonzero(is_varying[operand_count:])
    )


def is_basic_indexing(node: Apply, operand_count: int, is_varying: Sequence[bool]) -> bool:
    """Return whether ``node`` indexes with slices and scalars that do not depend on the draw."""
    is_basic_op = get_op_name(node.op) in ("Subtensor", "IncSubtensor")
    return is_basic_op and not any(is_varying[operand_count:])


def make_index_resolver(node: Apply, is_varying: Sequence[bool]) -> Callable[..., np.ndarray]:
    """Make a function that converts the index of ``node`` to flat indices, as (draw, ...).

    The function takes the shape of one draw of the indexed array and the values of the index
    inputs. If ``is_varying`` flags none of those, the result has one draw, and is cached.
    """
    cached: np.ndarray | None = None

    def resolve_index(shape: tuple[int, ...], index_inputs: Sequence[Any]) -> np.ndarray:
        nonlocal cached
        if cached is not None:
            return cached
        flat_indices = np.arange(math.prod(shape)).reshape(shape)

        def resolve_at_draw(draw_index: int) -> np.ndarray:
            return flat_indices[build_index(node, select_draw(index_inputs, draw_index))]

        if not any(is_varying):
            cached = np.asarray(resolve_at_draw(0))[None]
            return cached
        index = build_index(node, index_inputs)
        if all(isinstance(entry, np.ndarray) and entry.dtype != bool for entry in index):
            ndim = max(entry.ndim for entry in index)
            return flat_indices[tuple(expand_to_ndim(entry, ndim) for entry in index)]
        draw_count = len(index_inputs[list(is_varying).index(True)])
        return np.array([resolve_at_draw(draw_index) for draw_index in range(draw_count)])

    return resolve_index


def build_gather(node: Apply, is_varying: Sequence[bool]) -> ArrayFunction | None:
    """Build ``x[index]``, or return ``None`` if its shape could depend on the draw."""
    if not has_static_shape(node, 1, is_varying):
        return None
    if is_basic_indexing(node, 1, is_varying):
        return lambda x, *index_inputs: x[:, *build_index(node, select_draw(index_inputs, 0))]
    resolve_index = make_index_resolver(node, is_varying[1:])

    def gather_elements(x: np.ndarray, *index_inputs: Any) -> np.ndarray:
        indices = resolve_index(x.shape[1:], index_inputs)
        flat_x = flatten_per_draw(x)
        if len(indices) == 1:
            return flat_x.take(indices[0], axis=1)
        return np.take_along_axis(flat_x, flatten_per_draw(indices), axis=1).reshape(indices.shape)

    return gather_elements


def build_scatter(node: Apply, is_varying: Sequence[bool]) -> ArrayFunction | None:
    """Build ``x[index].set(y)`` or ``inc(y)``; ``None`` if a shape could depend on the draw."""
    if not has_static_shape(node, 2, is_varying):
        return None
    is_assignment = node.op.set_instead_of_inc
    is_basic = is_basic_indexing(node, 2, is_varying)
    has_constant_index = not any(is_varying[2:])
    ignores_duplicates = getattr(node.op, "ignore_duplicates", False)
    sums_duplicates = not (is_assignment or is_basic or ignores_duplicates)
    resolve_index = make_index_resolver(node, is_varying[2:])
    scatter_add = make_scatter_add()

    def scatter_elements(x: np.ndarray, y: np.ndarray, *index_inputs: Any) -> np.ndarray:
        arrays = [value for value in (x, y, *index_inputs) if isinstance(value, np.ndarray)]
        draw_count = max(map(len, arrays))
        result = np.array(np.broadcast_to(x, (draw_count, *x.shape[1:])), order="C")
        index: Any
        if is_basic:
            target = result
            index = (slice(None), *build_index(node, select_draw(index_inputs, 0)))
            y = expand_to_ndim(y, result[index].ndim)
        else:
            target = flatten_per_draw(result)
            indices = resolve_index(x.shape[1:], index_inputs)
            y = np.broadcast_to(expand_to_ndim(y, indices.ndim), (draw_count, *indices.shape[1:]))
            y = flatten_per_draw(y)
            if (
                sums_duplicates
                and has_constant_index
                and np.can_cast(y.dtype, x.dtype, "same_kind")
            ):
                scatter_add(target, y, indices.ravel())
                return result
            if len(indices) > 1:
                index = (np.arange(draw_count)[:, None], flatten_per_draw(indices))
            else:
                index = (slice(None), indices.ravel())
        if is_assignment:
            target[index] = y
        elif sums_duplicates:
            np.add.at(target, index, y)
        else:
            target[index] += y
        return result

    return scatter_elements


def make_scatter_add() -> Callable[[np.ndarray, np.ndarray, np.ndarray], None]:
    """Make a faster ``np.add.at(target, (slice(None), indices), y)``, as a sparse matrix product.

    ``target`` has shape (draw, element), ``y`` (draw, index), and ``indices`` (index,). The first
    call builds the matrix, so ``indices`` must be the same in every call.
    """
    cached: tuple[Any, Any] | None = None

    def scatter_add(target: np.ndarray, y: np.ndarray, indices: np.ndarray) -> None:
        nonlocal cached
        if cached is None:
            cached = build_scatter_matrix(indices, target.shape[1], target.dtype)
        columns, matrix = cached
        target[:, columns] += (matrix @ y.T.astype(target.dtype, order="C")).T

    return scatter_add


def build_scatter_matrix(
    indices: np.ndarray, element_count: int, dtype: np.dtype
) -> tuple[np.ndarray | slice, Any]:
    """Build the sparse matrix that sums the values with equal ``indices``.

    Returns
    -------
    elements : ndarray or slice
        The elements to which the sums belong: all ``element_count``, unless ``indices`` are few.
    matrix : scipy.sparse.csr_array of shape (element, index)
    """
    elements: np.ndarray | slice
    if len(indices) < element_count / 4:
        unique_indices, rows = np.unique(indices, return_inverse=True)
        elements = unique_indices
        row_count = len(unique_indices)
    else:
        elements = slice(None)
        rows = indices
        row_count = element_count
    entries = (np.ones(len(indices), dtype), (rows, np.arange(len(indices))))
    return elements, scipy.sparse.csr_array(entries, (row_count, len(indices)))


def flatten_per_draw(array: np.ndarray) -> np.ndarray:
    """Reshape a (draw, ...) ``array`` to (draw, element)."""
    return array.reshape(len(array), math.prod(array.shape[1:]))


def expand_to_ndim(array: np.ndarray, ndim: int) -> np.ndarray:
    """Insert axes after the draw axis, up to ``ndim``, so ``array`` broadcasts as one draw does."""
    return np.expand_dims(array, tuple(range(1, ndim - array.ndim + 1)))
