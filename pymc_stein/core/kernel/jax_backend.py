"""The Stein kernel and the selection objective on a JAX device."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_stein.core.kernel.base_kernel import KERNEL_REGISTRY, BaseKernel
from pymc_stein.core.kernel.interface import MarginalKernel, SteinKernel
from pymc_stein.core.kernel.objective import RunningObjective
from pymc_stein.core.kernel.preconditioner import KernelSpace
from pymc_stein.graphs.evaluate.jax_backend import lower_to_jax, use_jax_float64
from pymc_stein.runtime.slicing import divide_rounding_up, make_chunk_slices

TILE_SIZE = 64


@cache
def compile_functions(digest: int) -> tuple[Callable[..., Any], ...]:
    """Compile the functions for the diagonal, a tile of rows and an update of the objective.

    Each takes positions and scores as (coordinate, draw).
    """
    base_kernel = KERNEL_REGISTRY[digest]
    symbolic_sums = [pt.dvector() for _ in range(4)] + [pt.dscalar()]
    with use_jax_float64() as jax:
        pair_kernel = lower_to_jax(symbolic_sums, [base_kernel.build_stein_graph(*symbolic_sums)])

    def add_tuples(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(jax.lax.add, left, right))

    def compute_column(x: Any, score: Any, precision: Any, index: Any) -> Any:
        difference = x - x[:, index, None]
        selected_score = score[:, index, None]
        scaled = difference * precision[:, None]
        extra_term = scaled * (scaled if base_kernel.order == 1 else score)
        terms = (
            scaled * difference,
            extra_term,
            scaled * (score - selected_score),
            score * selected_score,
        )
        # One reduction of all four terms reads the draws once.
        sums = jax.lax.reduce(terms, (0.0,) * 4, add_tuples, [0])
        return pair_kernel(*sums, precision.sum())[0]

    def compute_diagonal(x: Any, score: Any, precision: Any) -> Any:
        zeros = 0 * x.sum(axis=0)
        return pair_kernel(zeros, zeros, zeros, (score**2).sum(axis=0), precision.sum())[0]

    def update_objective(
        values: Any, device_arrays: Any, marginal_arrays: Any, index: Any, weight: Any
    ) -> Any:
        # u and v are those of the formula in MarginalKernel.
        stein_weight, u, term_weights = marginal_arrays
        v = u[:, index, None]
        energy, linear, quadratic, cross = term_weights[..., None]
        marginal_column = (u * v * (linear + quadratic * u * v) - energy * abs(u - v)).sum(axis=0)
        marginal_column += (cross * u * v).sum(axis=0) ** 2
        x, score, precision = device_arrays
        stein_column = compute_column(x, score, precision, index)
        values += 2 * weight * (stein_weight * stein_column + marginal_column)
        return values, values.argmin()

    return (
        jax.jit(compute_diagonal),
        jax.jit(jax.vmap(compute_column, (None, None, None, 0))),
        jax.jit(update_objective, donate_argnums=0),
    )


class DeviceKernel(SteinKernel):
    """The Stein kernel of draws that are stored on a JAX device."""

    def load_draws(self, space: KernelSpace, base_kernel: BaseKernel) -> np.ndarray:
        scale, precision = self.get_scale_and_precision(space, base_kernel)
        functions = compile_functions(base_kernel.digest)
        compute_diagonal, self.compute_tile, self.update_objective = functions
        with use_jax_float64() as jax:
            x = jax.numpy.asarray(space.x, float)
            score = jax.numpy.asarray(space.score, float)
            self.device_arrays = ((x * scale).T, (score / scale).T, jax.numpy.asarray(precision))
            return np.asarray(compute_diagonal(*self.device_arrays))

    def sum_pairs(self, weights: np.ndarray | None = None) -> float:
        if weights is None:
            weights = np.ones(self.sample_count)
        indices = np.arange(self.sample_count)
        return sum(
            weights[chunk] @ self.compute_rows(indices[chunk]) @ weights
            for chunk in make_chunk_slices(self.sample_count, self.sample_count, TILE_SIZE)
        )

    def compute_rows(self, indices: np.ndarray, column_count: int | None = None) -> np.ndarray:
        # Padding gives every tile the same shape, which avoids recompilation.
        tile_size = min(TILE_SIZE, len(indices))
        padded = np.resize(indices, (divide_rounding_up(len(indices), tile_size), tile_size))
        with use_jax_float64():
            tiles = [
                np.asarray(self.compute_tile(*self.device_arrays, tile_indices))[:, :column_count]
                for tile_indices in padded
            ]
        return np.vstack(tiles)[: len(indices)]

    def create_objective(
        self,
        initial_values: np.ndarray,
        stein_weight: float = 1.0,
        marginal_kernel: MarginalKernel | None = None,
        cache_size: float = np.inf,
    ) -> RunningObjective:
        return DeviceObjective(self, initial_values, stein_weight, marginal_kernel)


class DeviceObjective(RunningObjective):
    """An objective whose values stay on the device. Each step transfers only one index."""

    def __init__(
        self,
        stein_kernel: DeviceKernel,
        initial_values: np.ndarray,
        stein_weight: float,
        marginal_kernel: MarginalKernel | None,
    ) -> None:
        if marginal_kernel is None:
            marginals = np.empty((0, stein_kernel.sample_count))
            term_weights = np.empty((4, 0))
        else:
            marginals = marginal_kernel.values.T.astype(float)
            term_weights = marginal_kernel.weights
        self.stein_kernel = stein_kernel
        with use_jax_float64() as jax:
            self.values = jax.numpy.array(initial_values)
            self.marginal_arrays = jax.device_put((float(stein_weight), marginals, term_weights))

    def add_point(self, index: int, weight: float) -> int:
        kernel = self.stein_kernel
        with use_jax_float64():
            self.values, best_index = kernel.update_objective(
                self.values, kernel.device_arrays, self.marginal_arrays, index, float(weight)
            )
            return int(best_index)

    def subtract_reward(self, reward: np.ndarray) -> None:
        with use_jax_float64():
            self.values -= reward

    def get_values(self) -> np.ndarray:
        return np.array(self.values)
