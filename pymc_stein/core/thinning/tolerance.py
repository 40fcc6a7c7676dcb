"""Search for a nearly minimal selection whose means and sds are within a tolerance."""

from dataclasses import replace
from functools import cache
from math import ceil
from typing import NamedTuple

import numpy as np
import scipy

from pymc_stein.core.checks.bias import DRAWS_PER_CONTROL
from pymc_stein.core.checks.weighted_sample import WeightedSample
from pymc_stein.core.regression.tilting import fit_exponential_tilt
from pymc_stein.core.thinning.accuracy import (
    MarginalMoments,
    compute_error_bound,
    compute_weighted_moments,
)
from pymc_stein.core.thinning.thin import ThinningInputs, ThinningRequest
from pymc_stein.runtime.columns import ColumnValues
from pymc_stein.runtime.slicing import FlatView
from pymc_stein.runtime.threads import limit_blas_threads

EXCEEDANCE_PROBABILITY = 0.05  # The probability that some true error exceeds the tolerance.
INITIAL_THINNED_COUNT = 64  # A smaller count predicts the final one worse, and saves little time.
CONVERGENCE_RATE = 0.85  # Errors fall roughly as thinned_count ** -CONVERGENCE_RATE.
MAX_GROWTH_FACTOR = 16  # The limit on the extrapolation from one attempt to the next.
SIZE_SAFETY_FACTOR = 1.15  # A larger factor saves attempts, but selects more draws than needed.
# The search stops when an accepted count is within this factor of the next count to try.
STOPPING_SIZE_RATIO = 1.4
# Every failed search tries these counts, so the tolerance that its error suggests is attainable.
FALLBACK_SIZES = (256, 1024, 4096)


class Selection(NamedTuple):
    """The flat draw indices ``indices``, and the smallest ``tolerance`` that they satisfy."""

    indices: np.ndarray
    tolerance: float


@limit_blas_threads()
def find_smallest_selection(
    request: ThinningRequest, inputs: ThinningInputs, moments: MarginalMoments, tolerance: float
) -> Selection:
    """Select nearly the minimum number of draws whose moments are within ``tolerance``.

    If no selection is within ``tolerance`` of ``moments``, the result has a larger tolerance, and
    a call with that value succeeds. ``inputs.weighted_sample`` is replaced by a tilted sample.
    """
    marginals, _ = inputs.get_marginals()
    sample_count = inputs.draws.sample_count
    mcse = moments.to_sd_units(moments.mcse)
    inputs.weighted_sample = tilt_to_moments(moments, inputs.weighted_sample, marginals)
    weights = inputs.weighted_sample.expand_weights(sample_count)
    # Large selections converge to the weighted sample, so its error is a lower bound.
    bias = moments.to_sd_units(compute_weighted_moments(marginals, weights) - moments.values)
    min_tolerance = compute_error_bound(bias, mcse, EXCEEDANCE_PROBABILITY)

    @cache
    def select_draws(thinned_count: int) -> Selection:
        indices, _ = replace(request, thinned_count=thinned_count)(inputs)
        thinned = FlatView(marginals)[indices]
        # ArviZ computes the sd with ddof=1 and NumPy with ddof=0. Both must meet the tolerance.
        ddof_factor = np.sqrt(len(indices) / (len(indices) - 1))
        mean = thinned.mean(axis=0)
        rescaled = mean + ddof_factor * (thinned - mean)
        deviations = np.maximum(
            moments.compute_deviations(thinned), moments.compute_deviations(rescaled)
        )
        return Selection(indices, compute_error_bound(deviations, mcse, EXCEEDANCE_PROBABILITY))

    failed_count = 1
    best = None
    thinned_count = min(INITIAL_THINNED_COUNT, sample_count)
    while tolerance > min_tolerance and failed_count < sample_count:
        selection = select_draws(thinned_count)
        if selection.tolerance <= tolerance:
            best = selection
        else:
            failed_count = thinned_count
        # Only the error in excess of the lower bound falls with the count.
        squared_excess = max(selection.tolerance**2 - min_tolerance**2, 0)
        error_ratio = np.sqrt(squared_excess / (tolerance**2 - min_tolerance**2))
        growth = min(error_ratio ** (1 / CONVERGENCE_RATE), MAX_GROWTH_FACTOR)
        thinned_count = ceil(SIZE_SAFETY_FACTOR * max(thinned_count * growth, failed_count))
        if best is not None and STOPPING_SIZE_RATIO * thinned_count > len(best.indices):
            return best
        thinned_count = min(thinned_count, sample_count)

    fallbacks = []
    for thinned_count in FALLBACK_SIZES:
        fallbacks.append(select_draws(min(thinned_count, sample_count)))
        if fallbacks[-1].tolerance <= SIZE_SAFETY_FACTOR * min_tolerance:
            break
    return min(fallbacks, key=lambda selection: selection.tolerance)


def tilt_to_moments(
    moments: MarginalMoments, sample: WeightedSample, marginals: ColumnValues
) -> WeightedSample:
    """Tilt the weights of ``sample`` so that the (chain, draw, marginal) values have ``moments``.

    Return ``sample`` unchanged if it has too few draws for two constraints per marginal.
    """
    mean, sd = moments.values
    if not 0 < 2 * DRAWS_PER_CONTROL * np.count_nonzero(sd) <= len(sample.indices):
        return sample
    is_varying = sd > 0
    z = (sample.take_rows(marginals)[:, is_varying] - mean[is_varying]) / sd[is_varying]
    controls = np.hstack([z, z**2 - 1])
    log_weights = np.log(sample.weights)
    coefficients = fit_exponential_tilt(controls, log_weights)[0]
    return replace(sample, weights=scipy.special.softmax(log_weights + controls @ coefficients))
