"""Confidence intervals from sorted draws, which assume nothing about the marginal's shape.

They check the estimates that assume a smooth marginal, and replace those that fail.
"""

from typing import NamedTuple

import numpy as np

# Beside a gap the error is far from normal. So an MCSE is the smallest whose multiples cover the
# confidence intervals of both these z-scores, with a margin for a value printed on the boundary.
Z_SCORES = (2.0, 3.5)
COVERAGE_MARGIN = 1.05
# Intervals on a lattice whose widths differ by this fraction are equally wide, but for rounding.
WIDTH_TOLERANCE = 1e-6


class Interval(NamedTuple):
    """The sorted draws with indices from ``start`` up to, but not including, ``stop``."""

    start: int
    stop: int


def compute_count_mismatch(
    ranks: np.ndarray, expected_ranks: np.ndarray, multiplicity: np.ndarray
) -> np.ndarray:
    """Compare the numbers of draws in ranges of every length with those that a smooth CDF gives.

    A gap holds too few draws, and a point mass too many. The counts are nearly Poisson, so their
    square roots have a standard deviation of one half.

    Parameters
    ----------
    ranks
        Increasing ranks of some order statistics, with shape (..., point).
    expected_ranks
        The CDF at those order statistics times the number of draws, with shape (..., point).
    multiplicity
        The variance of a count over its mean, with shape (..., 1).

    Returns
    -------
    numpy.ndarray
        The largest z-score of any range, with shape (...).
    """
    scaled_ranks = np.array(np.broadcast_arrays(ranks, expected_ranks)) / multiplicity
    mismatch = np.zeros(scaled_ranks.shape[1:-1])
    for lag in 2 ** np.arange((scaled_ranks.shape[-1] - 1).bit_length()):
        observed, expected = np.sqrt(
            np.abs(scaled_ranks[..., lag:] - scaled_ranks[..., :-lag]) + 3 / 8
        )
        mismatch = np.maximum(mismatch, 2 * np.abs(observed - expected).max(axis=-1))
    return mismatch


def find_shortest_interval(sorted_draws: np.ndarray, span: int) -> Interval:
    """Find the shortest interval with over ``span`` draws; of several, the one with the most."""
    span = min(max(span, 0), len(sorted_draws) - 1)
    widths = sorted_draws[span:] - sorted_draws[: len(sorted_draws) - span]
    shortest = np.flatnonzero(widths <= widths.min() * (1 + WIDTH_TOLERANCE))
    starts = sorted_draws.searchsorted(sorted_draws[shortest], "left")
    stops = sorted_draws.searchsorted(sorted_draws[shortest + span], "right")
    best = np.argmax(stops - starts)
    return Interval(starts[best], stops[best])


def find_competing_ends(
    sorted_draws: np.ndarray, interval: Interval, z_score: float, draws_per_ess: float
) -> np.ndarray:
    """Find the intervals, no wider than ``interval``, that may hold as much probability.

    Two intervals' counts differ only by the draws in one and not the other, whose number gives the
    variance of the difference.

    Returns
    -------
    numpy.ndarray
        Their ends, with shape (competitor, 2). Those of ``interval`` are among them.
    """
    width = sorted_draws[interval.stop - 1] - sorted_draws[interval.start]
    starts = np.flatnonzero(np.diff(sorted_draws, prepend=-np.inf))
    stops = sorted_draws.searchsorted(sorted_draws[starts] + width * (1 + WIDTH_TOLERANCE), "right")
    deficits = (interval.stop - interval.start) - (stops - starts)
    unshared_counts = np.abs(starts - interval.start) + np.abs(stops - interval.stop)
    is_competing = deficits <= z_score * np.sqrt(unshared_counts * draws_per_ess)
    return sorted_draws[np.column_stack([starts, stops - 1])[is_competing]]


def compute_shortest_interval_mcse(
    sorted_draws: np.ndarray, probability: float, ess: float
) -> np.ndarray:
    """Compute the MCSEs of both ends of the shortest interval that holds ``probability``.

    They allow for the error in the interval's probability, and for any other interval, in the same
    mode or another, that the draws cannot show to be wider.
    """
    draw_count = len(sorted_draws)
    span = int(probability * draw_count)
    span_error = draw_count * np.sqrt(probability * (1 - probability) / ess)
    best = find_shortest_interval(sorted_draws, span)
    ends = sorted_draws[[best.start, best.stop - 1]]
    mcse = np.zeros(2)
    for z_score in Z_SCORES:
        # Points on a half circle, so that the two errors together have this z-score.
        for angle in np.linspace(0, np.pi, 5):
            shift = round(z_score * np.cos(angle) * span_error)
            interval = find_shortest_interval(sorted_draws, span + shift)
            competitors = find_competing_ends(
                sorted_draws, interval, z_score * np.sin(angle), draw_count / ess
            )
            mcse = np.maximum(mcse, np.abs(competitors - ends).max(axis=0) / z_score)
    return COVERAGE_MARGIN * mcse
