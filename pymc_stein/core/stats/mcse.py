"""Monte Carlo standard errors (MCSEs) that stay valid for heavy-tailed residuals or a low ESS."""

import numpy as np
import scipy

from pymc_stein.core.draws import to_chain_major
from pymc_stein.core.ess import compute_ess
from pymc_stein.core.stats.scaling import get_binary_scale

KURTOSIS_PENALTY = 4.0  # A larger penalty covers skewed residuals better, but understates the gain.
# Below the first two ESSs the chains have barely mixed. Higher ones understate short runs' gain.
FULL_INFLATION_ESS = 8
NO_INFLATION_ESS = 20
DOUBLING_ESS = 35
MIN_RELIABLE_ESS = 400  # ArviZ's recommendation.
# More batches give a more precise covariance, until they are shorter than the autocorrelation time.
BATCH_COUNT = 64
# About the largest factor by which the inflations here increase the residuals' own MCSE.
MAX_CORRELATED_ERROR_RATIO = 4.0
EXACT_MCSE_TOLERANCE = 1e-7


def compute_residual_mcse(residuals: np.ndarray, chain_count: int) -> np.ndarray:
    """Compute the kurtosis-inflated MCSE of the mean of (quantity, draw) ``residuals``."""
    return inflate_for_kurtosis(*compute_residual_statistics(residuals, chain_count))


def compute_residual_statistics(residuals: np.ndarray, chain_count: int) -> np.ndarray:
    """Compute the arguments of ``inflate_for_kurtosis`` from (quantity, draw) ``residuals``.

    Returns the uninflated MCSE and then ``compute_square_statistics``, with shape (3, quantity).
    """
    square_sum, square_norm = compute_square_statistics(residuals)
    ess = compute_ess(to_chain_major(residuals, chain_count))
    mcse = np.sqrt(square_sum / (residuals.shape[1] - 1) / ess)
    return np.array([mcse, square_sum, square_norm])


def compute_square_statistics(residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute ``Σ r²`` and ``√(Σ r⁴)`` of (quantity, draw) ``residuals`` ``r``, after centering."""
    squares = (residuals - residuals.mean(axis=1, keepdims=True)) ** 2
    return squares.sum(axis=1), np.linalg.norm(squares, axis=1)


def inflate_for_kurtosis(
    mcse: np.ndarray, square_sum: np.ndarray, square_norm: np.ndarray
) -> np.ndarray:
    """Multiply ``mcse`` by ``1 + KURTOSIS_PENALTY × √(Σ r⁴) / Σ r²``, for residuals ``r``.

    A good control variate leaves residuals whose variance is concentrated in a few tail draws. The
    run has then probably missed larger ones, so the MCSE grows with that concentration.
    """
    return mcse * (1 + KURTOSIS_PENALTY * square_norm / (square_sum + 1e-300))


def inflate_for_low_ess(mcse: np.ndarray, max_mcse: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """Increase the ``mcse`` of standardized quantities toward ``max_mcse`` as ``ess`` falls.

    With few effective draws, residuals understate the error, unless they are exactly zero.
    """
    mcse = np.maximum(mcse, np.minimum(mcse * (1 + (DOUBLING_ESS / ess) ** 2), max_mcse))
    weight = np.interp(np.log(ess), np.log([FULL_INFLATION_ESS, NO_INFLATION_ESS]), [1, 0])
    weight = weight * (mcse > EXACT_MCSE_TOLERANCE)
    return np.maximum(mcse, mcse ** (1 - weight) * max_mcse**weight)


def compute_student_factor(ess: np.ndarray) -> np.ndarray:
    """Compute the width of Student's 95% interval over the normal's, at ``ess / 2`` dof."""
    return scipy.special.stdtrit(np.maximum(ess / 2, 1), 0.975) / scipy.special.ndtri(0.975)


def compute_proportion_mcse(proportion: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """Compute the Agresti–Coull standard error, which is positive even for an unobserved event."""
    adjusted = (proportion * ess + 2) / (ess + 4)
    return np.sqrt(adjusted * (1 - adjusted) / (ess + 4))


def compute_batch_sums(centered: np.ndarray) -> np.ndarray:
    """Sum (quantity, draw) values over consecutive draws, with shape (quantity, batch).

    The sums show the correlations between the errors of the quantities' means.
    """
    starts = np.arange(BATCH_COUNT) * centered.shape[1] // BATCH_COUNT
    return np.add.reduceat(centered, starts, axis=1)


def propagate_mcse(jacobian: np.ndarray, mcse: np.ndarray, batch_errors: np.ndarray) -> np.ndarray:
    """Compute the (function,) MCSEs of functions of some estimates, by the delta method.

    Errors cancel to the extent that they do in the batches. The part of an MCSE that far exceeds
    the batches' variation has another source, and is summed without cancellation.

    Parameters
    ----------
    jacobian
        The derivatives, with shape (function, estimate).
    mcse
        The MCSEs of the estimates, with shape (estimate,).
    batch_errors
        Each batch's contribution to each estimate's error, with shape (estimate, batch).
    """
    scale = get_binary_scale(np.abs(batch_errors).max(axis=1, initial=0))
    jacobian = jacobian * scale
    mcse = mcse / scale
    batch_errors = batch_errors / scale[:, None]
    batch_mcse = np.linalg.norm(batch_errors, axis=1)
    magnitudes = np.abs(jacobian)
    correlated_mcse = np.minimum(mcse, MAX_CORRELATED_ERROR_RATIO * batch_mcse)
    propagated_batch_mcse = np.hypot.reduce(jacobian @ batch_errors, axis=1)
    uncanceled_fraction = propagated_batch_mcse / (magnitudes @ batch_mcse + 1e-300)
    return np.hypot(
        uncanceled_fraction * (magnitudes @ correlated_mcse),
        magnitudes @ np.sqrt(mcse**2 - correlated_mcse**2),
    )
