"""Replace variables in a graph."""

from collections.abc import Mapping, Sequence

from pytensor.graph import Variable
from pytensor.graph.traversal import toposort


def substitute_variables(
    graphs: Sequence[Variable], replacements: Mapping[Variable, Variable]
) -> list[Variable]:
    """Apply ``replacements`` to ``graphs``, copying only the nodes that depend on them.

    PyTensor 2's ``graph_replace`` fails if one replaced variable is an ancestor of another.
    """
    rebuilt = dict(replacements)
    for node in toposort(graphs, blockers=list(replacements)):
        if all(rebuilt.get(variable, variable) is variable for variable in node.inputs):
            continue
        inputs = [rebuilt.get(variable, variable) for variable in node.inputs]
        copy = node.clone_with_new_inputs(inputs, strict=False)
        for old_output, new_output in zip(node.outputs, copy.outputs, strict=True):
            # A node that is rebuilt for inputs of other types loses the names of its outputs.
            new_output.name = old_output.name
            rebuilt.setdefault(old_output, new_output)
    return [rebuilt.get(graph, graph) for graph in graphs]


def replace_inputs(variable: Variable, inputs: Sequence[Variable]) -> Variable:
    """Return a copy of ``variable``, with its name, that is computed from ``inputs``."""
    copy = variable.owner.clone_with_new_inputs(list(inputs), strict=False).outputs[variable.index]
    copy.name = variable.name
    return copy


def wrap_like(tensor: Variable, template: Variable) -> Variable:
    """Give ``tensor`` the named dims of ``template``, if that has any."""
    if not hasattr(template.type, "dims"):
        return tensor
    from pytensor.xtensor import as_xtensor

    return as_xtensor(tensor, dims=template.type.dims)
