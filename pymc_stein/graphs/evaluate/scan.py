"""Build programs that can contain scans. Each step of a scan evaluates all the draws at once."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from pytensor.graph import Apply, FunctionGraph, Op, Variable

from pymc_stein.graphs.evaluate.elementwise import ArrayFunction, unwrap_outputs
from pymc_stein.graphs.evaluate.numpy_ops import build_array_function
from pymc_stein.graphs.evaluate.numpy_program import NumpyProgram
from pymc_stein.graphs.evaluate.rewrites import (
    build_inlined_graph,
    optimize_graph,
    rebuild_inner_graph,
)
from pymc_stein.graphs.inspect import get_op_name


def build_program(
    graph: FunctionGraph, fixed_inputs: Collection[Variable] = ()
) -> NumpyProgram | None:
    """Build the NumPy program of ``graph``, or return ``None`` if a node is not supported.

    ``fixed_inputs`` must have the same values at every draw and in every call.
    """
    return NumpyProgram.from_graph(graph, build_node_function, fixed_inputs)


def build_node_function(node: Apply, is_varying: Sequence[bool]) -> ArrayFunction | None:
    if get_op_name(node.op) == "Scan":
        return build_scan(node, is_varying)
    return build_array_function(node, is_varying)


@lru_cache(maxsize=16)
def build_step_graph(op: Op) -> FunctionGraph:
    """Build the inner graph of the scan ``op``, optimized because only compiling stabilizes it."""
    inputs = [variable.type() for variable in op.inner_inputs]
    return optimize_graph(build_inlined_graph(inputs, rebuild_inner_graph(op, inputs)))


def build_scan(node: Apply, is_varying: Sequence[bool]) -> ArrayFunction | None:
    """Build the batched function of a scan.

    Return ``None`` for a while loop, a length that depends on the draw, or an unsupported step.

    PyTensor classifies the outputs of a scan by their input and output taps, the offsets of the
    steps that they read and write: multiple (mit, mot), single (sit, sot), or none (nit).
    """
    op = node.op
    info = op.info
    if info.as_while or is_varying[0] or any(op.outer_nitsot(list(is_varying))):
        return None
    graph = build_step_graph(op)
    # The non-sequences are the last inner inputs. Any shared variables follow them in the graph.
    is_varying_non_sequence = op.outer_non_seqs(list(is_varying))
    input_count = len(op.inner_inputs)
    non_sequence_inputs = graph.inputs[input_count - len(is_varying_non_sequence) : input_count]
    fixed_inputs = [
        variable
        for variable, varies in zip(non_sequence_inputs, is_varying_non_sequence, strict=True)
        if not varies
    ]
    step_program = build_program(graph, fixed_inputs)
    if step_program is None:
        return None
    state_taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]

    def run_scan(*inputs: np.ndarray) -> Any:
        draw_count = max(map(len, inputs))
        step_count = int(inputs[0][0])
        if not step_count:
            raise ValueError("A scan has n_steps=0, but it needs at least one step.")
        arrays = [np.broadcast_to(array, (draw_count, *array.shape[1:])) for array in inputs]
        sequences = [array.swapaxes(0, 1) for array in op.outer_seqs(arrays)]
        # The mit-mot buffers of a gradient are read and written at several taps in each step.
        buffers = [list(array.swapaxes(0, 1)) for array in op.outer_mitmot(arrays)]
        initial_states = [*op.outer_mitsot(arrays), *op.outer_sitsot(arrays)]
        trace_lengths = [
            *(state.shape[1] for state in initial_states),
            *(int(length[0]) for length in op.outer_nitsot(arrays)),
        ]
        # The nit-sot traces come last, and have neither an initial state nor taps.
        traces = [deque[np.ndarray](maxlen=length) for length in trace_lengths]
        for trace, state, taps in zip(traces, initial_states, state_taps, strict=False):
            trace.extend(state.swapaxes(0, 1)[: -min(taps)])
        untraced_states = op.outer_untraced_sit_sot(arrays)
        non_sequences = op.outer_non_seqs(list(inputs))
        for step in range(step_count):
            arguments = [sequence[step] for sequence in sequences]
            for buffer, taps in zip(buffers, info.mit_mot_in_slices, strict=True):
                arguments += [buffer[step + tap - min(taps)] for tap in taps]
            for trace, taps in zip(traces, state_taps, strict=False):
                arguments += [trace[tap] for tap in taps]
            outputs = iter(step_program(*arguments, *untraced_states, *non_sequences))
            for buffer, input_taps, output_taps in zip(
                buffers, info.mit_mot_in_slices, info.mit_mot_out_slices, strict=True
            ):
                for tap in output_taps:
                    index = step + tap - min(input_taps)
                    buffer[index] = broadcast_draws(next(outputs), draw_count)
            for trace in traces:
                trace.append(broadcast_draws(next(outputs), draw_count))
            untraced_states = [
                broadcast_draws(state, draw_count)
                for state in islice(outputs, len(untraced_states))
            ]
        output_lengths = [*map(len, buffers), *trace_lengths]
        histories = map(stack_steps, [*buffers, *traces], output_lengths, node.outputs)
        return unwrap_outputs([*histories, *untraced_states])

    return run_scan


def broadcast_draws(array: np.ndarray, draw_count: int) -> np.ndarray:
    if len(array) == draw_count:
        return array
    return np.broadcast_to(array, (draw_count, *array.shape[1:]))


def stack_steps(values: Iterable[np.ndarray], length: int, output: Any) -> np.ndarray:
    """Stack (draw, ...) ``values`` as (draw, length, ...), in the dtype of the variable ``output``.

    Missing steps are zero. The draws of a step are contiguous, as a later scan reads them.
    """
    steps = list(values)
    padding = [np.zeros_like(steps[0])] * (length - len(steps))
    return np.array([*steps, *padding], output.dtype).swapaxes(0, 1)
