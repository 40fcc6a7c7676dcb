"""Lower PyTensor graphs to JAX, and evaluate them in float64."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable, get_mode
from pytensor.graph import FunctionGraph, Variable, graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable, constant

from pymc_stein.errors import SteinError
from pymc_stein.internals import jax_funcify

CHUNK_BYTES = 2**28
MAX_CHUNK_SIZE = 2**16
# JAX compiles once for each chunk length, so lengths are padded to a power of this factor.
CHUNK_GROWTH_FACTOR = 16


@contextmanager
def use_jax_float64() -> Iterator[Any]:
    """Yield the ``jax`` module, with float64 and full-precision matrix products in this thread."""
    try:
        import jax
    except ImportError as error:
        raise SteinError("backend='jax' needs JAX. Install the extra: pymc-stein[jax].") from error
    # By default, an NVIDIA GPU multiplies float32 matrices in TF32, with 10 mantissa bits.
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield jax


def lower_to_jax(
    inputs: Sequence[TensorVariable], outputs: Sequence[Variable]
) -> Callable[..., Any]:
    """Convert a graph to a JAX function of one draw, with shared variables as constants.

    Call this function, and the one that it returns, inside ``use_jax_float64``.
    """
    constants = {
        variable: constant(variable.get_value())
        for variable in graph_inputs(outputs)
        if isinstance(variable, SharedVariable)
    }
    graph = FunctionGraph(list(inputs), graph_replace(list(outputs), constants))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping .* Op", UserWarning)
        get_mode("JAX").optimizer.rewrite(graph)
        try:
            return jax_funcify(graph)
        except NotImplementedError as error:
            raise SteinError(f"JAX cannot run this model: {error}. Leave out backend.") from error


class DeviceFunction:
    """A graph of one draw, vectorized over draws with JAX.

    Attributes
    ----------
    chunk_size : int
        The number of draws to pass in one call. The first call sets it from the memory that the
        compiled function needs, and sets ``has_chunk_size``.
    """

    def __init__(self, inputs: Sequence[TensorVariable], outputs: Sequence[Variable]) -> None:
        with use_jax_float64() as jax:
            self.function = jax.jit(jax.vmap(lower_to_jax(inputs, outputs)))
        self.chunk_size = CHUNK_GROWTH_FACTOR
        self.has_chunk_size = False

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Map one (draw, ...) array for each input to one for each output."""
        draw_count = len(arrays[0])
        padded_count = CHUNK_GROWTH_FACTOR
        while padded_count < draw_count:
            padded_count = min(padded_count * CHUNK_GROWTH_FACTOR, max(self.chunk_size, draw_count))
        draw_indices = np.arange(padded_count).clip(max=draw_count - 1)
        padded = [array[draw_indices] for array in arrays]
        with use_jax_float64():
            if not self.has_chunk_size:
                memory = self.function.lower(*padded).compile().memory_analysis()
                byte_count = memory.temp_size_in_bytes + memory.output_size_in_bytes
                chunk_size = CHUNK_BYTES * padded_count // max(byte_count, 1)
                self.chunk_size = int(np.clip(chunk_size, CHUNK_GROWTH_FACTOR, MAX_CHUNK_SIZE))
                self.has_chunk_size = True
            return [np.asarray(output)[:draw_count] for output in self.function(*padded)]


def compute_gram(rows: np.ndarray) -> np.ndarray:
    """Compute ``rows @ rows.T`` on JAX's default device."""
    with use_jax_float64() as jax:
        device_rows = jax.numpy.asarray(rows)
        return np.asarray(device_rows @ device_rows.T)
