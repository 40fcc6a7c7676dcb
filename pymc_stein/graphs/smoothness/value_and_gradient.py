"""Evaluate a scalar graph and its gradient at flat positions."""

import logging
import math
from collections.abc import Collection, Sequence
from itertools import pairwise, permutations

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph import Constant, Variable
from pytensor.tensor import TensorVariable

from pymc_stein.graphs.evaluate.batched import BatchedFunction
from pymc_stein.graphs.evaluate.options import DEFAULT_EVALUATION, EvalOptions
from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.graphs.inspect import get_scalar_op_name, is_continuous

logger = logging.getLogger(__name__)


class ValueAndGradient:
    """A sum of scalar graphs, such as a log density, and its gradient.

    Parameters
    ----------
    inputs : sequence of TensorVariable
        The variables whose elements are the coordinates of a position.
    shapes : sequence of tuple of int
        The shape of each input at one draw.
    terms : sequence of TensorVariable
        The scalars to add, which must already be numerically stabilized.
    offset : TensorVariable
        A scalar that is evaluated with the sum, and not differentiated.
    fixed_inputs : collection of Variable
        The inputs whose gradient is set to zero.
    evaluation : EvalOptions
        The backend that evaluates the graph.

    Attributes
    ----------
    function : BatchedFunction
        Maps one (draw, ...) array per input to the sum, ``offset``, and the gradient with respect
        to each input. That is zero for an input that is fixed or has no gradient.
    gradients : dict of Variable to Variable
        The gradient graphs of the other inputs.
    input_slices : list of slice
        The coordinates of each input.
    epsilon : float
        The largest machine epsilon among the dtypes of the inputs.
    """

    def __init__(
        self,
        inputs: Sequence[TensorVariable],
        shapes: Sequence[tuple[int, ...]],
        terms: Sequence[TensorVariable],
        offset: TensorVariable,
        fixed_inputs: Collection[Variable],
        evaluation: EvalOptions = DEFAULT_EVALUATION,
    ) -> None:
        self.inputs = list(inputs)
        self.shapes = list(shapes)
        self.terms = list(terms)
        edges = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes)])
        self.input_slices = [slice(start, stop) for start, stop in pairwise(edges)]
        total = pt.add(*terms)
        free_inputs = [
            variable
            for variable in inputs
            if is_continuous(variable) and variable not in fixed_inputs
        ]
        self.gradients = build_gradients(remove_support_checks(total), free_inputs)
        gradients = [self.gradients.get(variable, pt.zeros_like(variable)) for variable in inputs]
        self.function = BatchedFunction(
            inputs, [total, offset, *gradients], evaluation, rewrite="auto"
        )
        dtypes = [variable.dtype if is_continuous(variable) else float for variable in inputs]
        self.epsilon = max(float(np.finfo(dtype).eps) for dtype in dtypes)

    def split_inputs(self, x: np.ndarray) -> list[np.ndarray]:
        """Split ``x``, of shape (draw, coordinate), into one (draw, ...) view for each input."""
        return split_position(x, self.shapes)

    def make_coordinate_mask(self, inputs: Collection[Variable]) -> np.ndarray:
        """Make a mask of shape (coordinate,) that selects the coordinates of ``inputs``."""
        variable_sizes = [columns.stop - columns.start for columns in self.input_slices]
        return np.repeat([variable in inputs for variable in self.inputs], variable_sizes)

    def find_inputs(self, mask: np.ndarray) -> set[Variable]:
        """Find the inputs that have a coordinate in ``mask``, of shape (coordinate,)."""
        return {
            variable
            for variable, columns in zip(self.inputs, self.input_slices, strict=True)
            if mask[columns].any()
        }


def split_position(x: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """Split (draw, coordinate) ``x`` into a (draw, ...) view for each of ``shapes``."""
    parts = np.split(x, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=1)
    return [part.reshape(len(x), *shape) for part, shape in zip(parts, shapes, strict=True)]


def remove_support_checks(total: Variable) -> Variable:
    """Remove each ``switch(condition, term, -inf)`` from the terms of the sum ``total``.

    The result equals ``total`` wherever that is finite, so the gradient needs none of the checks.
    """
    node = total.owner
    op_name = node and get_scalar_op_name(node.op)
    if op_name in ("Add", "Sum", "DimShuffle"):
        return node.op(*map(remove_support_checks, node.inputs))
    if op_name == "Switch":
        for branch, term in permutations(node.inputs[1:]):
            is_neginf = isinstance(branch, Constant) and np.isneginf(branch.data).all()
            if is_neginf and term.type.broadcastable == total.type.broadcastable:
                return remove_support_checks(term)
    return total


def flatten_outputs(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate (draw, ...) ``arrays`` into a float array of shape (draw, element)."""
    matrices = [array.reshape(len(array), -1) for array in arrays]
    if len(matrices) == 1:
        return np.asarray(matrices[0], float)
    return np.concatenate(matrices, axis=1, dtype=float)


def evaluate_or_nan(
    function: BatchedFunction, column_count: int, *arrays: np.ndarray
) -> np.ndarray:
    """Evaluate ``function`` at points that may be outside its domain.

    ``arrays`` have shape (point, ...). The result holds the flattened outputs, with shape
    (point, column_count), and is NaN at each point where the graph raises an exception.
    """
    try:
        return flatten_outputs(function(*arrays))
    except Exception as error:
        # The graph may contain a user's Op, which can raise any exception outside its domain.
        point_count = len(arrays[0])
        if point_count == 1:
            logger.debug("The graph is undefined at a probe point, where it raised %r.", error)
            return np.full((1, column_count), np.nan)
        halves = [
            evaluate_or_nan(function, column_count, *(array[half] for array in arrays))
            for half in (slice(point_count // 2), slice(point_count // 2, point_count))
        ]
        return np.vstack(halves)


@set_graph_flags()
def build_gradients(total: TensorVariable, inputs: list[Variable]) -> dict[Variable, Variable]:
    """Build the gradient of ``total`` with respect to each of ``inputs`` that has one."""
    if not inputs:
        return {}
    try:
        return dict(zip(inputs, grad(total, inputs, disconnected_inputs="ignore"), strict=True))
    except (NotImplementedError, NullTypeGradError, ValueError) as error:
        # PyTensor 2 raises the ValueError for a sparse matrix times a vector.
        if len(inputs) == 1:
            logger.debug("%s has no gradient, because grad raised %r.", inputs[0], error)
            return {}
        half = len(inputs) // 2
        return build_gradients(total, inputs[:half]) | build_gradients(total, inputs[half:])
