"""Test whether a control variate has a mean of zero."""

import numpy as np
import scipy

from pymc_stein.core.ess import compute_ess


def compute_t_pvalues(t: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """Compute two-sided p-values of the statistics ``t``, with ``ess / 4`` degrees of freedom.

    The variance of a mean of correlated draws is itself imprecise, so it has far fewer degrees of
    freedom than there are effective draws.
    """
    return 2 * scipy.special.stdtr(np.maximum(ess / 4, 1), -np.abs(t))


def compute_zero_mean_pvalues(controls: np.ndarray) -> np.ndarray:
    """Test each of (chain, draw, control) ``controls``, allowing for autocorrelation and skew."""
    mean = controls.mean(axis=(0, 1))
    ess = compute_ess(controls)
    sd = controls.std(axis=(0, 1)) + 1e-300
    standardized = (controls - mean) / sd
    skewness = (standardized * standardized * standardized).mean(axis=(0, 1)) / np.sqrt(ess)
    t = (mean / sd * np.sqrt(ess)).clip(-1e6, 1e6)
    # A monotone cubic removes the skewness. Its plateau would mask a large bias, hence |t| / 3.
    corrected = t + skewness * t**2 / 3 + skewness**2 * t**3 / 27 + skewness / 6
    return compute_t_pvalues(np.maximum(np.abs(corrected), np.abs(t) / 3), ess)
