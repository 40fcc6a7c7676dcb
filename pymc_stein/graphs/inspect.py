"""Inspect the variables and Ops of a graph."""

from collections.abc import Iterable

import pytensor.scalar as ps
from pytensor.graph import Apply, Variable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from pymc_stein.graphs.op_classes import get_class_key
from pymc_stein.internals import SymbolicRandomVariable


def is_continuous(variable: Variable) -> bool:
    return getattr(variable, "dtype", "").startswith("float")


def is_random(variable: Variable) -> bool:
    """Return whether ``variable`` is a random variable, and not merely a function of one."""
    node = variable.owner
    if node is not None and get_op_name(node.op) == "XTensorFromTensor":
        return is_random(node.inputs[0])
    return node is not None and (
        isinstance(node.op, SymbolicRandomVariable)
        or any(isinstance(operand.type, RandomType) for operand in node.inputs)
    )


def get_op_name(op: object) -> str:
    """Return the key that identifies the class of ``op``, or ``""`` for a third-party class."""
    op_class: type = type(op)
    return get_class_key(op_class)


def get_scalar_op_name(op: object) -> str:
    """Return ``get_op_name`` of the scalar Op if ``op`` is elementwise, and otherwise of ``op``."""
    return get_op_name(getattr(op, "scalar_op", op))


def find_dependents(nodes: Iterable[Apply], inputs: Iterable[Variable]) -> set[Variable]:
    """Find ``inputs`` and the variables that depend on their values, not only on their shapes.

    ``nodes`` must be in topological order.
    """
    dependents = set(inputs)
    for node in nodes:
        if isinstance(node.op, Shape | Shape_i):
            continue
        # second(a, b) broadcasts b to the shape of a, and does not read the values of a.
        is_fill = isinstance(getattr(node.op, "scalar_op", None), ps.Second)
        if dependents.intersection(node.inputs[1:] if is_fill else node.inputs):
            dependents.update(node.outputs)
    return dependents
