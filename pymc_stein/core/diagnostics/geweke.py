"""Geweke's diagnostic, which compares the start of a chain with its end."""

from numbers import Real

import numpy as np
import scipy

from pymc_stein.core.ess import compute_ess, compute_mcse
from pymc_stein.errors import SteinError

MIN_EARLY_DRAWS = 2
MIN_LATE_DRAWS = 20
# Summing autocorrelations costs precision: the variance has fewer degrees of freedom than the ESS.
DOF_PER_ESS = 1 / 3


def compute_z_scores(values: np.ndarray, first: float, last: float) -> np.ndarray:
    """Compute Geweke's z-score for each column of one chain's (draw, column) ``values``.

    ``t = (early mean − late mean) / √(S (1 / early count + 1 / late count))``, where ``S`` is the
    spectral density at zero, and the windows are the fractions ``first`` and ``last`` of the chain.
    A stationary chain has one ``S``, so it is estimated from the late window alone: the early one
    is too short, and a drift there would inflate ``S`` and mask itself. ``z`` is the normal
    quantile of ``t`` under Student's distribution.
    """
    early_count, late_count = compute_window_lengths(len(values), first, last)
    values = values - values[-1]
    difference = values[:early_count].mean(axis=0) - values[-late_count:].mean(axis=0)
    density, ess = estimate_spectral_density(values[-late_count:])
    # A rare event may not occur in the late window at all.
    is_constant = density == 0
    density[is_constant], ess[is_constant] = estimate_spectral_density(values[:, is_constant])
    mcse = np.sqrt(density * (1 / early_count + 1 / late_count))
    t = np.divide(difference, mcse, out=np.zeros_like(difference), where=mcse > 0)
    degrees_of_freedom = np.maximum(DOF_PER_ESS * ess, 1)
    z = -scipy.special.ndtri_exp(scipy.stats.t.logsf(np.abs(t), degrees_of_freedom))
    # Student's tail probability underflows at a large t, which is then conclusive by itself.
    return np.sign(t) * np.minimum(z, np.abs(t))


def estimate_spectral_density(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the spectral density at zero of (draw, column) ``values``, and the ESS behind it."""
    # ArviZ caps the ESS of antithetic draws, such as NUTS's. Means of pairs stay below the cap.
    pair_means = (values[:-1:2] + values[1::2])[None] / 2
    ess = compute_ess(pair_means)
    return 2 * pair_means.shape[1] * compute_mcse(pair_means, ess) ** 2, ess


def compute_window_lengths(draw_count: int, first: float, last: float) -> tuple[int, int]:
    """Validate the fractions ``first`` and ``last`` of a chain, and convert them to draw counts."""
    is_numeric = isinstance(first, Real) and isinstance(last, Real)
    if not (is_numeric and first > 0 and last > 0 and first + last <= 1):
        raise SteinError(
            f"first={first!r} and last={last!r} are fractions of the chain that must not overlap. "
            "Make both positive, with a sum of at most 1."
        )
    early_count = round(first * draw_count)
    late_count = min(round(last * draw_count), draw_count - early_count)
    if early_count < MIN_EARLY_DRAWS or late_count < MIN_LATE_DRAWS:
        raise SteinError(
            f"{draw_count} draws per chain leave {early_count} in the first window and "
            f"{late_count} in the last, which need {MIN_EARLY_DRAWS} and {MIN_LATE_DRAWS}. "
            f"Sample more draws, or increase first={first!r} and last={last!r}."
        )
    return early_count, late_count
