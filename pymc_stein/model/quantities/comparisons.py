"""Find the comparisons in a quantity's graph, which are where it can jump."""

from collections.abc import Collection

import pytensor.scalar as ps
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort

from pymc_stein.graphs.inspect import find_dependents, is_continuous

COMPARISON_OPS = (ps.LT, ps.LE, ps.GT, ps.GE)


def find_comparison_margins(graph: Variable, inputs: Collection[Variable]) -> list[Variable]:
    """Return ``left − right`` for each comparison of a continuous function of ``inputs``."""
    nodes = list(toposort([graph], blockers=inputs))
    varying = find_dependents(nodes, inputs)
    return [
        node.inputs[0] - node.inputs[1]
        for node in nodes
        if isinstance(getattr(node.op, "scalar_op", None), COMPARISON_OPS)
        and any(operand in varying and is_continuous(operand) for operand in node.inputs)
    ]
