"""Test that chains which start at exact draws of a distribution continue to follow it.

The chains are independent, and stationary if the sampler is correct. So the standard error of each
statistic comes from its variance over the chains, however slowly they mix.
"""

import numpy as np
import scipy
from numpy.typing import ArrayLike

# A smaller change in a mean is rounding error in the sum, not a change of rank.
MIN_STANDARD_ERROR = 1e-12


def compute_joint_pvalues(
    before: np.ndarray, after: np.ndarray, reference: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Compute a p-value for each quantity, with shape (quantity,).

    Parameters
    ----------
    before, after
        The values before and after each step of the sampler, with shape (chain, step, quantity).
    reference
        The values at independent exact draws, with shape (draw, quantity).
    rng
        The generator that breaks ties.
    """
    pvalues = []
    for index in range(reference.shape[1]):
        sorted_reference = np.sort(reference[:, index])
        pvalues.append(
            compute_quantity_pvalue(before[..., index], after[..., index], sorted_reference, rng)
        )
    return np.array(pvalues)


def compute_quantity_pvalue(
    before: np.ndarray, after: np.ndarray, sorted_reference: np.ndarray, rng: np.random.Generator
) -> float:
    """Test the location and scale of (chain, step) values, each by its mean and by its drift.

    The mean has more power if the chains mix fast, and the drift if they do not.
    """
    # With ties broken at random, even a rare event has ranks that are not skewed.
    randomized_ranks = compute_ranks(after, sorted_reference, rng.random(after.shape))
    features = compute_rank_features(randomized_ranks)
    features_before = compute_rank_features(compute_ranks(before, sorted_reference, 0.5))
    features_after = compute_rank_features(compute_ranks(after, sorted_reference, 0.5))
    drifts = features_after - features_before
    reference_variance = 1 / (12 * len(sorted_reference))
    pvalues = [
        *(compute_mean_pvalue(feature.mean(axis=1), reference_variance) for feature in features),
        *(compute_mean_pvalue(drift.sum(axis=1), 0) for drift in drifts),
    ]
    return float(adjust_pvalues(pvalues).min())


def compute_ranks(
    values: np.ndarray, sorted_reference: np.ndarray, tie_fraction: np.ndarray | float
) -> np.ndarray:
    """Rank ``values`` in the reference, from 0 to 1, at ``tie_fraction`` through any ties."""
    below_count = np.searchsorted(sorted_reference, values, "left")
    tie_count = np.searchsorted(sorted_reference, values, "right") - below_count
    return (below_count + tie_fraction * (tie_count + 1)) / (len(sorted_reference) + 1)


def compute_rank_features(ranks: np.ndarray) -> np.ndarray:
    """Stack a location and a scale feature, each uniform on (-½, ½) if ``ranks`` are uniform."""
    return np.stack([ranks - 0.5, np.abs(2 * ranks - 1) - 0.5])


def compute_mean_pvalue(per_chain: np.ndarray, shared_variance: float) -> float:
    """Run a t-test of a zero mean on (chain,) values with a common error of ``shared_variance``."""
    standard_error = np.sqrt(per_chain.var(ddof=1) / len(per_chain) + shared_variance)
    statistic = abs(per_chain.mean()) / max(standard_error, MIN_STANDARD_ERROR)
    return float(2 * scipy.special.stdtr(len(per_chain) - 1, -statistic))


def adjust_pvalues(pvalues: ArrayLike) -> np.ndarray:
    """Apply the Benjamini–Hochberg adjustment. The minimum is Simes's joint p-value."""
    return scipy.stats.false_discovery_control(pvalues)
