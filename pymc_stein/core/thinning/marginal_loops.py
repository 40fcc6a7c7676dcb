"""The compiled loops over the weighted draws of one marginal."""

import numpy as np

from pymc_stein.runtime.jit import compile_cached

MAX_CLIPPING_ITERATIONS = 20
# The columns of the (bin, 4) buffer: Σw and Σwu within a bin, then the same sums over the lower
# bins minus those over the higher bins.
MASS, MOMENT, SIGNED_MASS, SIGNED_MOMENT = range(4)


@compile_cached
def standardize_in_place(u: np.ndarray, weights: np.ndarray, limit: float) -> float:
    """Standardize ``u`` to weighted mean 0 and variance 1, and return its fourth moment.

    Clipping at ``±limit`` and standardizing alternate until all values are within 10% of the limit.
    """
    for remaining_iterations in range(MAX_CLIPPING_ITERATIONS, 0, -1):
        origin = u[0]
        mean = 0.0
        # Dividing by this norm keeps the squares from overflowing or underflowing.
        l1_norm = 0.0
        for i in range(len(u)):
            mean += weights[i] * (u[i] - origin)
            l1_norm += abs(u[i] - origin)
        variance = 0.0
        for i in range(len(u)):
            u[i] = (u[i] - origin - mean) / l1_norm
            variance += weights[i] * u[i] ** 2
        inverse_sd = abs(variance) ** -0.5
        fourth_moment = 0.0
        outlier_count = 0
        for i in range(len(u)):
            u[i] *= inverse_sd
            fourth_moment += weights[i] * u[i] ** 4
            outlier_count += abs(u[i]) >= 1.1 * limit
        if outlier_count == 0 or remaining_iterations == 1:
            break
        for i in range(len(u)):
            u[i] = min(max(u[i], -limit), limit)
    return fourth_moment


@compile_cached
def compute_mean_distances(
    u: np.ndarray, weights: np.ndarray, bins: np.ndarray, points: np.ndarray, out: np.ndarray
) -> float:
    """Approximate ``Σⱼ wⱼ |a − uⱼ|`` for each ``a`` in ``points``, by binning ``u``.

    The approximation treats ``a`` as lying on one side of all the values in its own bin.

    Parameters
    ----------
    u, weights
        The values and their weights, as (sample,). The weighted mean of ``u`` must be zero.
    bins
        A (bin, 4) buffer, which is overwritten.
    points, out
        The points ``a`` and the output, with equal shapes.

    Returns
    -------
    float
        The mean distance between two weighted draws, ``Σᵢⱼ wᵢ wⱼ |uᵢ − uⱼ|``.
    """
    lower = upper = u[0]
    for value in u:
        lower = min(lower, value)
        upper = max(upper, value)
    last_bin = np.uint32(len(bins) - 1)
    inverse_width = last_bin / (upper - lower)
    for k in range(len(bins)):
        bins[k, MASS] = 0
        bins[k, MOMENT] = 0
    for i in range(len(u)):
        index = min(np.uint32((u[i] - lower) * inverse_width), last_bin)
        bins[index, MASS] += weights[i]
        bins[index, MOMENT] += weights[i] * u[i]
    mean_distance = 0.0
    mass_below = 0.0
    moment_below = 0.0
    for k in range(len(bins)):
        mass = bins[k, MASS]
        moment = bins[k, MOMENT]
        # The total mass is 1 and the total moment is 0, which gives the sums above the bin.
        bins[k, SIGNED_MASS] = 2 * mass_below + mass - 1
        bins[k, SIGNED_MOMENT] = 2 * moment_below + moment
        mean_distance += moment * bins[k, SIGNED_MASS] - mass * bins[k, SIGNED_MOMENT]
        mass_below += mass
        moment_below += moment
    for i in range(len(points)):
        index = min(np.uint32((points[i] - lower) * inverse_width), last_bin)
        within_bin = abs(points[i] * bins[index, MASS] - bins[index, MOMENT])
        out[i] = points[i] * bins[index, SIGNED_MASS] - bins[index, SIGNED_MOMENT] + within_bin
    return mean_distance
