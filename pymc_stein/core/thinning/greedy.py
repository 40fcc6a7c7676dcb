"""The published greedy thinning methods, which never replace a selected draw.

In each function, ``x``, ``score`` and ``curvature`` are (sample, dim), ``logp`` is (sample,), and
the result is a (thinned_count,) array of draw indices.
"""

import numpy as np

from pymc_stein.core.kernel.base_kernel import BaseKernel
from pymc_stein.core.kernel.objective import map_to_first_occurrences
from pymc_stein.core.kernel.preconditioner import Preconditioner, build_kernel_space
from pymc_stein.core.kernel.stein_kernel import create_stein_kernel, get_kernel_class
from pymc_stein.errors import SteinError

MAX_LOG_RATIO = 300.0


def select_greedy(
    x: np.ndarray,
    score: np.ndarray,
    thinned_count: int,
    base_kernel: BaseKernel,
    preconditioner: Preconditioner,
) -> np.ndarray:
    """Select draws by Stein thinning.

    Each step minimizes ``k(x, x) + 2 Σⱼ k(x, xⱼ)``, where ``xⱼ`` are the draws already selected.
    """
    space = build_kernel_space(x, score, preconditioner)
    selected = get_kernel_class(base_kernel).select_greedy(space, base_kernel, thinned_count)
    # Without a matrix product in the preconditioner, identical draws tie exactly.
    if space.x is x:
        return selected
    return map_to_first_occurrences(x[:, 0], x.__getitem__, selected)


def select_regularized(
    x: np.ndarray,
    score: np.ndarray,
    logp: np.ndarray,
    curvature: np.ndarray,
    thinned_count: int,
    base_kernel: BaseKernel,
    preconditioner: Preconditioner,
) -> np.ndarray:
    """Select draws by regularized Stein thinning.

    Step ``t`` minimizes ``k(x, x) + 2 Σⱼ k(x, xⱼ) + Σₖ max(∂ₖ² log p, 0) − t log p / m``, where
    ``m`` is ``thinned_count``. The curvature term penalizes the saddle points between modes, and
    the ``log p`` term favors modes with more mass. From Bénard, Staber and Da Veiga (2023),
    "Kernel Stein Discrepancy thinning: a theoretical perspective of pathologies and a practical
    fix with regularization".
    """
    space = build_kernel_space(x, score, preconditioner)
    stein_kernel = create_stein_kernel(space, base_kernel)
    curvature_penalty = (curvature.clip(0) * space.axis_scales**2).sum(axis=1)
    initial_values = space.factor * stein_kernel.diagonal + curvature_penalty
    reward = (logp - logp.max()) / thinned_count
    with stein_kernel.create_objective(initial_values, space.factor) as objective:
        selected = objective.select_indices(thinned_count, reward=reward)
    return map_to_first_occurrences(x[:, 0], x.__getitem__, selected)


def select_gradient_free(
    x: np.ndarray,
    log_ratio: np.ndarray,
    auxiliary_score: np.ndarray,
    thinned_count: int,
    base_kernel: BaseKernel,
    preconditioner: Preconditioner,
) -> np.ndarray:
    """Select draws by Stein thinning with the kernel ``w(x) w(y) k(x, y)``, where ``w = q / p``.

    ``k`` is the Stein kernel of an auxiliary density ``q``, so ``p`` needs no gradient.
    ``log_ratio`` is ``log w``, as (sample,). From Fisher and Oates (2023), "Gradient-Free Kernel
    Stein Discrepancy".
    """
    if np.ptp(log_ratio) > MAX_LOG_RATIO:
        raise SteinError(
            "The auxiliary density is too far from the posterior: their log ratio varies by "
            f"{np.ptp(log_ratio):.3g}, and the ratio overflows above {MAX_LOG_RATIO:g}. Use "
            "method='balanced', which needs no gradient either."
        )
    ratio = np.exp(log_ratio - log_ratio.min())
    stein_kernel = create_stein_kernel(
        build_kernel_space(x, auxiliary_score, preconditioner), base_kernel
    )
    selected: list[int] = []
    with stein_kernel.create_objective(stein_kernel.diagonal * ratio) as objective:
        for _ in range(thinned_count):
            index = int((objective.get_values() * ratio).argmin())
            selected.append(index)
            objective.add_point(index, ratio[index])
    return map_to_first_occurrences(x[:, 0], x.__getitem__, np.array(selected))
