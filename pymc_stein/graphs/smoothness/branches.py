"""Find the branches of a graph: the discrete values at whose changes it can be discontinuous."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorType, TensorVariable
from pytensor.tensor.shape import Shape, Shape_i

from pymc_stein.graphs.evaluate.numpy_ops import is_supported_op
from pymc_stein.graphs.evaluate.scan import build_step_graph
from pymc_stein.graphs.inspect import get_op_name, get_scalar_op_name, is_continuous

STEP_OPS = (ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero, ps.Sign)


class BranchAnalysis:
    """The discrete values that a graph computes from continuous inputs, and its opaque inputs.

    Parameters
    ----------
    outputs : sequence of Variable
        The graph to analyze.
    inputs : mapping of Variable to Variable
        Maps each continuous input of the graph to the variable under which it is reported.

    Attributes
    ----------
    dependencies : dict of Variable to set of Variable
        For each variable and branch, the reported inputs on which it depends.
    branch_origins : dict of Variable to set of Variable
        For each branch, the comparisons and roundings that it combines.
    opaque_inputs : set of Variable
        The reported inputs that reach an Op which may contain branches that cannot be inspected.
    """

    def __init__(self, outputs: Sequence[Variable], inputs: Mapping[Variable, Variable]) -> None:
        self.dependencies: dict[Variable, set[Variable]] = {
            variable: {reported} for variable, reported in inputs.items()
        }
        self.branch_origins: dict[Variable, set[Variable]] = {}
        self.opaque_inputs: set[Variable] = set()
        for node in toposort(outputs):
            operands = [variable for variable in node.inputs if variable in self.dependencies]
            if not operands or isinstance(node.op, Shape | Shape_i):
                continue
            dependencies = set().union(*(self.dependencies[operand] for operand in operands))
            self.dependencies |= dict.fromkeys(node.outputs, dependencies)
            if may_hide_branches(node.op):
                self.opaque_inputs |= dependencies
            combines_branches = all(operand in self.branch_origins for operand in operands)
            for branch in find_discrete_values(node):
                self.dependencies[branch] = dependencies
                if combines_branches:
                    origins = set().union(*(self.branch_origins[operand] for operand in operands))
                else:
                    origins = {branch}
                self.branch_origins[branch] = origins


def build_branch_checksum(branch: Variable) -> TensorVariable:
    """Build a scalar that changes when an element of ``branch`` changes."""
    return branch.sum() if branch.dtype == "bool" else branch.ravel().cumsum().sum()


def may_hide_branches(op: Op) -> bool:
    """Return whether ``op`` is an unsupported Op, or a scan with branches in its inner graph."""
    if is_supported_op(op):
        return False
    if get_op_name(op) != "Scan":
        return True
    graph = build_step_graph(op)
    inner = BranchAnalysis(graph.outputs, {variable: variable for variable in graph.inputs})
    origins = chain(*inner.branch_origins.values())
    op_names = {get_scalar_op_name(origin.owner.op) for origin in origins}
    # A test for overflow, as in a logsumexp, changes only where the density is undefined anyway.
    return bool(inner.opaque_inputs or op_names - {"IsInf", "IsNan"})


def find_discrete_values(node: Apply) -> Iterator[Variable]:
    """Yield the discrete variables that change wherever an output of ``node`` can jump."""
    scalar_op = getattr(node.op, "scalar_op", None)
    if isinstance(scalar_op, ps.Mod):
        yield pt.floor(node.inputs[0] / node.inputs[1])
    elif isinstance(scalar_op, ps.Clip):
        # clip jumps at its lower bound if that exceeds the upper bound.
        x, lower, upper = node.inputs
        yield (x < lower) & (lower > upper)
    elif isinstance(scalar_op, ps.ArcTan2):
        yield node.inputs[0] > 0
    else:
        for output in node.outputs:
            if isinstance(output.type, TensorType) and (
                not is_continuous(output) or isinstance(scalar_op, (*STEP_OPS, ps.IntDiv))
            ):
                yield output
