"""Distinguish a marginal's point masses from the draws that a sampler repeats."""

from dataclasses import dataclass
from typing import Self

import numpy as np

# Every float64 from 2**52 on is an integer, and many are just below it.
MAX_INTEGER = 2.0**48
# Rounding to float32 leaves a marginal smooth, yet makes the chains draw a few values twice.
MIN_POINT_MASS_VISITS = 3
# A quantity is discrete if at least this fraction of its distinct values recur.
MIN_DISCRETE_FRACTION = 0.02


def is_integer_valued(values: np.ndarray) -> np.ndarray:
    """Return which columns of (draw, quantity) ``values`` are integers, other than by rounding."""
    return ((values % 1 == 0) & (np.abs(values) < MAX_INTEGER)).all(axis=0)


@dataclass(frozen=True)
class Ties:
    """The equal draws of one quantity.

    Attributes
    ----------
    point_masses
        The sorted values with a point mass: those that the chains left and drew again.
    is_discrete
        Whether the quantity takes only separate values, as on a lattice.
    multiplicity
        How often a typical draw outside the point masses repeats, by rejections or by its weight.
        The variance of the number of draws in a short range is this multiple of its mean.
    """

    point_masses: np.ndarray
    is_discrete: bool
    multiplicity: float

    @classmethod
    def from_draws(cls, chains: np.ndarray, sorted_draws: np.ndarray) -> Self:
        """Find the ties in (chain, draw) ``chains``, whose weighted sample is ``sorted_draws``."""
        is_integer = bool(is_integer_valued(sorted_draws[:: 1 + len(sorted_draws) // 64]))
        if (sorted_draws[1:] > sorted_draws[:-1]).all():
            return cls(np.empty(0), is_integer, 1.0)
        is_run_start = np.diff(chains, prepend=np.nan) != 0
        visited, visit_counts = np.unique(chains[is_run_start], return_counts=True)
        recurring = visited[visit_counts > 1]
        distinct, counts = np.unique(sorted_draws, return_counts=True)
        counts = counts[~np.isin(distinct, recurring)]
        multiplicity = counts @ counts / counts.sum() if len(counts) else 1.0
        is_discrete = is_integer or len(recurring) >= MIN_DISCRETE_FRACTION * len(visited)
        return cls(visited[visit_counts >= MIN_POINT_MASS_VISITS], is_discrete, float(multiplicity))

    def has_point_mass(self, lower: float, upper: float) -> bool:
        """Return whether the closed range from ``lower`` to ``upper`` may hold a point mass."""
        return self.is_discrete or bool(
            ((self.point_masses >= lower) & (self.point_masses <= upper)).any()
        )
