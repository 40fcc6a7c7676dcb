"""Distribute short compiled steps over threads that spin between steps.

Waking a thread takes about as long as a step, so the worker threads spin instead, which is 1.2 to
5 times as fast as a thread pool. Each thread first claims its own part of a step, which keeps that
part in its CPU cache, and then any unclaimed part. A descheduled worker therefore blocks no other.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, register_jitable

# The slots of the shared state: the current step, the number of completed parts over all steps,
# whether the pool is closed, and the index of the draw to process. They are followed by one slot
# per part, which holds the last step in which that part was claimed.
STEP_SLOT, DONE_SLOT, CLOSED_SLOT, INDEX_SLOT, FIRST_CLAIM_SLOT = range(5)
NO_PART = -1


def create_state(part_count: int) -> np.ndarray:
    return np.zeros(FIRST_CLAIM_SLOT + part_count, np.int64)


def emit_slot_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit a pointer to ``state[slot]``, where ``arguments`` starts with ``state, slot``."""
    state = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(state.data, [arguments[1]])


@intrinsic
def load_atomic(_typing_context: Any, state: Any, slot: Any) -> Any:
    def emit_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_slot_pointer(context, builder, signature, arguments)
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(state, types.int64), emit_load


@intrinsic
def compare_and_swap(_typing_context: Any, state: Any, slot: Any, expected: Any, new: Any) -> Any:
    """Set ``state[slot]`` to ``new`` if it equals ``expected``, and return whether it did."""

    def emit_swap(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_slot_pointer(context, builder, signature, arguments)
        value_and_success = builder.cmpxchg(pointer, *arguments[2:], "seq_cst")
        return builder.extract_value(value_and_success, 1)

    return types.boolean(state, types.int64, types.int64, types.int64), emit_swap


@register_jitable
def add_atomic(state: np.ndarray, slot: int, increment: int) -> None:
    while True:
        value = load_atomic(state, slot)
        if compare_and_swap(state, slot, value, value + increment):
            return


@register_jitable
def claim_part(state: np.ndarray, thread_index: int) -> int:
    """Spin until a part is available, claim it, and return its index.

    Return ``NO_PART`` to thread 0 when the step is complete, and to a worker thread when the pool
    is closed.
    """
    part_count = len(state) - FIRST_CLAIM_SLOT
    while True:
        step = load_atomic(state, STEP_SLOT)
        for offset in range(part_count):
            part = (thread_index + offset) % part_count
            slot = FIRST_CLAIM_SLOT + part
            if load_atomic(state, slot) < step and compare_and_swap(state, slot, step - 1, step):
                return part
        if thread_index == 0:
            if load_atomic(state, DONE_SLOT) == step * part_count:
                return NO_PART
        elif load_atomic(state, CLOSED_SLOT):
            return NO_PART
