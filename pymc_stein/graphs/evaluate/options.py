"""Select the backend that evaluates a graph: NumPy, or one that PyTensor compiles for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_stein.errors import SteinError, require_one_of
from pymc_stein.graphs.evaluate.compiled import compile_draw_loop
from pymc_stein.graphs.evaluate.jax_backend import DeviceFunction

Backend = Literal["numba", "jax", None]
# Maps one (draw, ...) array for each input of a graph to one for each output.
Evaluator = Callable[..., Sequence[np.ndarray]]


def validate_backend(backend: Backend) -> Backend:
    require_one_of("backend", backend, Backend)
    return backend


@dataclass(frozen=True)
class EvalOptions:
    """The options for evaluating the graphs of a model.

    Attributes
    ----------
    backend : {"numba", "jax", None}
        With ``None`` and no ``compile_kwargs``, NumPy evaluates every graph that it can.
    compile_kwargs : mapping
        Keyword arguments for ``pytensor.function``.
    use_workers : bool
        Whether slow evaluations are distributed to Dask workers.
    """

    backend: Backend = None
    compile_kwargs: Mapping[str, Any] = field(default_factory=dict)
    use_workers: bool = False

    @classmethod
    def from_arguments(cls, backend: Backend, compile_kwargs: Mapping[str, Any] | None) -> Self:
        """Validate the ``backend`` and ``compile_kwargs`` arguments of a public function."""
        compile_kwargs = compile_kwargs or {}
        if validate_backend(backend) == "jax" and compile_kwargs:
            raise SteinError(
                f"backend='jax' does not use compile_kwargs={compile_kwargs!r}. Omit one of them."
            )
        if backend and "mode" in compile_kwargs:
            raise SteinError(
                f"backend={backend!r} and compile_kwargs['mode']={compile_kwargs['mode']!r} both "
                "select the backend. Omit one of them."
            )
        return cls(backend, compile_kwargs)

    @property
    def requires_compilation(self) -> bool:
        return bool(self.backend or self.compile_kwargs)

    def compile_evaluator(
        self, inputs: Sequence[TensorVariable], outputs: Sequence[TensorVariable]
    ) -> Evaluator:
        """Compile the graph of one draw from ``inputs`` to ``outputs`` for this backend."""
        if self.backend == "jax":
            return DeviceFunction(inputs, outputs)
        mode = {"mode": self.backend.upper()} if self.backend else {}
        return compile_draw_loop(inputs, outputs, **self.compile_kwargs, **mode)


DEFAULT_EVALUATION = EvalOptions()
