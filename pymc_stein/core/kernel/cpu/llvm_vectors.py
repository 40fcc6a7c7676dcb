"""A Numba type for a short float vector that stays in SIMD registers.

Numba vectorizes only the innermost loop, which keeps the sums in memory and is 1.3 to 1.6 times as
slow. Every array argument must be contiguous, and every index is a flat index.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Wide enough to hide a multiply-add's latency, and narrow enough that three fit AVX2's registers.
VECTOR_BYTES = 128
FAST_MATH = ("fast",)


class Vector(types.Type):
    """The Numba type of ``lane_count`` floats of type ``dtype``."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        self.lane_count = 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    """The representation of a ``Vector`` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: Vector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


def emit_vector_pointer(
    lane_count: int, context: Any, builder: Any, signature: Any, arguments: Any
) -> Any:
    """Emit a pointer to ``lane_count`` elements. ``arguments`` starts with ``array, index``."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    llvm_type = ir.VectorType(context.get_value_type(signature.args[0].dtype), lane_count)
    return builder.bitcast(builder.gep(data, [arguments[1]]), llvm_type.as_pointer())


def emit_intrinsic_call(builder: Any, name: str, vector: Any, return_type: Any) -> Any:
    """Emit a call of the LLVM intrinsic ``llvm.<name>`` on one vector."""
    full_name = f"llvm.{name}.v{vector.type.count}{vector.type.element.intrinsic_name}"
    function_type = ir.FunctionType(return_type, [vector.type])
    function = get_or_insert_function(builder.module, function_type, full_name)
    return builder.call(function, [vector], fastmath=FAST_MATH)


@intrinsic
def load_vector(_typing_context: Any, array: Any, index: Any) -> Any:
    """Load consecutive elements, starting at ``index``."""
    vector_type = Vector(array.dtype)

    def emit_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lane_count = vector_type.lane_count
        pointer = emit_vector_pointer(lane_count, context, builder, signature, arguments)
        return builder.load(pointer, align=1)

    return vector_type(array, types.intp), emit_load


@intrinsic
def gather_vector(_typing_context: Any, array: Any, index: Any, stride: Any) -> Any:
    """Load elements that are ``stride`` apart, starting at ``index``."""
    vector_type = Vector(array.dtype)

    def emit_gather(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        source, index, stride = arguments
        data = context.make_array(array)(context, builder, source).data
        vector = context.get_value_type(vector_type)(ir.Undefined)
        for lane in map(index.type, range(vector_type.lane_count)):
            pointer = builder.gep(data, [builder.add(index, builder.mul(stride, lane))])
            vector = builder.insert_element(vector, builder.load(pointer), lane)
        return vector

    return vector_type(array, types.intp, types.intp), emit_gather


def make_store_intrinsic(accumulates: bool) -> Any:
    """Make an intrinsic that casts a vector to an array's dtype, and stores or adds it there."""

    def write_vector(_typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
        def emit_store(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            pointer = emit_vector_pointer(vector.lane_count, context, builder, signature, arguments)
            is_widening = array.dtype.bitwidth > vector.dtype.bitwidth
            emit_cast = builder.fpext if is_widening else builder.fptrunc
            llvm_type = ir.VectorType(context.get_value_type(array.dtype), vector.lane_count)
            value = emit_cast(arguments[2], llvm_type)
            if accumulates:
                value = builder.fadd(builder.load(pointer, align=1), value)
            builder.store(value, pointer, align=1)

        return types.void(array, types.intp, vector), emit_store

    return intrinsic(write_vector)


store_vector = make_store_intrinsic(accumulates=False)
accumulate_vector = make_store_intrinsic(accumulates=True)


@intrinsic
def broadcast_scalar(_typing_context: Any, array: Any, value: Any) -> Any:
    """Create a vector with ``value`` in every lane, in the dtype of ``array``."""
    vector_type = Vector(array.dtype)

    def emit_broadcast(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        undefined = context.get_value_type(vector_type)(ir.Undefined)
        index_type = ir.IntType(32)
        first_lane = builder.insert_element(undefined, arguments[1], index_type(0))
        zero_mask = ir.VectorType(index_type, vector_type.lane_count)(None)
        return builder.shuffle_vector(first_lane, undefined, zero_mask)

    return vector_type(array, array.dtype), emit_broadcast


@intrinsic
def compute_abs(_typing_context: Any, vector: Any) -> Any:
    def emit_abs(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return emit_intrinsic_call(builder, "fabs", arguments[0], arguments[0].type)

    return vector(vector), emit_abs


@intrinsic(prefer_literal=True)
def reduce_min(_typing_context: Any, array: Any, index: Any, count: Any) -> Any:
    """Return the minimum of ``count`` elements from ``index``. ``count`` must be a constant."""

    def emit_min(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_vector_pointer(count.literal_value, context, builder, signature, arguments)
        vector = builder.load(pointer, align=1)
        return emit_intrinsic_call(builder, "vector.reduce.fmin", vector, vector.type.element)

    return array.dtype(array, types.intp, count), emit_min


def register_operator(function: Any, instruction: str) -> None:
    """Lower a binary operator on two vectors of the same type to an LLVM ``instruction``."""

    @type_callable(function)
    def make_typer(_context: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vector) and left == right else None

    @lower_builtin(function, Vector, Vector)
    def emit_instruction(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=FAST_MATH)


register_operator(operator.add, "fadd")
register_operator(operator.iadd, "fadd")
register_operator(operator.sub, "fsub")
register_operator(operator.mul, "fmul")
