"""The highest-density interval (HDI): the shortest one that holds a given probability.

A Gaussian process interpolates a few precise quantiles in each tail, and the HDI is the shortest
interval between the two curves. Where the order statistics contradict a curve, as with a second
mode, a gap or a point mass, the HDI is the shortest interval between draws.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr, ndtri

from pymc_stein.core.marginals.order_statistics import (
    compute_count_mismatch,
    compute_shortest_interval_mcse,
    find_shortest_interval,
)
from pymc_stein.core.marginals.quantiles import MIN_TAIL_DRAWS, estimate_quantiles
from pymc_stein.core.marginals.quantity_samples import QuantitySamples
from pymc_stein.core.marginals.tail_process import TailKnots, TailProcess

KNOT_COUNT = 6  # In each tail. More knots fit it better, but each costs an estimate.
KNOT_OVERHANG = 0.35  # In probits, past the innermost level that an end can have.
# The candidate fractions of the outside probability that lie in the lower tail.
LOWER_TAIL_FRACTIONS = expit(np.sinh(np.linspace(-3, 3, 301)))
QUANTITIES_PER_BATCH = 128
MAX_CHECKED_RANKS = 512
# A false alarm above the first z-score forfeits the whole gain, so it must be very rare. Above the
# second, as with a narrow gap, the ends are kept and only their MCSEs become the plain ones.
MAX_COUNT_MISMATCH = 5.75
MAX_TRUSTED_MISMATCH = 4.5


class IntervalEstimate(NamedTuple):
    """The ends of intervals and their MCSEs, each with shape (quantity, end)."""

    ends: np.ndarray
    mcse: np.ndarray


def estimate_hdi(samples: QuantitySamples, probability: float) -> np.ndarray:
    """Estimate each quantity's shortest interval that holds ``probability``.

    Returns
    -------
    numpy.ndarray
        The ends and their MCSEs, with shape (2, quantity, end).
    """
    quantity_count, draw_count = samples.sorted_values.shape
    is_varying = samples.sorted_values[:, -1] > samples.sorted_values[:, 0]
    ends = np.empty((quantity_count, 2))
    mcse = np.zeros((quantity_count, 2))
    for index, draws in enumerate(samples.sorted_values):
        interval = find_shortest_interval(draws, int(probability * draw_count))
        ends[index] = draws[[interval.start, interval.stop - 1]]
    if (1 - probability) * draw_count < 4 * MIN_TAIL_DRAWS:
        mcse[is_varying] = np.inf
        return np.array([ends, mcse])

    knots = estimate_knots(samples, probability)
    outside_levels = (1 - probability) * np.array([LOWER_TAIL_FRACTIONS, 1 - LOWER_TAIL_FRACTIONS])
    process = TailProcess(knots.probits, ndtri(outside_levels.clip(0.5 / draw_count)))
    continuous = np.flatnonzero(has_continuous_tails(samples, knots))
    mismatch = np.full(quantity_count, np.inf)
    for batch in np.array_split(continuous, 1 + quantity_count // QUANTITIES_PER_BATCH):
        mismatch[batch] = compute_tail_mismatch(samples, batch, process, knots)
        accepted = batch[mismatch[batch] < MAX_COUNT_MISMATCH]
        estimate = minimize_width(samples, accepted, process, knots)
        ends[accepted] = estimate.ends
        mcse[accepted] = estimate.mcse

    irregular = np.flatnonzero(is_varying & (mismatch > MAX_TRUSTED_MISMATCH))
    if len(irregular):
        plain_mcse = compute_plain_mcse(samples, irregular, ends[irregular], probability)
        mcse[irregular] = np.maximum(mcse[irregular], plain_mcse)
    return np.array([ends, mcse])


def estimate_knots(samples: QuantitySamples, probability: float) -> TailKnots:
    """Estimate quantiles in both tails, over the levels where an end of the HDI can lie."""
    draw_count = len(samples.resampled_indices)
    outermost = ndtri(max((MIN_TAIL_DRAWS + 0.5) / draw_count, (1 - probability) / 100))
    innermost = min(ndtri(1 - probability) + KNOT_OVERHANG, -outermost)
    probits = np.linspace(outermost, innermost, KNOT_COUNT)
    levels, indices = np.unique(ndtr([probits, -probits]), return_inverse=True)
    # The tails are checked as a whole, so a mild mismatch need not discount a knot.
    table = estimate_quantiles(samples, levels, trusted_mismatch=np.inf)
    values, mcse = table[..., indices.reshape(2, KNOT_COUNT)]
    # The extreme draw is one more knot, as uncertain as its distance from the next.
    extremes = samples.sorted_values[:, [0, -1], None]
    extreme_mcse = np.abs(values[..., :1] - extremes) + mcse[..., :1]
    return TailKnots(
        probits=np.append(ndtri(0.5 / draw_count), probits),
        values=np.dstack([extremes, values]),
        mcse=np.dstack([extreme_mcse, mcse]),
    )


def has_continuous_tails(samples: QuantitySamples, knots: TailKnots) -> np.ndarray:
    """Return which quantities have distinct knots with finite errors, and no point mass there."""
    is_resolved = np.isfinite(knots.mcse).all(axis=(1, 2)) & (knots.spans > 0).all(axis=(1, 2))
    has_point_mass = [
        ties.has_point_mass(-np.inf, lower) or ties.has_point_mass(upper, np.inf)
        for ties, (lower, upper) in zip(samples.ties, knots.values[..., -1], strict=True)
    ]
    return is_resolved & ~np.array(has_point_mass)


def compute_tail_mismatch(
    samples: QuantitySamples, batch: np.ndarray, process: TailProcess, knots: TailKnots
) -> np.ndarray:
    """Compute how far the tails' draws are from their fitted spacing, as (quantity,) z-scores."""
    draw_count = len(samples.resampled_indices)
    first, last = draw_count * ndtr(knots.probits[[1, -1]])
    ranks = np.unique(np.linspace(first, last, MAX_CHECKED_RANKS).astype(int))
    probits = np.linspace(knots.probits[0], knots.probits[-1] + KNOT_OVERHANG, 128)
    curves = process.predict_mean(knots.select(batch), probits)
    expected_ranks = np.empty((len(batch), 2, len(ranks)))
    for row, column in enumerate(batch):
        for tail, sign in enumerate((1, -1)):
            draws = sign * samples.sorted_values[column, ::sign][ranks]
            curve = np.maximum.accumulate(sign * curves[row, tail])
            expected_ranks[row, tail] = draw_count * ndtr(np.interp(draws, curve, probits))
    multiplicity = np.array([samples.ties[column].multiplicity for column in batch])
    mismatch = compute_count_mismatch(ranks, expected_ranks, multiplicity[:, None, None])
    return mismatch.max(axis=1)


def minimize_width(
    samples: QuantitySamples, batch: np.ndarray, process: TailProcess, knots: TailKnots
) -> IntervalEstimate:
    """Find the shortest interval between the mean curves, and its MCSE from sampled curves."""
    curves = process.sample_curves(knots.select(batch))
    shortest = (curves[:, :, 1] - curves[:, :, 0]).argmin(axis=-1)
    all_ends = np.take_along_axis(curves, shortest[..., None, None], axis=-1)[..., 0]
    ends = all_ends[0].clip(samples.sorted_values[batch, :1], samples.sorted_values[batch, -1:])
    return IntervalEstimate(ends, np.hypot.reduce(all_ends[1:] - ends) / np.sqrt(len(curves) - 1))


def compute_plain_mcse(
    samples: QuantitySamples, column_indices: np.ndarray, ends: np.ndarray, probability: float
) -> np.ndarray:
    """Compute the (quantity, end) MCSEs of the shortest intervals between draws, near ``ends``."""
    lower = np.nextafter(ends[:, 0], -np.inf)
    upper = ends[:, 1]
    lower_ess = samples.compute_event_ess(column_indices, lower)
    upper_ess = samples.compute_event_ess(column_indices, upper)
    ess = np.minimum(lower_ess, upper_ess)
    # This error includes what the ESS does not: the masses of separate modes, and divergences.
    coverage = samples.estimate_probabilities(column_indices, upper, lower)
    variance = np.maximum(coverage.value * (1 - coverage.value), probability * (1 - probability))
    ess = np.clip(variance / np.maximum(coverage.mcse**2, np.finfo(float).eps), 1, ess)
    return np.array(
        [
            compute_shortest_interval_mcse(samples.sorted_values[index], probability, column_ess)
            for index, column_ess in zip(column_indices, ess, strict=True)
        ]
    )
