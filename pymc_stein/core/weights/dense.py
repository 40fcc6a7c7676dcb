"""Minimize ``wᵀKw`` over all weights that are non-negative and sum to one."""

from collections.abc import Callable

import numpy as np
import scipy

from pymc_stein.runtime.progress import track_progress
from pymc_stein.runtime.slicing import divide_rounding_up
from pymc_stein.runtime.threads import get_thread_count, map_in_threads

# Maps an array of draw indices to K[indices].
KernelRowFunction = Callable[[np.ndarray], np.ndarray]

MAX_EXACT_DRAWS = 1500
BLOCK_SIZE = 800  # Larger blocks need fewer sweeps, but the cost of each is cubic in its size.
TILE_SIZE = 16
MAX_SWEEPS = 12
# Sweeps after the first must fit within this number of kernel evaluations.
SWEEP_BUDGET = 4e9
MIN_RELATIVE_DECREASE = 0.03
# Relative to the diagonal, smaller values are rounding error.
JITTER = 1e-11
# Relative to the squared discrepancy. A smaller tolerance takes more steps.
DUALITY_GAP_TOLERANCE = 2e-3
MAX_STEPS = 50


def solve_dense_weights(compute_rows: KernelRowFunction, initial_weights: np.ndarray) -> np.ndarray:
    """Optimize the (sample,) weights by block coordinate descent.

    Each step solves for a random block of draws with the other weights fixed. It lowers the
    discrepancy, and holds only a few rows of ``K`` in memory.
    """
    sample_count = len(initial_weights)
    weights = initial_weights.copy()
    rng = np.random.default_rng(0)
    block_count = 1
    if sample_count > MAX_EXACT_DRAWS:
        block_count = divide_rounding_up(sample_count, BLOCK_SIZE)
    sweep_count = 1
    if block_count > 1:
        sweep_count = int(np.clip(SWEEP_BUDGET / sample_count**2, 1, MAX_SWEEPS))
    for _ in range(sweep_count):
        blocks = np.array_split(rng.permutation(sample_count), block_count)
        relative_decrease = sum(
            optimize_block(compute_rows, weights, np.sort(indices))
            for indices in track_progress(blocks, block_count)
        )
        if relative_decrease < MIN_RELATIVE_DECREASE:
            break
    return weights / weights.sum()


def optimize_block(
    compute_rows: KernelRowFunction, weights: np.ndarray, indices: np.ndarray
) -> float:
    """Optimize ``weights[indices]`` in place, keeping their sum.

    Return the approximate relative decrease in ``wᵀKw``.
    """
    old_weights = weights[indices]

    def compute_tile(start: int) -> np.ndarray:
        rows = compute_rows(indices[start : start + TILE_SIZE])
        return np.column_stack([rows[:, indices], rows @ weights])

    starts = range(0, len(indices), TILE_SIZE)
    thread_count = get_thread_count(len(weights) ** 2)
    augmented = np.vstack(list(map_in_threads(compute_tile, starts, thread_count)))
    kernel = augmented[:, :-1]
    gradient = augmented[:, -1]
    mass = old_weights.sum()
    # At the minimum, each entry of Kw with a positive weight equals wᵀKw.
    objective = abs(old_weights @ gradient) / mass + 1e-300
    linear = (gradient - kernel @ old_weights) / mass
    new_weights = mass * minimize_on_simplex(kernel, linear, objective / mass)
    decrease = (old_weights - new_weights) @ (2 * gradient + kernel @ (new_weights - old_weights))
    if decrease > 0:
        weights[indices] = new_weights
    return max(decrease, 0) / objective


def minimize_on_simplex(kernel: np.ndarray, linear: np.ndarray, scale: float) -> np.ndarray:
    """Minimize ``wᵀKw / 2 + linear · w`` on the simplex by Mehrotra's interior-point method.

    SciPy's ``nnls`` takes 4 to 6 times as long.

    Parameters
    ----------
    kernel, linear
        The (n, n) matrix ``K`` and the (n,) linear term.
    scale
        An estimate of ``w · gradient``, to which the tolerance is relative.
    """
    size = len(linear)
    w = np.full(size, 1 / size)
    slack = np.full(size, 10 * scale)
    for _ in range(MAX_STEPS):
        gradient = kernel @ w + linear
        mean_gradient = w @ gradient
        # By convexity, the duality gap bounds the remaining decrease.
        duality_gap = mean_gradient - gradient.min()
        if duality_gap < DUALITY_GAP_TOLERANCE * max(abs(mean_gradient), 1e-3 * scale):
            break
        system = kernel.copy()
        system.flat[:: size + 1] += slack / w + JITTER * kernel.diagonal()
        cholesky, error_code = scipy.linalg.lapack.dpotrf(
            system.T, lower=True, clean=0, overwrite_a=True
        )
        if error_code:
            break
        # The predictor step targets w × slack = 0, and sets the target of the corrector step.
        target = np.zeros(size)
        for _stage in ("predictor", "corrector"):
            right_sides = np.column_stack([target / w - gradient + mean_gradient, np.ones(size)])
            solutions, _ = scipy.linalg.lapack.dpotrs(cholesky, right_sides, lower=True)
            free_step, constraint_step = solutions.T
            # Project the step so that the weights still sum to one.
            w_step = free_step - constraint_step * free_step.sum() / constraint_step.sum()
            slack_step = (target - slack * w_step) / w - slack
            step_size = 0.99 / max((-w_step / w).max(), (-slack_step / slack).max(), 0.99)
            complementarity = (w + step_size * w_step) @ (slack + step_size * slack_step)
            centering = (complementarity / (w @ slack)) ** 2
            target = complementarity * centering / size - w_step * slack_step
        w = w + step_size * w_step
        slack = slack + step_size * slack_step
    return w
