"""Estimate tail indices, which determine the moments that a quantity has."""

from itertools import product

import numpy as np
import scipy
from numpy.polynomial import Polynomial

from pymc_stein.core.draws import Draws
from pymc_stein.runtime.slicing import FlatView, find_median_pair, subsample_evenly

QUANTILE_BIN_COUNT = 8
TAIL_FRACTION = 0.02  # A larger fraction has less noise, but includes more of the bulk.
MIN_TAIL_DRAWS = 10
SLOPE_DRAW_COUNT = 40  # The most extreme draws. Those on one side give the local tail index.
MIN_SLOPE_DRAWS = 12  # An unrelated coordinate is monotone over this many with probability 4e-9.
MAX_SLOPE_NOISE = 0.03  # The sd of the local indices about their trend, over their mean.
# The local index is extrapolated to this tail probability, or to 1 / e of the draws' if less.
EXTRAPOLATED_PROBABILITY = 1.5e-4
MIN_SCORE_INDEX = 2.15  # Above 2, so that Student's t with 2 degrees of freedom falls below it.
MAX_POWER_LAW_GROWTH = 1.1  # Of the local index, when extrapolated. A lognormal's is about 1.4.
SHAPE_FRACTION = 0.1  # A Pareto shape needs more draws than Hill's estimate does.
MAX_ROOT_SHAPE = 0.3  # An index of 2 gives 1/4, and this bound includes one standard error.
MAX_WEIGHT_SHAPE = 0.5  # From this Pareto shape on, the variance is infinite.


def count_tail_draws(sample_count: int) -> int:
    """Return the number of extreme draws from which to estimate a tail index."""
    return max(int(TAIL_FRACTION * sample_count), min(MIN_TAIL_DRAWS, sample_count // 10), 1)


def estimate_tail_indices(values: np.ndarray, tail_count: int) -> np.ndarray:
    """Compute Hill's estimate of ν in ``P(|v − median| > t) ∝ t^-ν`` for each column.

    It uses the ``tail_count`` most extreme of the (draw, column) ``values``. It underestimates the
    index of a tail that steepens beyond them: a Gaussian gives about 8.
    """
    offsets = np.array(values.T, order="C")
    offsets -= find_median_pair(offsets).mean(axis=0)[:, None]
    np.abs(offsets, out=offsets).partition(-tail_count - 1, axis=1)
    extremes = offsets[:, -tail_count - 1 :]
    with np.errstate(divide="ignore", invalid="ignore"):
        indices = 1 / np.log(extremes[:, 1:] / extremes[:, :1]).mean(axis=1)
    # A quantity that is mostly constant, like a rare event, has no tail to measure.
    return np.where(extremes[:, 0] > 0, indices, np.inf)


def has_infinite_variance(
    values: np.ndarray, draws: Draws, is_probability: np.ndarray | bool = False
) -> np.ndarray:
    """Return whether each column of (draw, column) ``values`` has a tail index of 2 or less.

    The scores decide where they give the index, and the draws alone do elsewhere. A small
    probability spans orders of magnitude too, so for the columns in the mask ``is_probability``
    only a power law in the scores counts.
    """
    indices = estimate_tail_indices(values, count_tail_draws(len(values)))
    is_probability = np.broadcast_to(is_probability, indices.shape)
    is_infinite = np.zeros(len(indices), bool)
    for column in np.flatnonzero(indices < 3):
        offsets = values[:, column] - find_median_pair(values[:, column].copy()).mean()
        index = None
        # Weighted draws do not follow the scores.
        if draws.weights is None:
            max_growth = MAX_POWER_LAW_GROWTH if is_probability[column] else np.inf
            index = estimate_tail_index_from_score(offsets, draws, max_growth=max_growth)
        if index is not None:
            is_infinite[column] = index < MIN_SCORE_INDEX
        elif not is_probability[column]:
            is_infinite[column] = is_heavy_tailed(values[:, column], indices[column])
    return is_infinite


def is_heavy_tailed(values: np.ndarray, index: float) -> bool:
    """Return whether (draw,) ``values``, with Hill's estimate ``index``, lack a variance."""
    tail_count = count_tail_draws(len(values))
    if index >= 2 * (1 - 2 / np.sqrt(tail_count)):
        return False
    # A small distant mode resembles a heavy tail, except at the most extreme draws.
    if estimate_tail_indices(values[:, None], max(tail_count // 4, 1))[0] >= 2.5:
        return False
    offsets = np.abs(values - np.median(values))
    # A point mass, as in max(x, 0), masks the start of the tail, so test without it.
    remaining = values[offsets > 0]
    if len(remaining) < len(values) / 2:
        indices = estimate_tail_indices(remaining[:, None], count_tail_draws(len(remaining)))
        return is_heavy_tailed(remaining, indices[0])
    # Unlike Hill's estimate, the shape distinguishes a squared exponential from a power law.
    shape_count = max(int(SHAPE_FRACTION * len(values)), tail_count)
    shape = estimate_pareto_shape(np.sqrt(offsets), shape_count)
    return bool(shape + 1 / np.sqrt(shape_count) > MAX_ROOT_SHAPE)


def estimate_pareto_shape(values: np.ndarray, tail_count: int) -> float:
    """Estimate the generalized Pareto shape of the ``tail_count`` largest (draw,) ``values``.

    The shape is the reciprocal of the tail index, and 0 for an exponential tail. This is Hosking
    and Wallis's estimate from L-moments, which does not depend on location or scale.
    """
    largest = np.sort(np.partition(values, -tail_count - 1)[-tail_count - 1 :])
    tail = largest[largest > largest[0]]
    if len(tail) < 2:
        return -np.inf
    # On a lattice, the tail starts half a step below its smallest value.
    excesses = tail - (largest[0] + tail[0]) / 2
    l_scale = np.linspace(-1, 1, len(tail)) @ (tail - tail[0]) / len(tail)
    return float(2 - excesses.mean() / l_scale) if l_scale > 0 else -np.inf


def has_heavy_weights(draws: Draws) -> bool:
    """Return whether the importance weights of ``draws`` show no finite variance.

    Where the scores do not give the tail index, the test is that of Pareto smoothed importance
    sampling (Vehtari et al., 2024).
    """
    if draws.weights is None:
        return False
    weights = draws.weights.ravel()
    positive_weights = weights[weights > 0]
    tail_count = int(min(len(positive_weights) / 5, 3 * np.sqrt(len(positive_weights))))
    if tail_count < MIN_TAIL_DRAWS:
        return False
    # The scores are the posterior's. The draws' density is that over the weight, which adds 1.
    index = estimate_tail_index_from_score(weights, draws, index_shift=1)
    if index is not None:
        return index < MIN_SCORE_INDEX
    return estimate_pareto_shape(positive_weights, tail_count) > MAX_WEIGHT_SHAPE


def estimate_tail_index_from_score(
    signed_offsets: np.ndarray, draws: Draws, index_shift: float = 0, max_growth: float = np.inf
) -> float | None:
    """Return the tail index of a function of one coordinate, with far less noise than Hill's.

    With ``w = log |offset|``, the local index is ``-d log p(w) / dw = -x′ score − x″ / x′``, plus
    ``index_shift``. It levels off under a power law and keeps rising under a lighter tail, so it is
    extrapolated past the draws. It is ``None`` unless the extreme draws agree on its trend, and
    the extrapolation raises it by a factor of at most ``max_growth``.
    """
    sample_count = len(signed_offsets)
    if sample_count < 4 * SLOPE_DRAW_COUNT:
        return None
    offsets = np.abs(signed_offsets)
    upper_quartile = np.partition(offsets, -sample_count // 4)[-sample_count // 4]
    outer_indices = np.flatnonzero(offsets >= upper_quartile)
    _, distinct_indices = np.unique(offsets[outer_indices], return_index=True)
    draw_indices = outer_indices[distinct_indices[-SLOPE_DRAW_COUNT:]]
    if len(draw_indices) < SLOPE_DRAW_COUNT or offsets[draw_indices[0]] <= 0:
        return None
    x, score = draws.take_rows(draw_indices).flat_arrays
    # A ratio's tails differ in sign, and a square's lie at both ends of its coordinate.
    is_positive = signed_offsets[draw_indices, None] > 0
    is_above = x > np.median(subsample_evenly(FlatView(draws.x), SLOPE_DRAW_COUNT), axis=0)
    reference_offset = offsets[draw_indices[-SLOPE_DRAW_COUNT // 4]]
    probability = np.count_nonzero(offsets >= reference_offset) / sample_count
    depth = max(np.log(probability / EXTRAPOLATED_PROBABILITY), 1)
    indices = []
    for sign_mask, side_mask in product((is_positive, ~is_positive), (is_above, ~is_above)):
        in_tail = sign_mask & side_mask
        for coordinate in find_monotone_columns(x, in_tail):
            tail = in_tail[:, coordinate]
            log_offsets = np.log(offsets[draw_indices[tail]])
            index = extrapolate_index(
                log_offsets,
                x[tail, coordinate],
                score[tail, coordinate],
                depth,
                index_shift,
                max_growth,
            )
            # A light tail does not exclude a heavier one on another side.
            if index is not None and (tail[-1] or index < MIN_SCORE_INDEX):
                indices.append(index)
    return min(indices, default=None)


def find_monotone_columns(x: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the columns of (draw, column) ``x`` whose entries in ``mask`` form a monotone tail."""
    masked = np.where(mask, x, np.nan)
    is_rising = ~(masked < np.fmax.accumulate(masked)).any(axis=0)
    is_falling = ~(masked > np.fmin.accumulate(masked)).any(axis=0)
    return np.flatnonzero((is_rising | is_falling) & (mask.sum(axis=0) >= MIN_SLOPE_DRAWS))


def extrapolate_index(
    log_offsets: np.ndarray,
    x: np.ndarray,
    score: np.ndarray,
    depth: float,
    index_shift: float,
    max_growth: float,
) -> float | None:
    """Return the local tail index where the log tail probability is ``depth`` below the draws'.

    The arrays are (draw,), by ascending ``log_offsets``. Noisy local indices give ``None``, and so
    do those that grow by more than the factor ``max_growth``.
    """
    # An isolated extreme draw would dominate the fits.
    log_offsets = log_offsets[:-1]
    x = x[:-1]
    score = score[:-1]
    position, _ = Polynomial.fit(log_offsets, x, 5, full=True)
    slope = position.deriv()(log_offsets)
    if not slope.all():
        return None
    indices = index_shift - slope * score - position.deriv(2)(log_offsets) / slope
    trend, _ = Polynomial.fit(log_offsets, indices, 2, full=True)
    if not (indices - trend(log_offsets)).std() < MAX_SLOPE_NOISE * indices.mean():
        return None
    outer = slice(len(indices) // 2, None)
    line, _ = Polynomial.fit(log_offsets[outer], indices[outer], 1, full=True)
    center = log_offsets[outer].mean()
    # The log tail probability falls by the integral of the index along this line.
    index = float(np.sqrt(max(line(center) ** 2 + 2 * line.deriv()(center) * depth, 0)))
    return None if index / max_growth > abs(line(center)) else index


def rank_normalize(values: np.ndarray) -> np.ndarray:
    """Map (draw,) ``values`` to the normal quantiles of their ranks, with ties averaged."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return scipy.special.ndtri((counts.cumsum() - counts / 2) / len(values))[inverse]


def find_cut_points(conditioned: np.ndarray, max_count: int) -> list[tuple[int, float]]:
    """Find up to ``max_count`` pairs of a coordinate and a threshold at one of its quantiles.

    ``conditioned`` has shape (draw, coordinate). The thresholds are drawn values, so they separate
    the frequent values of a discrete coordinate.
    """
    levels = np.linspace(0, 1, QUANTILE_BIN_COUNT + 1)[1:-1]
    cut_points = [
        (coordinate, threshold)
        for coordinate, values in enumerate(conditioned.T[:max_count])
        for threshold in np.unique(np.quantile(values, levels, method="lower"))
        if threshold < values.max()
    ]
    return cut_points[:max_count]
