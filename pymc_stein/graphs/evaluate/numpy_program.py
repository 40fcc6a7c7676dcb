"""Evaluate a graph of one draw on many draws, as a sequence of NumPy calls.

Unlike a PyTensor function, a program keeps no state between calls, so threads can share it, and
it frees each array after its last use, so that the next one reuses memory that is in the cache.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.tensor.elemwise import Elemwise

from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.elementwise import ArrayFunction, build_elementwise
from pymc_stein.graphs.evaluate.indexing import select_draw
from pymc_stein.graphs.evaluate.numpy_ops import OpRule, perform_node, perform_per_draw
from pymc_stein.graphs.evaluate.verification import NodeVerifier
from pymc_stein.graphs.inspect import find_dependents, get_op_name

BROADCAST_ERROR_MESSAGE = (
    "The model broadcasts a dim or data of length 1 that could change its length, which PyTensor "
    "does not allow. Pass freeze_dims_and_data(model), from pymc.model.transform.optimization."
)


class ProgramStep(NamedTuple):
    """One call in a ``NumpyProgram``.

    Attributes
    ----------
    inputs, outputs : sequence of Variable
        The variables whose arrays the step reads and writes.
    function : callable or None
        The batched implementation, or ``None`` if the outputs do not depend on the draw.
    node : Apply or None
        The node that the step implements, or ``None`` for a step that fuses several.
    last_uses : collection of Variable
        The variables whose arrays are freed after the step.
    is_fallback : bool
        Whether ``function`` calls ``perform`` for each draw.
    """

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    function: ArrayFunction | None
    node: Apply | None = None
    last_uses: Collection[Variable] = ()
    is_fallback: bool = False


class NumpyProgram:
    """A graph as a list of steps, each of which evaluates many draws.

    Attributes
    ----------
    steps : list of ProgramStep
        In topological order. The first call removes those that do not depend on the draw.
    varying_variables : set of Variable
        The variables that depend on the draw.
    constants : dict of Variable to ndarray
        The values of the other variables, each with a draw axis of length 1.
    shapes : dict of Variable to tuple of int
        The shape of each step's outputs at one draw. Empty until the first call.
    max_bytes_per_draw, total_bytes_per_draw : float
        The size of the largest varying array, and of all of them. Zero until the first call.
    """

    def __init__(
        self,
        graph: FunctionGraph,
        inputs: list[Variable],
        steps: list[ProgramStep],
        varying_variables: set[Variable],
    ) -> None:
        self.inputs = inputs
        self.outputs = graph.outputs
        self.steps = steps
        self.varying_variables = varying_variables
        self.constants: dict[Variable, Any] = {}
        for variable in graph.variables:
            if isinstance(variable, Constant):
                self.constants[variable] = add_draw_axis(variable, variable.data)
            elif isinstance(variable, SharedVariable):
                self.constants[variable] = add_draw_axis(variable, variable.get_value(borrow=True))
        self.is_fused = False
        self.has_scan = any(step.node and get_op_name(step.node.op) == "Scan" for step in steps)
        self.max_bytes_per_draw = 0.0
        self.total_bytes_per_draw = 0.0
        self.shapes: dict[Variable, tuple[int, ...]] = {}

    @classmethod
    def from_graph(
        cls, graph: FunctionGraph, rule: OpRule, fixed_inputs: Collection[Variable]
    ) -> Self | None:
        """Build the program of ``graph``, or return ``None`` if a node cannot be evaluated.

        ``rule`` builds the function of each node that depends on the draw. ``fixed_inputs`` must
        have the same values at every draw and in every call.
        """
        inputs = [variable for variable in graph.inputs if not isinstance(variable, SharedVariable)]
        nodes = graph.toposort()
        varying_variables = find_dependents(nodes, set(inputs) - set(fixed_inputs))
        steps = []
        for node in nodes:
            function = None
            if node.outputs[0] in varying_variables:
                function = rule(node, [variable in varying_variables for variable in node.inputs])
                if function is None:
                    return None
            elif not has_python_perform(node.op):
                return None
            steps.append(ProgramStep(node.inputs, node.outputs, function, node))
        return cls(graph, inputs, steps, varying_variables)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Map one (draw, ...) array for each input to one for each output."""
        values = self.constants | dict(zip(self.inputs, arrays, strict=True))
        if not self.max_bytes_per_draw:
            return self.run_first_call(values, max(map(len, arrays), default=1))
        for step in self.steps:
            run_step(step, values)
        return [values[output] for output in self.outputs]

    def run_first_call(self, values: dict[Variable, Any], draw_count: int) -> list[np.ndarray]:
        """Run the program while verifying its steps, measuring its arrays and caching constants.

        ``values`` holds the constants and the inputs, which have ``draw_count`` draws.
        """
        shapes: dict[Variable, tuple[int, ...]] = {}
        byte_counts = {variable: values[variable].nbytes for variable in self.inputs}
        verifier = NodeVerifier()
        steps = []
        for step in annotate_last_uses(self.steps, self.outputs, self.varying_variables):
            node = step.node
            assert node is not None
            arguments = [values[variable] for variable in node.inputs]
            if isinstance(node.op, Elemwise):
                check_broadcasting(node, arguments)
            if step.function is None:
                outputs = evaluate_constant_node(node, arguments)
                values.update(zip(node.outputs, outputs, strict=True))
            else:
                steps.append(run_verified(step, values, verifier))
                for output in node.outputs:
                    shapes[output] = values[output].shape[1:]
                    byte_counts[output] = values[output].nbytes
            for variable in step.last_uses:
                del values[variable]
        steps = annotate_last_uses(steps, self.outputs, self.varying_variables)
        required = {*self.outputs, *(variable for step in steps for variable in step.inputs)}
        self.constants = {
            variable: values[variable] for variable in required - self.varying_variables
        }
        self.steps = steps
        self.shapes = shapes
        varying_bytes = [byte_counts[variable] for variable in required & self.varying_variables]
        self.total_bytes_per_draw = max(sum(varying_bytes), 8) / draw_count
        self.max_bytes_per_draw = max([*varying_bytes, 8]) / draw_count
        return [values[output] for output in self.outputs]


def annotate_last_uses(
    steps: Sequence[ProgramStep], outputs: Sequence[Variable], varying_variables: set[Variable]
) -> list[ProgramStep]:
    """Return the ``steps`` that ``outputs`` depend on, with the ``last_uses`` of each set."""
    required = set(outputs)
    reversed_steps = []
    for step in reversed(steps):
        if required.intersection(step.outputs):
            last_uses = ({*step.inputs, *step.outputs} - required) & varying_variables
            reversed_steps.append(step._replace(last_uses=last_uses))
            required.update(step.inputs)
    return reversed_steps[::-1]


def has_python_perform(op: Op) -> bool:
    """Return whether ``op`` is built in and implements ``perform``, which ``IfElse`` does not."""
    return bool(get_op_name(op)) and not op.perform.__qualname__.startswith(("Op.", "_NoPython"))


def run_step(step: ProgramStep, values: dict[Variable, Any]) -> None:
    """Add the outputs of ``step`` to ``values``, and delete the arrays that it uses last."""
    assert step.function is not None
    result = step.function(*[values[variable] for variable in step.inputs])
    if len(step.outputs) == 1:
        values[step.outputs[0]] = result
    else:
        values.update(zip(step.outputs, result, strict=True))
    for variable in step.last_uses:
        del values[variable]


def run_verified(
    step: ProgramStep, values: dict[Variable, Any], verifier: NodeVerifier
) -> ProgramStep:
    """Run ``step`` on ``values`` and return it, or its fallback if ``verifier`` rejects it."""
    step = step._replace(last_uses=())
    run_step(step, values)
    inputs = [values[variable] for variable in step.inputs]
    outputs = [values[variable] for variable in step.outputs]
    if verifier.detect_mismatch(step.node, inputs, outputs):
        step = step._replace(function=partial(perform_per_draw, step.node), is_fallback=True)
        run_step(step, values)
    return step


def evaluate_constant_node(node: Apply, arguments: list[Any]) -> list[Any]:
    """Evaluate a ``node`` that does not depend on the draw, as arrays of shape (1, ...)."""
    if isinstance(node.op, Elemwise) and len(node.outputs) == 1:
        return [build_elementwise(node)(*(array[:1] for array in arguments))]
    node.op.prepare_node(node, None, None, "py")
    return list(map(add_draw_axis, node.outputs, perform_node(node, *select_draw(arguments, 0))))


def add_draw_axis(variable: Variable, value: Any) -> Any:
    """Prepend an axis of length 1 to a dense ``value``; leave any other, such as a slice, as is."""
    is_dense = isinstance(value, np.ndarray | np.generic | float | int)
    return np.asarray(value, variable.dtype)[None] if is_dense else value


def check_broadcasting(node: Apply, arguments: list[np.ndarray]) -> None:
    """Raise if ``arguments`` broadcast along an axis that is not declared broadcastable.

    NumPy and the JAX samplers broadcast any axis of length 1, but PyTensor's gradient assumes that
    only the declared ones are broadcast.
    """
    lengths_by_axis = zip(*(array.shape[1:] for array in arguments), strict=True)
    flags_by_axis = zip(*(variable.type.broadcastable for variable in node.inputs), strict=True)
    for lengths, is_broadcastable in zip(lengths_by_axis, flags_by_axis, strict=True):
        if max(lengths) > 1 and (1, False) in zip(lengths, is_broadcastable, strict=True):
            raise SteinError(BROADCAST_ERROR_MESSAGE)
