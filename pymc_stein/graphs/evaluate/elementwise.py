"""Implement the elementwise Ops as NumPy functions."""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import scipy
from pytensor.graph import Apply
from pytensor.tensor import tensor
from pytensor.tensor.elemwise import Elemwise

from pymc_stein.graphs.evaluate.compiled import compile_graph
from pymc_stein.graphs.inspect import get_op_name
from pymc_stein.internals import import_func_from_string

# Maps a (draw, ...) array for each input of a node to its output, or to a list if it has several.
ArrayFunction = Callable[..., Any]


def softplus(x: np.ndarray) -> np.ndarray:
    """Compute ``log1p(exp(-|x|)) + max(x, 0)``, reusing one buffer."""
    buffer = np.copysign(x, -1, out=np.empty_like(x))
    np.exp(buffer, out=buffer)
    np.log1p(buffer, out=buffer)
    return np.add(buffer, np.maximum(x, 0), out=buffer)


def sigmoid(x: np.ndarray) -> np.ndarray:
    """Compute ``1 / (1 + exp(-x))``, reusing one buffer."""
    buffer = np.negative(x, out=np.empty_like(x))
    np.exp(buffer, out=buffer)
    np.add(buffer, 1, out=buffer)
    return np.reciprocal(buffer, out=buffer)


# The supported scalar Ops. None selects the NumPy or SciPy function in the Op's nfunc_spec.
SCALAR_OPS: dict[str, ArrayFunction | None] = {
    "Add": lambda *terms: reduce(np.add, sorted(terms, key=np.size)),
    "Mul": lambda *factors: reduce(np.multiply, sorted(factors, key=np.size)),
    "Cast": np.asarray,
    "Identity": np.asarray,
    "Second": lambda like, value: np.broadcast_to(value, np.broadcast(like, value).shape),
    "Switch": np.where,
    # Unlike in np.clip, the lower bound takes precedence where it exceeds the upper bound.
    "Clip": lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Log1mexp": lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    "TriGamma": lambda x: scipy.special.zeta(2, x),
    "I0e": lambda x: scipy.special.i0e(x),
    "I1e": lambda x: scipy.special.i1e(x),
    **dict.fromkeys(
        """LT GT LE GE EQ NEQ AND OR XOR Invert IsNan IsInf Sub Neg TrueDiv Reciprocal Sqr Sqrt Pow
        Abs Sign Maximum Minimum Floor Ceil Trunc RoundHalfToEven IntDiv Mod Exp Exp2 Expm1 Log
        Log2 Log10 Log1p Sin Cos Tan ArcSin ArcCos ArcTan ArcTan2 Sinh Cosh Tanh ArcSinh ArcCosh
        ArcTanh Erf Erfc Erfcx Erfinv Erfcinv Gamma GammaLn Psi GammaInc GammaIncC BetaInc Hyp2F1
        PolyGamma I0 I1 Ive Kve Owens_t""".split()  # noqa: SIM905
    ),
}


def build_elementwise(node: Apply, _is_varying: Sequence[bool] = ()) -> ArrayFunction:
    return build_scalar_function(node.op.scalar_op, node)


def build_scalar_function(op: ps.ScalarOp, node: Apply) -> ArrayFunction:
    """Build the array function of the scalar ``op``, with the dtypes of ``node``."""
    op_name = get_op_name(op)
    if op_name == "Composite" and all(
        get_op_name(inner_node.op) in SCALAR_OPS for inner_node in op.fgraph.apply_nodes
    ):
        return build_composite(op)
    if op_name not in SCALAR_OPS:
        return compile_scalar_op(op, tuple(variable.dtype for variable in node.inputs))
    function = SCALAR_OPS[op_name] or import_func_from_string(op.nfunc_spec[0])
    if isinstance(op, ps.Add | ps.Mul) and len(node.inputs) == 2:
        function = np.add if isinstance(op, ps.Add) else np.multiply
    dtype = np.dtype(node.outputs[0].dtype)
    cast_indices = []
    # NumPy would add booleans logically, and take the logarithm of a small integer in float16.
    if isinstance(op, ps.Add | ps.Mul) or dtype.kind == "f":
        # The first input of these two Ops only provides a condition or a shape.
        first_operand = 1 if isinstance(op, ps.Switch | ps.Second) else 0
        operand_indices = range(first_operand, len(node.inputs))
        cast_indices = [index for index in operand_indices if node.inputs[index].dtype != dtype]
    if not cast_indices:
        return lambda *inputs: np.asarray(function(*inputs), dtype)

    def apply_with_casts(*inputs: np.ndarray) -> np.ndarray:
        operands = (
            np.asarray(value, dtype) if index in cast_indices else value
            for index, value in enumerate(inputs)
        )
        return np.asarray(function(*operands), dtype)

    return apply_with_casts


def build_composite(op: ps.Composite) -> ArrayFunction:
    """Build the array function of a ``Composite``, to which PyTensor rewrites integer powers."""
    graph = op.fgraph
    steps = [(node, build_scalar_function(node.op, node)) for node in graph.toposort()]

    def evaluate_composite(*inputs: np.ndarray) -> Any:
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node, function in steps:
            arguments = (
                values[variable] if variable in values else np.asarray(variable.data)
                for variable in node.inputs
            )
            values[node.out] = function(*arguments)
        return unwrap_outputs([values[output] for output in graph.outputs])

    return evaluate_composite


@lru_cache(maxsize=64)
def compile_scalar_op(op: ps.ScalarOp, dtypes: tuple[str, ...]) -> ArrayFunction:
    """Compile an unsupported scalar ``op`` for inputs of ``dtypes``.

    An example is a loop in the gradient of ``gammainc``. One Op compiles much faster than a model.
    """
    vectors = [tensor(dtype=dtype, shape=(None,)) for dtype in dtypes]
    function = compile_graph(vectors, Elemwise(op)(*vectors, return_list=True))

    def evaluate_flattened(*inputs: np.ndarray) -> Any:
        arrays = np.broadcast_arrays(*inputs)
        outputs = function(
            *(np.array(array, dtype).ravel() for array, dtype in zip(arrays, dtypes, strict=True))
        )
        return unwrap_outputs([output.reshape(arrays[0].shape) for output in outputs])

    return evaluate_flattened


def unwrap_outputs(outputs: Sequence[Any]) -> Any:
    """Return the only one of ``outputs``, or a list of several, as an ``ArrayFunction`` does."""
    return outputs[0] if len(outputs) == 1 else list(outputs)
