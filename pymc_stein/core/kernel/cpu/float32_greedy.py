"""Greedy selection in one compiled loop, on draws that may be rounded to float32.

The loop is limited by memory bandwidth, and float32 halves the bytes that it reads. Wherever
rounding could change the selection, the near ties are compared in float64, so the result is the
same as in float64.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from pymc_stein.core.kernel.cpu.blocks import BLOCK_SIZE
from pymc_stein.core.kernel.cpu.codegen import evaluate_pair_kernel
from pymc_stein.core.kernel.cpu.loops import (
    MarginalArrays,
    ObjectiveState,
    PackedArrays,
    update_objective,
)
from pymc_stein.runtime.jit import compile_cached, compile_inline

# The unrounded (sample, dim) positions and scores, and the (dim,) scale.
Float64Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]
# The slots of the state that persists between calls of the loop.
STATE_DISCREPANCY = 0  # The squared discrepancy of the selected draws.
STATE_ROUNDING_BOUND = 1  # The sum of the squared bounds on the rounding of their columns.
STATE_MAX_RADIUS = 2  # One plus their largest distance from the center.
STATE_EXACT_COUNT = 3  # The number of float64 kernel evaluations spent on near ties.


def create_state() -> np.ndarray:
    return np.zeros(4)


@compile_inline
def evaluate_float64_kernel(
    digest: int, float64_arrays: Float64Arrays, inverse_scale: np.ndarray, i: int, j: int
) -> float:
    """Evaluate ``k(xᵢ, xⱼ)`` on the unrounded draws."""
    x, score, scale = float64_arrays
    squared_distance = drift = score_product = 0.0
    for k in range(len(scale)):
        difference = x[i, k] - x[j, k]
        squared_distance += (difference * scale[k]) ** 2
        drift += difference * (score[i, k] - score[j, k])
        score_product += (score[i, k] * inverse_scale[k]) * (score[j, k] * inverse_scale[k])
    return evaluate_pair_kernel(
        digest, squared_distance, squared_distance, drift, score_product, float(len(scale))
    )


@compile_inline
def is_duplicate(float64_arrays: Float64Arrays, i: int, j: int) -> bool:
    x, score, _ = float64_arrays
    is_equal = True
    for k in range(x.shape[1]):
        is_equal &= x[i, k] == x[j, k] and score[i, k] == score[j, k]
    return is_equal


@compile_inline
def find_near_ties(
    float64_arrays: Float64Arrays,
    objective_state: ObjectiveState,
    threshold: float,
    near_ties: np.ndarray,
) -> int:
    """Fill ``near_ties`` with the indices whose objective is at most ``threshold``.

    Consecutive duplicates of a draw are skipped. Return the number of indices written.
    """
    objective, block_minima, _, _ = objective_state
    tie_count = 0
    for block in range(len(block_minima)):
        if block_minima[block] > threshold:
            continue
        for offset in range(BLOCK_SIZE):
            index = block * BLOCK_SIZE + offset
            if objective[block, offset] <= threshold and not (
                tie_count and is_duplicate(float64_arrays, index, near_ties[tie_count - 1])
            ):
                near_ties[tie_count] = index
                tie_count += 1
    return tie_count


@cache
def compile_greedy_loop(digest: int, extra_sum_kind: int) -> Callable[..., int]:
    """Compile the greedy loop for one kernel. The arguments are those of ``compile_loops``."""

    @compile_cached
    def extend_selection(
        packed: PackedArrays,
        marginals: MarginalArrays,
        objective_state: ObjectiveState,
        float64_arrays: Float64Arrays,
        diagonal: np.ndarray,
        squared_norms: np.ndarray,
        epsilon: float,
        max_diagonal: float,
        max_exact_count: float,
        state: np.ndarray,
        selected: np.ndarray,
        selected_count: int,
    ) -> int:
        """Fill ``selected[selected_count:]``, and return the new number of selected draws.

        Stop early if near ties need more than ``max_exact_count`` float64 kernel evaluations.
        Rounding changes ``k(x, y)`` by less than ``epsilon × (1 + |y|) × √(k(x, x) k(y, y))``.
        """
        objective = objective_state[0].ravel()
        inverse_scale = 1 / float64_arrays[2]
        near_ties = np.empty(len(objective) if epsilon else 0, np.int64)
        for step in range(selected_count, len(selected)):
            if step:
                previous = selected[step - 1]
                best = update_objective(
                    digest, extra_sum_kind, packed, marginals, objective_state, 0, previous
                )
                # A draw that is selected m times repeats the same rounding error, so its squared
                # bound grows by m² − (m − 1)² = 2m − 1.
                growth = -1
                for j in range(step):
                    growth += 2 * (selected[j] == previous)
                radius = 1 + np.sqrt(squared_norms[previous])
                state[STATE_ROUNDING_BOUND] += 4 * growth * diagonal[previous] * radius**2
                state[STATE_MAX_RADIUS] = max(state[STATE_MAX_RADIUS], radius)
            else:
                best = int(objective.argmin())
            if epsilon:
                # By the triangle inequality, no draw with √k(x, x) > max_norm can be the best.
                discrepancy_before = abs(state[STATE_DISCREPANCY])
                discrepancy_after = abs(state[STATE_DISCREPANCY] + objective[best])
                max_norm = np.sqrt(discrepancy_before) + np.sqrt(discrepancy_after)
                max_radius = max(state[STATE_MAX_RADIUS], 1)
                error_scale = np.sqrt(state[STATE_ROUNDING_BOUND]) + max_norm * max_radius
                tolerance = 2 * epsilon * min(max_norm, np.sqrt(max_diagonal)) * error_scale
                tie_count = find_near_ties(
                    float64_arrays, objective_state, objective[best] + tolerance, near_ties
                )
                if tie_count > 1:
                    state[STATE_EXACT_COUNT] += tie_count * (step + 1)
                if tie_count == 0 or state[STATE_EXACT_COUNT] > max_exact_count:
                    return step
                best = near_ties[0]
                if tie_count > 1:
                    min_value = np.inf
                    for i in near_ties[:tie_count]:
                        value = evaluate_float64_kernel(digest, float64_arrays, inverse_scale, i, i)
                        for j in selected[:step]:
                            value += 2 * evaluate_float64_kernel(
                                digest, float64_arrays, inverse_scale, i, j
                            )
                        if value < min_value:
                            min_value = value
                            best = i
            selected[step] = best
            state[STATE_DISCREPANCY] += objective[best]
        return len(selected)

    return extend_selection
