"""Compile graphs with PyTensor, for those that have no batched NumPy implementation."""

import warnings
from collections.abc import Callable, Sequence
from threading import RLock
from typing import Any

import numpy as np
import pytensor
from pytensor.tensor import TensorVariable

from pymc_stein.errors import SteinError
from pymc_stein.graphs.flags import flags_lock

# A compiled function keeps its working storage between calls, and so may a user's code inside it.
call_lock = RLock()


def compile_graph(
    inputs: Sequence[TensorVariable], outputs: Sequence[TensorVariable], **options: Any
) -> Callable[..., list[np.ndarray]]:
    """Compile a graph to a thread-safe function. ``options`` go to ``pytensor.function``."""
    with flags_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numba will use object mode", UserWarning)
        options = {"on_unused_input": "ignore", **options}
        function = pytensor.function(inputs, outputs, trust_input=True, **options)

    def call_with_lock(*arrays: np.ndarray) -> list[np.ndarray]:
        with call_lock:
            return function(*arrays)

    return call_with_lock


def compile_draw_loop(
    inputs: Sequence[TensorVariable], outputs: Sequence[TensorVariable], **options: Any
) -> Callable[..., list[np.ndarray]]:
    """Compile a graph of one draw to a function that loops over (draw, ...) arrays."""
    function = compile_graph(inputs, outputs, **options)

    def evaluate_draws(*arrays: np.ndarray) -> list[np.ndarray]:
        results_by_draw = [
            function(*(array[index, ...] for array in arrays)) for index in range(len(arrays[0]))
        ]
        results_by_output = list(zip(*results_by_draw, strict=True))
        for results in results_by_output:
            require_same_shape(*map(np.shape, results))
        return [np.array(results) for results in results_by_output]

    return evaluate_draws


def require_same_shape(first_shape: tuple[int, ...], *other_shapes: tuple[int, ...]) -> None:
    """Raise unless the shapes of one output at several draws are all equal."""
    for shape in other_shapes:
        if shape != first_shape:
            raise SteinError(
                f"A quantity has shape {first_shape} at one draw and {shape} at another, so it "
                "has no mean. Reduce it to a fixed shape, as with a sum, or use pm.math.where in "
                "place of a mask."
            )
