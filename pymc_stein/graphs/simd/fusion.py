"""Fuse the elementwise steps of a program into compiled loops, which pass over memory once."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph import Variable

from pymc_stein.graphs.evaluate.elementwise import unwrap_outputs
from pymc_stein.graphs.evaluate.numpy_program import NumpyProgram, ProgramStep, annotate_last_uses
from pymc_stein.graphs.inspect import get_op_name
from pymc_stein.graphs.simd import vector_math
from pymc_stein.graphs.simd.loop_compiler import VectorLoop
from pymc_stein.graphs.simd.vector_math import LANE_COUNT, SimdVector

Shape = tuple[int, ...]


class LoopInput(NamedTuple):
    """An input of a fused loop: the array of ``variable``, without its axes ``squeezed_axes``.

    One variable gives several inputs if the fused steps broadcast it in different ways.
    """

    variable: Variable
    squeezed_axes: tuple[int, ...]


def make_variadic(
    function: Callable[[SimdVector, SimdVector], SimdVector],
) -> Callable[..., SimdVector]:
    return lambda *terms: reduce(function, terms)


def sigmoid(x: SimdVector) -> SimdVector:
    """Emit the sigmoid via ``exp(-|x|)``, which LLVM shares with a softplus and ``sigmoid(-x)``."""
    is_negative = x < 0
    odds = vector_math.exp(-abs(x))
    return is_negative.select_lanes(odds, 1) / (1 + odds)


# The SIMD implementations of scalar Ops, for float64 and for boolean outputs.
FLOAT_OPS: dict[str, Callable[..., SimdVector]] = {
    "Add": make_variadic(operator.add),
    "Mul": make_variadic(operator.mul),
    "Sub": operator.sub,
    "TrueDiv": operator.truediv,
    "Neg": operator.neg,
    "Abs": operator.abs,
    "Reciprocal": lambda x: 1 / x,
    "Sqr": lambda x: x * x,
    "Sqrt": lambda x: x.sqrt(),
    "Maximum": make_variadic(lambda a, b: ((a > b) | ~a.is_equal(a)).select_lanes(a, b)),
    "Minimum": make_variadic(lambda a, b: ((a < b) | ~a.is_equal(a)).select_lanes(a, b)),
    "Clip": lambda x, low, high: (x < low).select_lanes(low, (x > high).select_lanes(high, x)),
    "Switch": SimdVector.select_lanes,
    "Cast": lambda x: x,
    "Exp": vector_math.exp,
    "Log": vector_math.log,
    "Log1p": vector_math.log1p,
    "Sigmoid": sigmoid,
    "Softplus": lambda x: vector_math.log1p(vector_math.exp(-abs(x))) + (x > 0).select_lanes(x, 0),
    "Erf": vector_math.erf,
    "Erfc": vector_math.erfc,
    "Erfcx": vector_math.erfcx,
}
BOOLEAN_OPS: dict[str, Callable[..., SimdVector]] = {
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": lambda a, b: a.is_equal(b),
    "NEQ": lambda a, b: ~a.is_equal(b),
    "IsNan": lambda x: ~x.is_equal(x),
    "IsInf": lambda x: abs(x).is_equal(math.inf),
    "AND": make_variadic(operator.and_),
    "OR": make_variadic(operator.or_),
    "Invert": operator.invert,
}


def is_view(step: ProgramStep) -> bool:
    """Return whether ``step`` only adds or drops axes of length 1."""
    op: Any = step.node and step.node.op
    return get_op_name(op) == "DimShuffle" and list(op.shuffle) == sorted(op.shuffle)


def get_simd_function(step: ProgramStep) -> Callable[..., SimdVector] | None:
    """Return the SIMD implementation of ``step``, or ``None`` if it cannot be fused."""
    assert step.node is not None
    if step.is_fallback:
        return None
    if is_view(step):
        return FLOAT_OPS["Cast"]
    op = step.node.op
    if get_op_name(op) != "Elemwise":
        return None
    if any("complex" in variable.dtype for variable in step.inputs):
        return None
    functions = {"float64": FLOAT_OPS, "bool": BOOLEAN_OPS}.get(step.outputs[0].dtype, {})
    return functions.get(get_op_name(op.scalar_op))


def squeeze_shape(shape: Shape) -> Shape:
    return tuple(length for length in shape if length > 1)


def fuse_program(program: NumpyProgram, min_elements: float) -> NumpyProgram:
    """Return a copy of ``program`` in which large elementwise steps are fused.

    A step is large if its output has at least ``min_elements`` per draw. Steps can share a loop if
    their shapes differ only in axes of length 1. ``program`` must have been called once, so that
    its shapes are known.
    """
    loop_shapes: dict[Variable, Shape] = {}
    for step in program.steps:
        shape = program.shapes[step.outputs[0]]
        is_large = math.prod(shape) >= max(min_elements, 1) and max(shape, default=0) >= LANE_COUNT
        if not (is_large and get_simd_function(step)):
            continue
        # A view is fused only if the step that computes its input is.
        if not is_view(step) or step.inputs[0] in loop_shapes:
            loop_shapes[step.outputs[0]] = squeeze_shape(shape)
    reversed_steps = []
    required = set(program.outputs)
    for group in group_steps(program.steps, loop_shapes):
        is_fusible = group[0].outputs[0] in loop_shapes
        step = build_fused_step(group, required, program.shapes) if is_fusible else group[0]
        reversed_steps.append(step)
        required.update(step.inputs)
    fused = copy(program)
    fused.is_fused = True
    fused.steps = annotate_last_uses(reversed_steps[::-1], fused.outputs, fused.varying_variables)
    return fused


def group_steps(
    steps: Sequence[ProgramStep], loop_shapes: Mapping[Variable, Shape]
) -> list[list[ProgramStep]]:
    """Partition ``steps`` into groups, and return the groups in reverse order of execution.

    A group is either one step that cannot be fused, or steps whose outputs have equal
    ``loop_shapes``, in order of execution. Working backward, the steps that cannot be fused are
    scheduled first and then the smallest loop, so that large loops collect many steps.
    """
    reader_counts = Counter(variable for step in steps for variable in step.inputs)
    unscheduled = list(reversed(steps))

    def is_ready(step: ProgramStep) -> bool:
        return not any(reader_counts[output] for output in step.outputs)

    def schedule_steps(loop_shape: Shape | None) -> list[ProgramStep]:
        """Remove and return the steps with ``loop_shape`` that no unscheduled step reads."""
        scheduled = []
        remaining = []
        for step in unscheduled:
            if loop_shapes.get(step.outputs[0]) == loop_shape and is_ready(step):
                scheduled.append(step)
                reader_counts.subtract(step.inputs)
            else:
                remaining.append(step)
        unscheduled[:] = remaining
        return scheduled

    groups = []
    while unscheduled:
        groups += [[step] for step in schedule_steps(None)]
        ready_shapes = [loop_shapes[step.outputs[0]] for step in unscheduled if is_ready(step)]
        if ready_shapes:
            groups.append(schedule_steps(min(ready_shapes, key=math.prod))[::-1])
    return groups


def build_fused_step(
    group: Sequence[ProgramStep], required: Collection[Variable], shapes: Mapping[Variable, Shape]
) -> ProgramStep:
    """Build one step that computes all the steps of ``group`` in a compiled loop.

    Only the results in ``required`` are written to memory. ``shapes`` gives the shape of each
    step's output at one draw.
    """
    computed = [step.outputs[0] for step in group]
    outputs = [variable for variable in computed if variable in required]

    def resolve_operand(step: ProgramStep, variable: Variable) -> Variable | LoopInput:
        if variable in computed:
            return variable
        shape = shapes[variable if is_view(step) else step.outputs[0]]
        unit_axes = tuple(axis for axis, length in enumerate(shape, start=1) if length == 1)
        return LoopInput(variable, unit_axes)

    operands_by_step = [
        [resolve_operand(step, variable) for variable in step.inputs] for step in group
    ]
    distinct_operands = dict.fromkeys(chain.from_iterable(operands_by_step))
    loop_inputs = [operand for operand in distinct_operands if isinstance(operand, LoopInput)]

    def emit_body(inputs: Sequence[SimdVector]) -> list[SimdVector]:
        values: dict[Any, SimdVector] = dict(zip(loop_inputs, inputs, strict=True))
        for step, operands in zip(group, operands_by_step, strict=True):
            simd_function = get_simd_function(step)
            assert simd_function is not None
            values[step.outputs[0]] = simd_function(*(values[operand] for operand in operands))
        return [values[variable] for variable in outputs]

    loop = VectorLoop(emit_body, [variable.dtype for variable in outputs])
    loop_shape = squeeze_shape(shapes[computed[0]])

    def run_loop(*arrays: np.ndarray) -> Any:
        inputs = [
            array.squeeze(loop_input.squeezed_axes)
            for array, loop_input in zip(arrays, loop_inputs, strict=True)
        ]
        shape = np.broadcast_shapes((1, *loop_shape), *{array.shape for array in inputs})
        results = [
            result.reshape(len(result), *shapes[variable])
            for result, variable in zip(loop(inputs, shape), outputs, strict=True)
        ]
        return unwrap_outputs(results)

    return ProgramStep([loop_input.variable for loop_input in loop_inputs], outputs, run_loop)
