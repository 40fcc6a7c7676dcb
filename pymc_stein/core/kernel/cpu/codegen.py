"""Convert a symbolic Stein kernel to a scalar function that Numba inlines in its loops."""

from collections.abc import Callable
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from numba import types
from numba.extending import overload
from pytensor.graph import FunctionGraph, rewrite_graph

from pymc_stein.core.kernel.base_kernel import KERNEL_REGISTRY, BaseKernel
from pymc_stein.internals import numba_funcify
from pymc_stein.runtime.jit import JIT_OPTIONS


def evaluate_pair_kernel(digest: int, *sums: float) -> float:
    """Evaluate the Stein kernel registered under ``digest`` from five sums, in Numba code only."""
    raise TypeError("evaluate_pair_kernel can be called from Numba code only")


@overload(evaluate_pair_kernel, strict=False, prefer_literal=True, jit_options=JIT_OPTIONS)
def generate_pair_kernel(
    digest: Any, squared_distance: Any, extra_sum: Any, drift: Any, score_product: Any, trace: Any
) -> Callable[..., float] | None:
    """Generate the implementation of ``evaluate_pair_kernel`` for a constant ``digest``.

    Numba calls this only when a loop is not in its disk cache. The parameter names must match
    those of the returned function.
    """
    if not isinstance(digest, types.IntegerLiteral):
        return None
    graph = build_scalar_graph(KERNEL_REGISTRY[digest.literal_value])
    evaluate_graph = numba_funcify(graph, squeeze_output=True)
    return lambda digest, squared_distance, extra_sum, drift, score_product, trace: evaluate_graph(
        squared_distance, extra_sum, drift, score_product, trace
    )


def build_scalar_graph(base_kernel: BaseKernel) -> FunctionGraph:
    """Build the Stein kernel as a graph of scalar Ops, whose inputs are the five sums."""
    from pymc_stein.core.kernel.cpu.scalar_rewrites import ScalarRewriter

    apply_op = ScalarRewriter()
    sums = [pt.dscalar(f"sum_{index}") for index in range(5)]
    graph = FunctionGraph(sums, [base_kernel.build_stein_graph(*sums)])
    rewrite_graph(graph, include=("canonicalize",))
    scalars = {tensor: ps.float64() for tensor in graph.inputs}
    for node in graph.toposort():
        inputs = [
            scalars[tensor] if tensor in scalars else ps.constant(tensor.data[()])
            for tensor in node.inputs
        ]
        scalars[node.out] = apply_op(node.op.scalar_op, *inputs)
    return FunctionGraph([scalars[tensor] for tensor in graph.inputs], [scalars[graph.outputs[0]]])
