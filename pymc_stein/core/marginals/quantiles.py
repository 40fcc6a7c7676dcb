"""Quantiles, from control-variate estimates of the CDF.

Each round estimates the CDF at one threshold near the quantile, and moves from there to the
requested level. On a smooth marginal it moves along a fitted slope, which resolves less than the
spacing of the draws. Where the order statistics contradict that slope, as beside a gap or a point
mass, it moves by counting draws, and the quantile is a drawn value.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_stein.core.marginals.order_statistics import (
    COVERAGE_MARGIN,
    Z_SCORES,
    compute_count_mismatch,
)
from pymc_stein.core.marginals.quantity_samples import QuantitySamples

# In probits. A wider window gives a slope with less noise and more bias.
MIN_HALF_WINDOW = 0.3
MAX_HALF_WINDOW = 3.0
MAX_ITERATIONS = 4
# A second round doubles the time, and removes the slope's error, which caps the gain near 200.
MAX_REFINED_QUANTILES = 60
MIN_TAIL_DRAWS = 2  # With fewer draws beyond a quantile, nothing bounds it.
# A tail expected to hold this many effective draws is empty in 0.25% of runs.
MIN_RESOLVED_TAIL_ESS = 6
CHECKED_RANK_COUNT = 17
# Above the first z-score a quantile is replaced by a draw. Above the second, only its MCSE is.
MAX_COUNT_MISMATCH = 5.0
MAX_TRUSTED_MISMATCH = 3.75


@dataclass(frozen=True)
class CdfPoints:
    """One estimate of the CDF for each requested quantile. Each field has shape (entry,).

    Attributes
    ----------
    column
        The index of the quantity.
    level
        The requested level.
    threshold, rank
        A value between two distinct draws, and the number of draws below it.
    cdf, mcse
        The estimated probability of a value below ``threshold``, and its error.
    """

    column: np.ndarray
    level: np.ndarray
    threshold: np.ndarray
    rank: np.ndarray
    cdf: np.ndarray
    mcse: np.ndarray

    def select(self, mask: np.ndarray) -> "CdfPoints":
        """Return the entries in ``mask``."""
        return CdfPoints(*(field[mask] for field in vars(self).values()))


class QuantileUpdate(NamedTuple):
    """The result of one round. Each field has shape (entry,).

    Another round, at the ``rank`` of ``value``, is required where ``is_far``, and would reduce the
    error where ``is_improvable``.
    """

    value: np.ndarray
    mcse: np.ndarray
    rank: np.ndarray
    is_far: np.ndarray
    is_improvable: np.ndarray


def estimate_quantiles(
    samples: QuantitySamples, levels: np.ndarray, *, trusted_mismatch: float = MAX_TRUSTED_MISMATCH
) -> np.ndarray:
    """Estimate each quantity's quantiles at the increasing ``levels``.

    Where the check's z-score exceeds ``trusted_mismatch``, the MCSE is the order statistics' own.

    Returns
    -------
    numpy.ndarray
        The values and their MCSEs, with shape (2, quantity, level).
    """
    quantity_count, draw_count = samples.sorted_values.shape
    column = np.repeat(np.arange(quantity_count), len(levels))
    level = np.tile(levels, quantity_count)
    minimum = samples.sorted_values[column, 0]
    maximum = samples.sorted_values[column, -1]
    value = minimum.astype(float)
    mcse = np.zeros(len(level))

    target_rank = level * draw_count
    active = np.flatnonzero(maximum > minimum)
    for round_index in range(MAX_ITERATIONS):
        if not len(active):
            break
        points = estimate_cdf(samples, column[active], level[active], target_rank[active])
        update = invert_cdf(samples, points, trusted_mismatch)
        value[active] = update.value.clip(minimum[active], maximum[active])
        mcse[active] = update.mcse
        target_rank[active] = update.rank
        may_refine = round_index == 0 and len(level) <= MAX_REFINED_QUANTILES
        active = active[update.is_far | (update.is_improvable & may_refine)]

    may_vary = (maximum > minimum) | samples.metadata.is_event[column]
    mcse[may_vary & (np.minimum(level, 1 - level) * draw_count < MIN_TAIL_DRAWS)] = np.inf
    table = np.array([value, mcse]).reshape(2, quantity_count, -1)
    values, errors = table
    for index in np.flatnonzero((np.diff(values) < 0).any(axis=1)):
        values[index] = resolve_crossings(values[index], errors[index])
    return table


def find_boundary_ranks(
    samples: QuantitySamples, column: np.ndarray, target_rank: np.ndarray
) -> np.ndarray:
    """Find the rank nearest each ``target_rank`` that separates two distinct draws."""
    draw_count = len(samples.resampled_indices)
    draw = samples.get_empirical_quantiles(column, target_rank / draw_count)
    below_count = samples.count_draws(column, draw, "left")
    inclusive_count = samples.count_draws(column, draw, "right")
    is_below_nearer = (below_count > 0) & (
        np.ceil(target_rank - 1e-6) - below_count < inclusive_count - target_rank
    )
    return np.where(is_below_nearer | (inclusive_count == draw_count), below_count, inclusive_count)


def estimate_cdf(
    samples: QuantitySamples, column: np.ndarray, level: np.ndarray, target_rank: np.ndarray
) -> CdfPoints:
    """Estimate the CDF of each ``column`` between the distinct draws nearest ``target_rank``."""
    rank = find_boundary_ranks(samples, column, target_rank)
    previous = samples.sorted_values[column, rank - 1]
    following = samples.sorted_values[column, rank]
    # Halfway, so that no rounding puts a draw on the wrong side.
    midpoint = (previous + following) / 2
    threshold = np.where(midpoint < following, midpoint, previous)
    estimate = samples.estimate_probabilities(column, threshold)
    min_probability = 0.5 / len(samples.resampled_indices)
    cdf = estimate.value.clip(min_probability, 1 - min_probability)
    return CdfPoints(column, level, threshold, rank, cdf, estimate.mcse)


def invert_cdf(
    samples: QuantitySamples, points: CdfPoints, trusted_mismatch: float
) -> QuantileUpdate:
    """Move from each threshold to its quantile: along the slope if it passes the check."""
    update, slope = extrapolate_slope(samples, points)
    mismatch = compute_slope_mismatch(samples, points, slope)
    is_suspect = mismatch > min(trusted_mismatch, MAX_COUNT_MISMATCH)
    if not is_suspect.any():
        return update
    fallback = select_order_statistic(samples, points.select(is_suspect))
    update.mcse[is_suspect] = np.maximum(update.mcse[is_suspect], fallback.mcse)
    is_rejected = mismatch > MAX_COUNT_MISMATCH
    for field, replacement in zip(update, fallback, strict=True):
        field[is_rejected] = replacement[is_rejected[is_suspect]]
    return update


def extrapolate_slope(
    samples: QuantitySamples, points: CdfPoints
) -> tuple[QuantileUpdate, np.ndarray]:
    """Take the quantile function to be linear in probits, and return the update and the slope."""
    draw_count = len(samples.resampled_indices)
    # The window is centered on the draw just below the threshold.
    center = samples.sorted_values[points.column, points.rank - 1]
    empirical_probit = ndtri((points.rank - 0.5) / draw_count)
    probit = ndtri(points.cdf)
    probit_mcse = points.mcse * np.sqrt(2 * np.pi) * np.exp(probit**2 / 2)
    distance = ndtri(points.level) - probit

    def get_draw_at(offset: np.ndarray) -> np.ndarray:
        return samples.get_empirical_quantiles(points.column, ndtr(empirical_probit + offset))

    half_window = np.clip(2 * probit_mcse, MIN_HALF_WINDOW, MAX_HALF_WINDOW)
    lower_slope = np.abs(center - get_draw_at(-half_window)) / half_window
    upper_slope = np.abs(get_draw_at(half_window) - center) / half_window
    slope = (upper_slope + lower_slope) / 2
    asymmetry = np.abs(upper_slope - lower_slope) / 2
    window_mass = ndtr(empirical_probit + half_window) - ndtr(empirical_probit - half_window)

    cdf_error = probit_mcse * (slope + asymmetry * np.minimum(2 * probit_mcse / half_window, 1))
    slope_noise = slope * np.sqrt(2 / (draw_count * window_mass))
    slope_bias = asymmetry * (0.3 + np.abs(distance) / half_window)
    slope_error = np.abs(distance) * np.hypot(slope_noise, slope_bias)
    # A heavy tail on one side inflates the slope, which must not extend a step on the other.
    value = np.clip(
        points.threshold + distance * slope,
        get_draw_at(distance - MIN_HALF_WINDOW),
        get_draw_at(distance + MIN_HALF_WINDOW),
    )
    update = QuantileUpdate(
        value=value,
        mcse=np.hypot(cdf_error, slope_error),
        rank=samples.count_draws(points.column, value, "right").astype(float),
        is_far=np.abs(distance) > half_window,
        is_improvable=slope_error > cdf_error / 2,
    )
    return update, slope


def compute_slope_mismatch(
    samples: QuantitySamples, points: CdfPoints, slope: np.ndarray
) -> np.ndarray:
    """Check ``slope`` on the draws from each threshold to the ends of its confidence interval.

    Returns the (entry,) z-scores of their spacing, which are infinite at a point mass.
    """
    draw_count = len(samples.resampled_indices)
    ties = [samples.ties[index] for index in points.column]
    multiplicity = np.array([tie.multiplicity for tie in ties])
    level = correct_level(points, draw_count)
    margin = compute_level_margin(points, draw_count / multiplicity, max(Z_SCORES))
    first = np.minimum(draw_count * (level - margin), points.rank - 1)
    last = np.maximum(draw_count * (level + margin), points.rank)
    ranks = np.linspace(first, last, CHECKED_RANK_COUNT, axis=1)
    ranks = ranks.round().astype(int).clip(0, draw_count - 1)
    draws = samples.sorted_values[points.column[:, None], ranks]

    offsets = (draws - points.threshold[:, None]) / np.where(slope > 0, slope, np.inf)[:, None]
    expected_ranks = draw_count * ndtr(ndtri(points.cdf)[:, None] + offsets)
    mismatch = compute_count_mismatch(ranks, expected_ranks, multiplicity[:, None])
    has_point_mass = [
        tie.has_point_mass(row[0], row[-1]) for tie, row in zip(ties, draws, strict=True)
    ]
    return np.where(has_point_mass, np.inf, mismatch)


def select_order_statistic(samples: QuantitySamples, points: CdfPoints) -> QuantileUpdate:
    """Take the draw at the corrected level, with an MCSE from its confidence interval."""
    draw_count = len(samples.resampled_indices)
    ess = samples.compute_event_ess(points.column, points.threshold)
    level = correct_level(points, draw_count)
    value = samples.get_empirical_quantiles(points.column, level)
    mcse = np.zeros(len(value))
    for z_score in Z_SCORES:
        margin = compute_level_margin(points, ess, z_score)
        lower = samples.get_empirical_quantiles(points.column, level - margin)
        upper = samples.get_empirical_quantiles(points.column, level + margin)
        mcse = np.maximum(mcse, np.maximum(upper - value, value - lower) / z_score)

    # In a tail with so few draws, the quantile may be a value that was never drawn.
    rank = points.rank
    spacing = (
        samples.sorted_values[points.column, rank] - samples.sorted_values[points.column, rank - 1]
    )
    is_unresolved = np.minimum(points.level, 1 - points.level) * ess < MIN_RESOLVED_TAIL_ESS
    mcse = np.maximum(mcse, np.where(is_unresolved, spacing, 0) / min(Z_SCORES))

    has_nearer_threshold = find_boundary_ranks(samples, points.column, level * draw_count) != rank
    count_variance = np.abs(points.level - points.cdf) / ess
    is_far = has_nearer_threshold & (count_variance > points.mcse**2 + (2 / ess) ** 2)
    return QuantileUpdate(
        value=value,
        mcse=COVERAGE_MARGIN * mcse,
        rank=level * draw_count,
        is_far=is_far,
        is_improvable=np.zeros_like(is_far),
    )


def compute_tail_ratio(points: CdfPoints) -> np.ndarray:
    """Compute the probability beyond each quantile over that beyond its threshold, at most 1."""
    return np.minimum(points.level / points.cdf, (1 - points.level) / (1 - points.cdf))


def correct_level(points: CdfPoints, draw_count: int) -> np.ndarray:
    """Compute the fraction of the draws below each quantile.

    The draws on each side of the threshold are weighted to have that side's estimated probability.
    """
    fraction = points.rank / draw_count
    ratio = compute_tail_ratio(points)
    return np.where(points.level < points.cdf, fraction * ratio, 1 - (1 - fraction) * ratio)


def compute_level_margin(points: CdfPoints, ess: np.ndarray, z_score: float) -> np.ndarray:
    """Compute the half-width, at ``z_score``, of the confidence interval of the corrected level.

    Its variance is that of the CDF, plus the binomial one of the draws between the threshold and
    the quantile, plus a term that keeps the interval valid when there are few such draws.
    """
    ratio = compute_tail_ratio(points)
    count_variance = ratio * np.abs(points.level - points.cdf) / ess
    variance = (ratio * points.mcse) ** 2 + count_variance + (z_score / ess) ** 2 / 2
    return np.minimum(z_score * np.sqrt(variance), 1)


def resolve_crossings(values: np.ndarray, mcse: np.ndarray) -> np.ndarray:
    """Make one quantity's quantiles non-decreasing, by clipping each to the more precise ones.

    An average of two that cross could lie in a gap, or between the values of a lattice.
    """
    resolved = np.full(len(values), np.nan)
    for index in np.argsort(mcse, kind="stable"):
        lower = np.fmax.reduce(resolved[:index], initial=-np.inf)
        upper = np.fmin.reduce(resolved[index:], initial=np.inf)
        resolved[index] = np.clip(values[index], lower, upper)
    return resolved
