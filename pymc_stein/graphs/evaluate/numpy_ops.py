"""Implement the supported Ops as NumPy functions that evaluate many draws at once.

Every array has the draws on its first axis, whose length is 1 if the array does not depend on the
draw. The functions never write to their arguments.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import scipy
from pytensor.graph import Apply, Op, Variable
from pytensor.tensor import tensor

from pymc_stein.graphs.evaluate import linear_algebra
from pymc_stein.graphs.evaluate.elementwise import (
    SCALAR_OPS,
    ArrayFunction,
    build_elementwise,
    unwrap_outputs,
)
from pymc_stein.graphs.evaluate.indexing import (
    build_gather,
    build_scatter,
    expand_to_ndim,
    select_draw,
)
from pymc_stein.graphs.inspect import get_op_name

# Builds the batched function of a node, given a flag for each input that depends on the draw.
# Returns None if there is no such function, as when the output's shape could depend on the draw.
OpRule = Callable[[Apply, Sequence[bool]], ArrayFunction | None]
MAX_SHORT_AXIS_LENGTH = 12


def build_array_function(node: Apply, is_varying: Sequence[bool]) -> ArrayFunction | None:
    """Apply the ``OpRule`` for ``node``, or return ``None`` if its Op has no rule."""
    rule = OP_RULES.get(get_op_name(node.op))
    return None if rule is None else rule(node, is_varying)


def is_supported_op(op: Op) -> bool:
    """Return whether ``op`` is in ``OP_RULES``, or its scalar Op is in ``SCALAR_OPS``."""
    if get_op_name(op) == "Elemwise":
        return get_op_name(op.scalar_op) in SCALAR_OPS
    return get_op_name(getattr(op, "core_op", op)) in OP_RULES


def make_rule(function: Callable[..., Any], constant_inputs: slice = slice(0)) -> OpRule:
    """Make a rule of ``function(node, *arrays)``, if ``constant_inputs`` do not vary by draw."""

    def bind_node(node: Apply, is_varying: Sequence[bool]) -> ArrayFunction | None:
        return None if any(is_varying[constant_inputs]) else partial(function, node)

    return bind_node


def perform_node(node: Apply, *inputs: Any) -> list[Any]:
    """Evaluate ``node`` at one draw with PyTensor's Python implementation."""
    output_storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.perform(node, inputs, output_storage)
    return [cell[0] for cell in output_storage]


def perform_per_draw(node: Apply, *arrays: np.ndarray) -> Any:
    """Evaluate ``node`` on (draw, ...) ``arrays`` with one call of ``perform`` for each draw."""
    draw_count = max(len(array) for array in arrays if isinstance(array, np.ndarray))
    results = [perform_node(node, *select_draw(arrays, index)) for index in range(draw_count)]
    return unwrap_outputs([np.array(output) for output in zip(*results, strict=True)])


def get_batched_axes(node: Apply) -> tuple[int, ...]:
    """Return the axes of ``node.op``, as non-negative axes of an array with a draw axis."""
    axes = node.op.axis
    ndim = node.inputs[0].ndim
    if axes is None:
        axes = range(ndim)
    elif not isinstance(axes, tuple):
        axes = np.ravel(axes)
    return tuple(int(axis) % ndim + 1 for axis in axes)


def extract_axis(node: Apply, arrays: Sequence[np.ndarray], input_index: int) -> tuple[Any, ...]:
    """Return the axis of ``node``, shifted for the draw axis, followed by the other ``arrays``.

    PyTensor 2 passes the axis as the input at ``input_index``, and PyTensor 3 stores it in the Op.
    """
    operands = list(arrays)
    axis = node.op.axis if hasattr(node.op, "axis") else int(operands.pop(input_index)[0])
    batched_axis = axis + 1 if axis >= 0 else axis
    return batched_axis, *operands


def apply_reduction(ufunc: np.ufunc, node: Apply, x: np.ndarray) -> np.ndarray:
    if not x.size:
        return perform_per_draw(node, x)
    dtype = node.out.dtype
    reduced = reduce_axes(ufunc, x, get_batched_axes(node), node.op.acc_dtype or dtype)
    return np.asarray(reduced, dtype)


def reduce_axes(ufunc: np.ufunc, x: np.ndarray, axes: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Compute ``ufunc.reduce(x, axes, dtype)``, avoiding NumPy's overhead on short inner loops."""
    other_axes = [axis for axis in range(x.ndim) if axis not in axes]
    if ufunc is np.add and x.dtype == dtype == np.float64:
        return np.einsum(x, range(x.ndim), other_axes)
    if len(axes) == 1 and x.shape[axes[0]] <= MAX_SHORT_AXIS_LENGTH:
        return reduce(ufunc, x.astype(dtype, copy=False).transpose(*axes, *other_axes))
    return ufunc.reduce(x, axes, dtype)


def apply_nonzero_product(node: Apply, x: np.ndarray) -> np.ndarray:
    """Multiply the nonzero elements of ``x``. The result is zero where there are none."""
    product = apply_reduction(np.multiply, node, np.where(x == 0, 1, x))
    return product * x.any(get_batched_axes(node))


def apply_argmax(node: Apply, x: np.ndarray) -> np.ndarray:
    axes = get_batched_axes(node)
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], -1).argmax(axis=-1)


def apply_cumulative(node: Apply, x: np.ndarray) -> np.ndarray:
    ufunc = np.add if node.op.mode == "add" else np.multiply
    # As in perform, booleans and narrow integers accumulate in 64 bits, whatever the node declares.
    return ufunc.accumulate(x, get_batched_axes(node)[0])


def apply_sort(function: Callable[..., np.ndarray], node: Apply, *arrays: np.ndarray) -> np.ndarray:
    axis, x = extract_axis(node, arrays, 1)
    return function(x, axis, kind=node.op.kind)


def apply_softmax(node: Apply, x: np.ndarray) -> np.ndarray:
    """Compute in the output's dtype, since NumPy's ``exp`` of an int8 is a float16."""
    return scipy.special.softmax(np.asarray(x, node.out.dtype), get_batched_axes(node))


def apply_log_softmax(node: Apply, x: np.ndarray) -> np.ndarray:
    """Compute the log softmax without SciPy, whose first call spends a second on imports."""
    x = np.asarray(x, node.out.dtype)
    shifted = x - x.max(get_batched_axes(node), keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(get_batched_axes(node), keepdims=True))


def apply_softmax_gradient(
    node: Apply, output_gradient: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    mean_gradient = (output_gradient * probabilities).sum(get_batched_axes(node), keepdims=True)
    return probabilities * (output_gradient - mean_gradient)


def build_dimshuffle(node: Apply, _is_varying: Sequence[bool]) -> ArrayFunction:
    """Build a transposition, followed by an index that adds and drops axes of length 1."""
    op = node.op
    axis_order = (0, *(axis + 1 for axis in (*op.shuffle, *op.drop)))
    index = (
        slice(None),
        *(np.newaxis if axis == "x" else slice(None) for axis in op.new_order),
        *[0] * len(op.drop),
    )
    return lambda x: x.transpose(axis_order)[index]


def apply_reshape(_node: Apply, x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    # Reshaping one draw resolves any length of -1.
    return x.reshape(len(x), *x[0].reshape(shape[0]).shape)


def apply_make_vector(node: Apply, *elements: np.ndarray) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*elements), 1, dtype=node.out.dtype)


def apply_alloc(_node: Apply, x: np.ndarray, *lengths: np.ndarray) -> np.ndarray:
    return np.broadcast_to(expand_to_ndim(x, 1 + len(lengths)), (len(x), *select_draw(lengths, 0)))


def apply_join(node: Apply, *arrays: np.ndarray) -> np.ndarray:
    axis, *parts = extract_axis(node, arrays, 0)
    draw_count = max(map(len, parts))
    parts = [np.broadcast_to(part, (draw_count, *part.shape[1:])) for part in parts]
    return np.concatenate(parts, axis, dtype=node.out.dtype)


def build_join(node: Apply, is_varying: Sequence[bool]) -> ArrayFunction | None:
    """Build a concatenation, unless its axis, the first input in PyTensor 2, varies by draw."""
    has_varying_axis = not hasattr(node.op, "axis") and is_varying[0]
    return None if has_varying_axis else partial(apply_join, node)


def apply_split(node: Apply, *arrays: np.ndarray) -> Any:
    axis, x, sizes = extract_axis(node, arrays, 1)
    # perform raises an exception if the sizes are invalid.
    perform_node(node, *select_draw(arrays, 0))
    return unwrap_outputs(np.split(x, sizes[0].cumsum()[:-1], axis))


def extract_diagonal(node: Apply, x: np.ndarray) -> np.ndarray:
    ndim = x.ndim - 1
    return x.diagonal(node.op.offset, node.op.axis1 % ndim + 1, node.op.axis2 % ndim + 1)


def apply_specify_shape(node: Apply, x: np.ndarray, *lengths: Any) -> np.ndarray:
    perform_node(node, x[0], *select_draw(lengths, 0))
    return x


def apply_assert(node: Apply, x: np.ndarray, *conditions: np.ndarray) -> np.ndarray:
    if not all(condition.all() for condition in conditions):
        raise node.op.exc_type(node.op.msg)
    return np.broadcast_to(x, (max(map(len, (x, *conditions))), *x.shape[1:]))


def build_blockwise(node: Apply, is_varying: Sequence[bool]) -> ArrayFunction | None:
    """Build the function of the core Op, with the batch axes merged into the draw axis."""
    batch_ndim = node.op.batch_ndim(node)

    def make_core_variable(variable: Variable) -> Variable:
        return tensor(dtype=variable.dtype, shape=variable.type.shape[batch_ndim:])

    core_node = Apply(
        node.op.core_op,
        [make_core_variable(variable) for variable in node.inputs],
        [make_core_variable(variable) for variable in node.outputs],
    )
    if get_op_name(core_node.op) in MATRIX_OP_RULES:
        # These functions broadcast over any number of leading axes.
        return build_array_function(core_node, is_varying)
    is_batched = [
        varies or not all(variable.type.broadcastable[:batch_ndim])
        for variable, varies in zip(node.inputs, is_varying, strict=True)
    ]
    core_function = build_array_function(core_node, is_batched)
    if core_function is None:
        return None
    leading_ndim = 1 + batch_ndim

    def apply_to_batch(*arrays: np.ndarray) -> Any:
        batch_shape = np.broadcast_shapes(*(array.shape[:leading_ndim] for array in arrays))
        core_inputs = []
        for array, has_batch in zip(arrays, is_batched, strict=True):
            leading_shape = batch_shape if has_batch else (1,) * leading_ndim
            core_shape = array.shape[leading_ndim:]
            broadcast = np.broadcast_to(array, leading_shape + core_shape)
            core_inputs.append(broadcast.reshape(math.prod(leading_shape), *core_shape))
        result = core_function(*core_inputs)
        outputs = result if len(node.outputs) > 1 else [result]
        return unwrap_outputs([array.reshape(batch_shape + array.shape[1:]) for array in outputs])

    return apply_to_batch


TRAILING_INPUTS = slice(1, None)
MATRIX_OP_RULES: dict[str, OpRule] = {
    "Dot": linear_algebra.build_dot,
    "BatchedDot": linear_algebra.build_dot,
    "Convolve1d": linear_algebra.build_convolve,
    "BlockDiagonal": linear_algebra.build_block_diagonal,
    "Cholesky": linear_algebra.build_cholesky,
    "SolveTriangular": linear_algebra.build_solve_triangular,
}
OP_RULES: dict[str, OpRule] = {
    **MATRIX_OP_RULES,
    "pytensor.sparse.math.Dot": linear_algebra.build_sparse_dot,
    "StructuredDot": linear_algebra.build_sparse_dot,
    "Elemwise": build_elementwise,
    "Blockwise": build_blockwise,
    "Sum": make_rule(partial(apply_reduction, np.add)),
    "Prod": make_rule(partial(apply_reduction, np.multiply)),
    "Max": make_rule(partial(apply_reduction, np.maximum)),
    "Min": make_rule(partial(apply_reduction, np.minimum)),
    "All": make_rule(partial(apply_reduction, np.logical_and)),
    "Any": make_rule(partial(apply_reduction, np.logical_or)),
    "ProdWithoutZeros": make_rule(apply_nonzero_product),
    "Argmax": make_rule(apply_argmax),
    "CumOp": make_rule(apply_cumulative),
    "SortOp": make_rule(partial(apply_sort, np.sort), TRAILING_INPUTS),
    "ArgSortOp": make_rule(partial(apply_sort, np.argsort), TRAILING_INPUTS),
    "Softmax": make_rule(apply_softmax),
    "LogSoftmax": make_rule(apply_log_softmax),
    "SoftmaxGrad": make_rule(apply_softmax_gradient),
    "SplineWrapper": make_rule(lambda node, x: perform_node(node, x)[0]),
    "DimShuffle": build_dimshuffle,
    "Reshape": make_rule(apply_reshape, TRAILING_INPUTS),
    "Alloc": make_rule(apply_alloc, TRAILING_INPUTS),
    "MakeVector": make_rule(apply_make_vector),
    "Join": build_join,
    "Split": make_rule(apply_split, TRAILING_INPUTS),
    "ExtractDiag": make_rule(extract_diagonal),
    "SpecifyShape": make_rule(apply_specify_shape, TRAILING_INPUTS),
    **dict.fromkeys(["Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1"], build_gather),
    **dict.fromkeys(
        ["IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1"], build_scatter
    ),
    **dict.fromkeys(["CheckAndRaise", "Assert", "CheckParameterValue"], make_rule(apply_assert)),
    **dict.fromkeys(
        [
            "ScalarFromTensor",
            "TensorFromScalar",
            "ViewOp",
            "ZeroGrad",
            "DisconnectedGrad",
            "SpecifyAssumptions",
        ],
        make_rule(lambda _, x: x),
    ),
    **dict.fromkeys(
        ["Solve", "CholeskySolve", "MatrixInverse", "Det", "SLogDet", "FillDiagonal"],
        make_rule(perform_per_draw),
    ),
}
