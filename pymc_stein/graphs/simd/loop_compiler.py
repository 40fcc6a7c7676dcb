"""Compile an elementwise function into one loop over arrays, which releases the GIL.

LLVM does that in some tens of milliseconds, far less than importing Numba takes.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from threading import Lock
from typing import Any, Literal, NamedTuple

import numpy as np
from llvmlite import binding, ir

from pymc_stein.graphs.simd.vector_math import FLOAT_VECTOR, LANE_COUNT, MASK_VECTOR, SimdVector

# Emits the body of a loop: maps one vector for each input to one for each output.
SimdFunction = Callable[[Sequence[SimdVector]], Sequence[SimdVector]]
INDEX_TYPE = ir.IntType(64)
BYTE_VECTOR = ir.VectorType(ir.IntType(8), LANE_COUNT)
# A last axis of at least this length is the one vectorized, even if another is longer.
MIN_LONG_AXIS_LENGTH = 4 * LANE_COUNT
compile_lock = Lock()


class AccessPattern(NamedTuple):
    """Whether an operand is boolean or float64, and its layout along the vectorized axis."""

    is_boolean: bool
    layout: Literal["broadcast", "contiguous", "strided"]


class CompiledLoop(NamedTuple):
    """A compiled function, and the LLVM engine that owns its machine code."""

    function: Callable[[int], None]
    engine: Any


class VectorLoop:
    """An elementwise function, compiled on first use for each memory layout of its operands.

    Parameters
    ----------
    emit_body : callable
        Maps one ``SimdVector`` for each input to one for each output.
    dtypes : sequence of {"float64", "bool"}
        The dtype of each output.
    """

    def __init__(self, emit_body: SimdFunction, dtypes: Sequence[str]) -> None:
        self.dtypes = dtypes
        self.get_compiled_loop = cache(partial(compile_loop, emit_body, len(dtypes)))

    def __call__(self, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> list[np.ndarray]:
        """Compute outputs of ``shape`` from ``inputs``, which have its ndim and broadcast to it.

        The longest axis of ``shape`` must have at least ``LANE_COUNT`` elements.
        """
        ndim = len(shape)
        vector_axis = ndim - 1 if shape[-1] >= MIN_LONG_AXIS_LENGTH else int(np.argmax(shape))
        axis_order = [*(axis for axis in range(ndim) if axis != vector_axis), vector_axis]
        lengths = [shape[axis] for axis in axis_order]
        outputs = [np.empty(lengths, dtype) for dtype in self.dtypes]
        inputs = [
            array if array.dtype == bool else array.astype(float, copy=False) for array in inputs
        ]
        operands = [array.transpose(axis_order) for array in inputs] + outputs
        table_rows = [[0, *lengths]]
        access_patterns = []
        for array in operands:
            strides = get_broadcast_strides(array)
            table_rows.append([array.ctypes.data, *strides])
            access_patterns.append(classify_access(array.itemsize, strides[-1]))
        with compile_lock:
            loop = self.get_compiled_loop(ndim, tuple(access_patterns))
        table = np.array(table_rows, np.int64)
        # The loop runs at least once, so it must not be called on empty arrays.
        if all(shape):
            loop.function(table.ctypes.data)
        return [output.transpose(np.argsort(axis_order)) for output in outputs]


def get_broadcast_strides(array: np.ndarray) -> list[int]:
    """Return the strides of ``array`` in bytes, with 0 for each axis of length 1."""
    pairs = zip(array.shape, array.strides, strict=True)
    return [stride if length > 1 else 0 for length, stride in pairs]


def classify_access(itemsize: int, stride: int) -> AccessPattern:
    """Classify an operand by its ``itemsize`` and its ``stride`` along the vectorized axis."""
    is_boolean = itemsize == 1
    if stride == 0:
        return AccessPattern(is_boolean, "broadcast")
    return AccessPattern(is_boolean, "contiguous" if stride == itemsize else "strided")


def compile_loop(
    emit_body: SimdFunction, output_count: int, ndim: int, access_patterns: Sequence[AccessPattern]
) -> CompiledLoop:
    """Compile ``ndim`` nested loops around ``emit_body``, of which the innermost is vectorized.

    ``access_patterns`` describes the inputs, followed by ``output_count`` contiguous outputs.

    The compiled function takes the address of an int64 table of shape (1 + operand, 1 + ndim). The
    first row holds an unused entry and the lengths of the axes. Each other row holds the address
    and the strides of one operand.
    """
    signature = ir.FunctionType(ir.VoidType(), [INDEX_TYPE.as_pointer()])
    function = ir.Function(ir.Module(), signature, "run")
    builder = ir.IRBuilder(function.append_basic_block())

    def emit_row_load(row: int) -> list[Any]:
        offsets = range(row * (1 + ndim), (row + 1) * (1 + ndim))
        table = function.args[0]
        return [builder.load(builder.gep(table, [INDEX_TYPE(offset)])) for offset in offsets]

    _, *lengths = emit_row_load(0)
    addresses = []
    operand_strides = []
    for operand_index in range(len(access_patterns)):
        address, *strides = emit_row_load(1 + operand_index)
        addresses.append(address)
        operand_strides.append(strides)
    with ExitStack() as loops:
        for axis, length in enumerate(lengths):
            step = LANE_COUNT if axis == ndim - 1 else 1
            index = loops.enter_context(emit_loop(builder, length, step))
            addresses = [
                builder.add(address, builder.mul(index, strides[axis]))
                for address, strides in zip(addresses, operand_strides, strict=True)
            ]
        operands = list(zip(addresses, operand_strides, access_patterns, strict=True))
        inputs = [
            emit_load(builder, address, strides[-1], access)
            for address, strides, access in operands[:-output_count]
        ]
        results = emit_body(inputs)
        for result, (address, _, access) in zip(results, operands[-output_count:], strict=True):
            emit_store(builder, result, address, access)
    builder.ret_void()
    return compile_for_host(function)


def compile_for_host(function: Any) -> CompiledLoop:
    """Compile an LLVM IR ``function`` of one pointer to machine code for this CPU."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    # Use the global LLVM context: the garbage collector could free a private one before the engine.
    module = binding.parse_assembly(str(function.module))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    address = engine.get_function_address(function.name)
    return CompiledLoop(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), engine)


@contextmanager
def emit_loop(builder: Any, length: Any, step: int) -> Iterator[Any]:
    """Emit a loop over ``range(0, length, step)`` around the ``with`` block, and yield its index.

    The loop runs at least once. Its last iteration starts at ``length - step``, overlapping the
    previous one if necessary, so that it stays within the arrays.
    """
    entry_block = builder.block
    last_index = builder.sub(length, INDEX_TYPE(step))
    body_block = builder.append_basic_block()
    builder.branch(body_block)
    builder.position_at_end(body_block)
    index = builder.phi(INDEX_TYPE)
    index.add_incoming(INDEX_TYPE(0), entry_block)
    yield index
    incremented = builder.add(index, INDEX_TYPE(step))
    is_before_last = builder.icmp_signed("<", incremented, last_index)
    index.add_incoming(builder.select(is_before_last, incremented, last_index), builder.block)
    exit_block = builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", index, last_index), body_block, exit_block)
    builder.position_at_end(exit_block)


def emit_load(builder: Any, address: Any, stride: Any, access: AccessPattern) -> SimdVector:
    """Emit a load of ``LANE_COUNT`` elements from ``address``, which are ``stride`` bytes apart."""
    vector_type = BYTE_VECTOR if access.is_boolean else FLOAT_VECTOR

    def load_value(source: Any, value_type: Any) -> Any:
        return builder.load(builder.inttoptr(source, value_type.as_pointer()), align=1)

    if access.layout == "contiguous":
        vector = load_value(address, vector_type)
    else:
        vector = vector_type(ir.Undefined)
        for lane in range(LANE_COUNT):
            lane_address = address
            if access.layout == "strided":
                lane_address = builder.add(address, builder.mul(stride, INDEX_TYPE(lane)))
            element = load_value(lane_address, vector_type.element)
            vector = builder.insert_element(vector, element, INDEX_TYPE(lane))
    return SimdVector(builder, builder.trunc(vector, MASK_VECTOR) if access.is_boolean else vector)


def emit_store(builder: Any, vector: SimdVector, address: Any, access: AccessPattern) -> None:
    """Emit a store of ``vector`` to contiguous memory at ``address``."""
    value = builder.zext(vector.to_mask(), BYTE_VECTOR) if access.is_boolean else vector.to_floats()
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)
