"""Inline and optimize a graph for evaluation with NumPy."""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable, vectorize_graph
from pytensor.graph.rewriting.basic import MergeOptimizer, in2out, node_rewriter
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.special import Softmax

from pymc_stein.graphs.evaluate.numpy_ops import is_supported_op
from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.graphs.inspect import get_op_name
from pymc_stein.internals import AdvancedIncSubtensor

COMPILED_ONLY_REWRITES = (
    "fusion",
    "cxx_only",
    "inplace",
    "BlasOpt",
    "reuse_decomposition_multiple_solves",
)


@set_graph_flags()
def build_inlined_graph(
    inputs: Sequence[TensorVariable], outputs: Sequence[Variable]
) -> FunctionGraph:
    """Copy a graph with its inner graphs inlined. Its shared variables follow ``inputs``."""
    shared = [leaf for leaf in graph_inputs(outputs) if isinstance(leaf, SharedVariable)]
    graph = FunctionGraph([*inputs, *shared], outputs)
    # Each rewrite concatenates its variables' stack traces, which can grow until memory runs out.
    for variable in (output for node in graph.apply_nodes for output in node.outputs):
        variable.tag.trace = []
    in2out(inline_inner_graph, ignore_newtrees=False).rewrite(graph)
    MergeOptimizer().rewrite(graph)
    in2out(lift_switch, rewrite_mask_as_switch, ignore_newtrees=False).rewrite(graph)
    return graph


@set_graph_flags()
def optimize_graph(graph: FunctionGraph) -> FunctionGraph:
    """Stabilize and simplify a copy of ``graph``, omitting rewrites that only aid compiled code."""
    graph = FunctionGraph(graph.inputs, graph.outputs)
    Mode("py", "fast_run").excluding(*COMPILED_ONLY_REWRITES).optimizer.rewrite(graph)
    in2out(
        inline_inner_graph,
        lift_switch,
        rewrite_mask_as_switch,
        expand_softmax,
        ignore_newtrees=False,
    ).rewrite(graph)
    MergeOptimizer().rewrite(graph)
    return graph


def widen_cumulative_ops(outputs: Sequence[Variable]) -> list[Variable]:
    """Rebuild ``outputs`` so that each cumulative sum or product of integers has a 64-bit dtype.

    ``CumOp`` declares the dtype of its input but computes in 64 bits, so a later node would cast a
    count of booleans back to a boolean.
    """
    replacements: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        inputs = [replacements.get(variable, variable) for variable in node.inputs]
        if get_op_name(getattr(node.op, "core_op", node.op)) == "CumOp":
            inputs = [inputs[0].astype(np.empty(0, inputs[0].dtype).cumsum().dtype.name)]
        if inputs != node.inputs:
            rebuilt = node.clone_with_new_inputs(inputs, strict=False)
            replacements.update(zip(node.outputs, rebuilt.outputs, strict=True))
    return [replacements.get(output, output) for output in outputs]


def rebuild_inner_graph(op: Op, inputs: Sequence[Variable]) -> list[Variable]:
    """Apply the inner graph of ``op`` to ``inputs``. Its nodes are frozen, so each is rebuilt."""
    replacements = dict(zip(op.inner_inputs, inputs, strict=True))
    for node in toposort(op.inner_outputs):
        operands = [replacements.get(variable, variable) for variable in node.inputs]
        replacements.update(zip(node.outputs, node.op.make_node(*operands).outputs, strict=True))
    return [replacements.get(output, output) for output in op.inner_outputs]


@node_rewriter([OpFromGraph, Blockwise])
def inline_inner_graph(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Replace an ``OpFromGraph``, such as ``einsum``, by its inner graph of supported Ops."""
    op = getattr(node.op, "core_op", node.op)
    if not isinstance(op, OpFromGraph) or is_supported_op(op):
        return None
    if op is node.op:
        outputs = rebuild_inner_graph(op, node.inputs)
    else:
        core_inputs = [variable.type() for variable in op.inner_inputs]
        core_outputs = rebuild_inner_graph(op, core_inputs)
        outputs = vectorize_graph(core_outputs, dict(zip(core_inputs, node.inputs, strict=True)))
    has_compatible_types = all(
        old.type.convert_variable(new) is not None
        for old, new in zip(node.outputs, outputs, strict=True)
    )
    return outputs if has_compatible_types else None


@node_rewriter([AdvancedIncSubtensor])
def rewrite_mask_as_switch(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Rewrite ``x[mask].set(scalar)``, or ``inc``, so that no shape depends on the mask."""
    x, value, *indices = node.inputs
    if len(indices) != 1 or value.ndim:
        return None
    (mask,) = indices
    if getattr(mask, "dtype", None) != "bool" or mask.ndim != x.ndim:
        return None
    updated = value if node.op.set_instead_of_inc else x + value
    return [pt.switch(mask, updated.astype(x.dtype), x)]


@node_rewriter(None)
def remove_xtensor_views(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Remove the xtensor conversions that lowering can leave around the view of a Deterministic."""
    if get_op_name(node.op) != "TensorFromXTensor":
        return None
    source = node.inputs[0].owner
    while source and get_op_name(source.op) == "ViewOp":
        source = source.inputs[0].owner
    return list(source.inputs) if source and get_op_name(source.op) == "XTensorFromTensor" else None


@node_rewriter([Softmax])
def expand_softmax(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Expand a softmax into steps that can be fused, or merged with those of a ``logsumexp``."""
    (x,) = node.inputs
    axis = node.op.axis
    odds = pt.exp(x - x.max(axis, keepdims=True))
    return [odds / odds.sum(axis, keepdims=True)] if odds.dtype == node.out.dtype else None


@node_rewriter([Elemwise])
def lift_switch(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Rewrite ``switch(c, f(a), f(b))`` as ``f(switch(c, a, b))``.

    This halves the cost of a logistic likelihood.
    """
    if not isinstance(node.op.scalar_op, ps.Switch):
        return None
    condition, if_true, if_false = node.inputs
    if if_true is if_false and if_true.type == node.out.type:
        return [if_true]
    if isinstance(condition, Constant):
        true_sign, a = split_sign(if_true)
        false_sign, b = split_sign(if_false)
        if true_sign != false_sign and a.type == b.type == node.out.type:
            signs = np.where(condition.data, true_sign, false_sign).astype(a.dtype)
            return [signs * node.op(condition, a, b)]
    if not (if_true.owner and if_false.owner and isinstance(if_true.owner.op, Elemwise)):
        return None
    if len(if_true.owner.inputs) != 1 or if_true.owner.op != if_false.owner.op:
        return None
    a = if_true.owner.inputs[0]
    b = if_false.owner.inputs[0]
    return [if_true.owner.op(node.op(condition, a, b))] if a.dtype == b.dtype else None


def split_sign(variable: Variable) -> tuple[int, Variable]:
    """Return ``(-1, x)`` if ``variable`` is ``-x`` in float64, and otherwise ``(1, variable)``."""
    op = variable.owner and variable.owner.op
    # Moving the sign of a narrower dtype could overflow.
    is_float64 = isinstance(op, Elemwise) and variable.dtype == "float64"
    is_negated = is_float64 and isinstance(op.scalar_op, ps.Neg)
    return (-1, variable.owner.inputs[0]) if is_negated else (1, variable)
