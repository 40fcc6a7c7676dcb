"""Check a node's batched function against PyTensor's own ``perform``, at one draw."""

import logging
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from pytensor.graph import Apply
from pytensor.tensor.elemwise import Elemwise

from pymc_stein.graphs.evaluate.indexing import select_draw
from pymc_stein.graphs.evaluate.numpy_ops import perform_node

logger = logging.getLogger(__name__)

# What built-in Ops raise for invalid values. LinAlgError and ParameterValueError are ValueErrors.
EVALUATION_ERRORS = (ArithmeticError, AssertionError, IndexError, ValueError)
# Per array and draw. Some implementations of perform loop over the elements in Python.
MAX_VERIFIED_SIZE = 2000


class NodeVerifier:
    """Verifies the nodes of one graph, once for each combination of an Op and its input types."""

    def __init__(self) -> None:
        self.verified: set[Hashable] = set()

    def detect_mismatch(self, node: Apply, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
        """Return whether ``outputs`` differ from those of ``node.op.perform`` at the last draw.

        ``inputs`` and ``outputs`` hold arrays of shape (draw, ...).
        """
        if not is_worth_verifying(node):
            return False
        key = (node.op, *(variable.type for variable in node.inputs))
        if key in self.verified:
            return False
        arguments = select_draw(inputs, -1)
        actual = select_draw(outputs, -1)
        if any(getattr(array, "size", 0) > MAX_VERIFIED_SIZE for array in (*arguments, *actual)):
            return False
        try:
            node.op.prepare_node(node, None, None, "py")
            expected = perform_node(node, *arguments)
        except (*EVALUATION_ERRORS, NotImplementedError, TypeError) as error:
            logger.debug("%s is not verified, because its perform raised %r.", node.op, error)
            return False
        if all(is_close(*pair, arguments) for pair in zip(actual, expected, strict=True)):
            self.verified.add(key)
            return False
        logger.debug("%s runs draw by draw, because its batched result is wrong.", node.op)
        return True


def is_worth_verifying(node: Apply) -> bool:
    """Return whether ``perform`` is a separate implementation that needs no compilation."""
    if isinstance(node.op, Elemwise):
        # On float64, perform calls the same ufunc, or loops in Python.
        has_casts = any(variable.dtype != "float64" for variable in node.inputs)
        # With more than two operands, perform can overflow in a narrow dtype, unlike compiled code.
        is_variadic = node.op.scalar_op.nin < 0 and len(node.inputs) > 2
        return has_casts and not is_variadic and not hasattr(node.op.scalar_op, "fgraph")
    return not hasattr(getattr(node.op, "core_op", node.op), "inner_inputs")


def is_close(actual: Any, expected: Any, arguments: Sequence[Any]) -> bool:
    """Compare one output at one draw, up to the rounding error that ``arguments`` can cause."""
    actual = np.asarray(actual)
    expected = np.asarray(expected)
    if actual.shape != expected.shape:
        return False
    if np.array_equal(actual, expected):
        return True
    if actual.dtype.kind not in "fc":
        return False
    # Terms of a sum can cancel, so its error is relative to the arguments.
    arrays = [np.asarray(array) for array in (actual, expected, *arguments)]
    floats = [array for array in arrays if array.dtype.kind in "fc"]
    scale = max(np.abs(array).max(initial=0, where=np.isfinite(array)) for array in floats)
    tolerance = np.finfo(actual.dtype).eps ** (1 / 3) * scale
    # Implementations differ in whether an undefined result is NaN or infinite.
    is_finite = np.isfinite(actual) & np.isfinite(expected)
    return np.allclose(actual[is_finite], expected[is_finite], rtol=0, atol=tolerance)
