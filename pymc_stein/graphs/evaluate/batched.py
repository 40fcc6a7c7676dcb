"""Evaluate a graph written for one draw on many draws."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import call
from typing import Any, Literal

import numpy as np
from pytensor.graph import FunctionGraph, Variable, ancestors, clone_replace, rewrite_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.tensor import TensorVariable

from pymc_stein.graphs.evaluate.compiled import require_same_shape
from pymc_stein.graphs.evaluate.numpy_program import NumpyProgram
from pymc_stein.graphs.evaluate.options import DEFAULT_EVALUATION, EvalOptions, Evaluator
from pymc_stein.graphs.evaluate.rewrites import (
    build_inlined_graph,
    optimize_graph,
    remove_xtensor_views,
    widen_cumulative_ops,
)
from pymc_stein.graphs.evaluate.scan import build_program
from pymc_stein.graphs.evaluate.verification import EVALUATION_ERRORS
from pymc_stein.internals import local_check_parameter_to_ninf_switch, local_remove_check_parameter
from pymc_stein.runtime.dask_tasks import broadcast_object, compute_tasks, create_task
from pymc_stein.runtime.threads import MAX_NUMPY_THREADS, limit_blas_threads, map_in_threads

logger = logging.getLogger(__name__)

# The size of the largest array of a chunk, such that a few arrays fit the CPU cache.
CHUNK_BYTES = 2_000_000
# The mean array size at which NumPy calls are long enough for threads to share the GIL.
BYTES_PER_CALL = 250_000
# A chunk has at least this many draws, unless its largest array would exceed MAX_CHUNK_BYTES.
MIN_DRAWS_PER_CHUNK = 4
MAX_CHUNK_BYTES = 2**25
# The number of draws in the first call of a NumpyProgram, which measures its arrays.
FIRST_CHUNK_SIZE = 3
# For a compiled function that loops over the draws, each of which may be slow.
LOOP_CHUNK_SIZE = 16
MIN_SECONDS_FOR_WORKERS = 0.3
SECONDS_PER_TASK = 0.15
MAX_TASKS = 512
MIN_SECONDS_FOR_THREADS = 0.015
# Rewriting one node takes about as long as the rewrite saves on this many bytes of arrays.
MIN_BYTES_FOR_REWRITE = 2e8
# Compiling one elementwise step takes about as long as fusion saves on this many elements.
MIN_ELEMENTS_FOR_FUSION = 3e6
TYPICAL_DRAW_COUNT = 4000
# A scan makes many short calls for each chunk, which hold the GIL.
SCAN_CHUNK_BYTES = 16_000_000

RewritePolicy = Literal["always", "never", "auto"]


def to_plain_tensors(
    outputs: Sequence[Variable], check_bounds: bool = True
) -> list[TensorVariable]:
    """Copy ``outputs`` with the named dims of ``pymc.dims`` lowered to plain tensors.

    A failed parameter check gives -inf if ``check_bounds`` is true. Otherwise checks are removed.
    """
    tensors = clone_replace([getattr(output, "values", output) for output in outputs])
    rewriter = in2out(
        local_check_parameter_to_ninf_switch if check_bounds else local_remove_check_parameter,
        remove_xtensor_views,
    )
    # Requesting the lowering before pymc.dims is imported would break that import.
    has_dims = any(hasattr(variable.type, "dims") for variable in ancestors(tensors))
    include = ["lower_xtensor"] if has_dims else []
    return widen_cumulative_ops(rewrite_graph(tensors, include=include, custom_rewrite=rewriter))


class BatchedFunction:
    """A graph of one draw, evaluated on many draws in chunks.

    For the usual few thousand draws, compiling takes longer than evaluating. So a graph of
    supported Ops, whose shapes do not depend on the draw, runs as a ``NumpyProgram``, with its
    large elementwise steps fused. Any other graph is compiled.

    Parameters
    ----------
    inputs : sequence of TensorVariable
    outputs : sequence of Variable
    evaluation : EvalOptions
        The backend, and whether to use Dask workers.
    rewrite : {"always", "never", "auto"}
        When to optimize the graph of a ``NumpyProgram``, which can also take longer than evaluating
        it. "auto" suits a graph that is already stabilized. It defers the optimization until
        the work done justifies it, or until a result is not finite, which a rewrite may correct.
    fusion_draw_count : int, optional
        The number of draws for which fusing a step must be worthwhile. The default is the number
        in each call.

    Attributes
    ----------
    evaluator : callable
        Evaluates one chunk.
    unoptimized_bytes : float
        The total size of the arrays computed while the optimization is deferred.
    """

    def __init__(
        self,
        inputs: Sequence[TensorVariable],
        outputs: Sequence[Variable],
        evaluation: EvalOptions = DEFAULT_EVALUATION,
        *,
        rewrite: RewritePolicy = "always",
        fusion_draw_count: int | None = None,
    ) -> None:
        self.inputs = list(inputs)
        self.outputs = to_plain_tensors(outputs)
        self.evaluation = evaluation
        self.rewrite_policy = rewrite
        self.fusion_draw_count = fusion_draw_count
        self.unoptimized_bytes = 0.0
        program = None if evaluation.requires_compilation else build_program(self.graph)
        self.evaluator: Evaluator = program or evaluation.compile_evaluator(
            self.inputs, self.outputs
        )
        if rewrite == "always":
            self._rewrite_program()

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild on unpickling, with settings that make rounding independent of earlier calls."""
        rewrite: RewritePolicy = "never" if self.rewrite_policy == "never" else "always"
        evaluation = replace(self.evaluation, use_workers=False)
        build = partial(BatchedFunction, rewrite=rewrite, fusion_draw_count=TYPICAL_DRAW_COUNT)
        return build, (self.inputs, self.outputs, evaluation)

    def __call__(
        self, *arrays: np.ndarray, progress: str | None = None, out: Sequence[np.ndarray] = ()
    ) -> list[np.ndarray]:
        """Evaluate the graph at each draw.

        Parameters
        ----------
        *arrays : ndarray of shape (draw, ...)
            One for each input.
        progress : str, optional
            The label of a progress bar.
        out : sequence of ndarray of shape (draw, ...), optional
            One for each output, to receive the results.

        Returns
        -------
        list of ndarray of shape (draw, ...)
            One for each output.
        """
        evaluate = partial(self._evaluate_chunks, arrays, progress, out)
        if self.rewrite_policy == "auto" and isinstance(self.evaluator, NumpyProgram):
            if results := self._try_unoptimized(arrays, evaluate):
                return results
            self._rewrite_program()
        self._fuse_program(arrays)
        return evaluate()

    def _try_unoptimized(
        self, arrays: Sequence[np.ndarray], evaluate: Callable[[], list[np.ndarray]]
    ) -> list[np.ndarray] | None:
        """Return ``evaluate()``, or ``None`` if the graph should be optimized first."""
        assert isinstance(self.evaluator, NumpyProgram)
        try:
            self.unoptimized_bytes += self._estimate_bytes(arrays)
            if self.unoptimized_bytes < MIN_BYTES_FOR_REWRITE * len(self.evaluator.steps):
                self._fuse_program(arrays)
                results = evaluate()
                return results if all(np.isfinite(result).all() for result in results) else None
        except EVALUATION_ERRORS as error:
            # If rewriting does not remove the cause, the next evaluation raises it again.
            logger.debug("Rewriting the graph, because its evaluation raised %r.", error)
        return None

    def _fuse_program(self, arrays: Sequence[np.ndarray]) -> None:
        """Fuse the elementwise steps that are large enough to justify their compilation."""
        # The estimate also makes the first call, which measures max_bytes_per_draw.
        if not self._estimate_bytes(arrays):
            return
        program = self.evaluator
        assert isinstance(program, NumpyProgram)
        min_elements = MIN_ELEMENTS_FOR_FUSION / (self.fusion_draw_count or len(arrays[0]))
        if program.max_bytes_per_draw >= 8 * min_elements and not program.is_fused:
            from pymc_stein.graphs.simd.fusion import fuse_program

            self.evaluator = fuse_program(program, min_elements)

    def _estimate_bytes(self, arrays: Sequence[np.ndarray]) -> float:
        """Estimate the bytes that a ``NumpyProgram`` computes for ``arrays``; else return 0.

        Rewriting and fusion change the rounding, so they depend on bytes and not on elapsed time.
        """
        if not isinstance(self.evaluator, NumpyProgram):
            return 0.0
        if not self.evaluator.max_bytes_per_draw:
            self._evaluate_chunks([array[: self.chunk_size] for array in arrays])
        return self.evaluator.total_bytes_per_draw * len(arrays[0])

    @limit_blas_threads()
    def _evaluate_chunks(
        self,
        arrays: Sequence[np.ndarray],
        progress: str | None = None,
        out: Sequence[np.ndarray] = (),
    ) -> list[np.ndarray]:
        """Evaluate two chunks in this thread, and the rest in parallel if they would be slow."""
        draw_count = len(arrays[0])
        results = list(out)

        def evaluate_chunk(start: int, chunk_size: int) -> int:
            """Store the results of the chunk at ``start``, and return the index of its end."""
            stop = min(start + chunk_size, draw_count)
            inputs = [
                np.array(array[start:stop], dtype=variable.dtype)
                for array, variable in zip(arrays, self.inputs, strict=True)
            ]
            with np.errstate(all="ignore"):
                outputs = self.evaluator(*inputs)
            if not results:
                results.extend(
                    np.empty((draw_count, *output.shape[1:]), output.dtype) for output in outputs
                )
            for result, output in zip(results, outputs, strict=True):
                require_same_shape(result.shape[1:], output.shape[1:])
                result[start:stop] = output
            return stop

        start = evaluate_chunk(0, self.chunk_size)
        if start == draw_count:
            return results
        # The time of the second chunk determines only where the remaining chunks run.
        start_time = time.perf_counter()
        chunk_size = self.chunk_size
        start = evaluate_chunk(start, chunk_size)
        remaining_seconds = (time.perf_counter() - start_time) * (draw_count - start) / chunk_size
        if self.evaluation.use_workers and remaining_seconds > MIN_SECONDS_FOR_WORKERS:
            self._evaluate_on_workers(arrays, results, start, remaining_seconds)
            return results
        releases_gil = isinstance(self.evaluator, NumpyProgram) and not self.evaluator.has_scan
        use_threads = releases_gil and remaining_seconds > MIN_SECONDS_FOR_THREADS
        thread_count = MAX_NUMPY_THREADS if use_threads else 1
        starts = range(start, draw_count, chunk_size)
        evaluate_from = partial(evaluate_chunk, chunk_size=chunk_size)
        list(map_in_threads(evaluate_from, starts, thread_count, progress))
        return results

    def _evaluate_on_workers(
        self,
        arrays: Sequence[np.ndarray],
        results: list[np.ndarray],
        start: int,
        expected_seconds: float,
    ) -> None:
        """Fill ``results`` from the draw ``start`` onward, by evaluating on Dask workers."""
        draw_count = len(arrays[0])
        task_count = min(int(expected_seconds / SECONDS_PER_TASK), MAX_TASKS, draw_count - start)
        indices_by_task = np.array_split(np.arange(start, draw_count), max(task_count, 1))
        tasks = [
            create_task(call, self._broadcast_handle, *(array[indices] for array in arrays))
            for indices in indices_by_task
        ]
        for indices, outputs in zip(indices_by_task, compute_tasks(tasks), strict=True):
            for result, output in zip(results, outputs, strict=True):
                result[indices] = output

    @cached_property
    def _broadcast_handle(self) -> Any:
        return broadcast_object(self).persist()

    @property
    def chunk_size(self) -> int:
        """The number of draws to pass to ``evaluator`` in its next call."""
        program = self.evaluator
        if not isinstance(program, NumpyProgram):
            return getattr(program, "chunk_size", LOOP_CHUNK_SIZE)
        bytes_per_draw = program.max_bytes_per_draw
        if not bytes_per_draw:
            return FIRST_CHUNK_SIZE
        chunk_bytes: float = SCAN_CHUNK_BYTES
        if not program.has_scan:
            # Where most steps are small, a larger chunk brings their mean up to BYTES_PER_CALL.
            total_bytes = BYTES_PER_CALL * len(program.steps)
            largest_array_bytes = total_bytes * bytes_per_draw / program.total_bytes_per_draw
            chunk_bytes = np.clip(largest_array_bytes, CHUNK_BYTES, 4 * CHUNK_BYTES)
        min_draw_count = min(MIN_DRAWS_PER_CHUNK, MAX_CHUNK_BYTES / bytes_per_draw)
        return int(max(chunk_bytes / bytes_per_draw, min_draw_count, 1))

    @cached_property
    def graph(self) -> FunctionGraph:
        """The inlined graph, before optimization."""
        return build_inlined_graph(self.inputs, self.outputs)

    def _rewrite_program(self) -> None:
        """Replace a ``NumpyProgram`` by that of the optimized graph, if that graph is supported."""
        self.rewrite_policy = "always"
        if isinstance(self.evaluator, NumpyProgram):
            self.evaluator = build_program(optimize_graph(self.graph)) or self.evaluator
