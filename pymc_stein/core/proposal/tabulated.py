"""Tabulate each coordinate's density, given a few earlier coordinates, on a grid.

The score of such a density is linear in its parameters, so one regression fits it. That captures
skewness, heavy tails and rings, which a shift and a scale cannot. Throughout, ``u`` and ``score``
have shape (draw, coordinate), and are approximately standardized.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

DEGREE = 7
INTERACTION_DEGREE = 3
MAX_PARENTS = 2
MAX_DIM_FOR_PARENTS = 200
KNOT_COUNT = 384
KNOT_COUNT_WITH_PARENTS = 48  # Smaller, because each draw then has its own table.
# A parent must explain this fraction of a variance, and this multiple of what noise would explain.
MIN_EXPLAINED_FRACTION = 0.02
MIN_SIGNAL_TO_NOISE = 30
GRID_MARGIN = 1.5  # The distance by which the grid extends beyond the draws.
TRIMMED_FRACTION = 0.001  # The fraction of the draws in each tail that the fit excludes.
MIN_TAIL_DECAY_RATE = 0.5
RIDGE = 1e-4


@dataclass(frozen=True)
class TabulatedConditional:
    """The conditional density of one coordinate, whose log is linear between knots.

    Attributes
    ----------
    parent_indices
        The coordinates on which the density depends, with shape (parent,).
    grid
        The increasing knots, with shape (knot,). The density is zero outside them.
    logp_table
        The coefficient of each of ``build_parent_features`` in the unnormalized log density, with
        shape (feature, knot).
    """

    parent_indices: np.ndarray
    grid: np.ndarray
    logp_table: np.ndarray

    @classmethod
    def from_scores(
        cls, u: np.ndarray, score: np.ndarray, coordinate: int, parent_indices: np.ndarray
    ) -> Self:
        """Regress the score of ``coordinate`` on Legendre polynomials, and integrate the fit."""
        sorted_values = np.sort(u[:, coordinate])
        trimmed_count = int(TRIMMED_FRACTION * len(u))
        low = sorted_values[trimmed_count]
        high = sorted_values[-1 - trimmed_count]
        fit_indices = np.flatnonzero((u[:, coordinate] >= low) & (u[:, coordinate] <= high))
        x = u[fit_indices, coordinate]
        parent_features = build_parent_features(u, parent_indices)[fit_indices]

        # The knots are uniform in arcsinh(x / 2), and so sparser in the tails.
        knot_count = KNOT_COUNT_WITH_PARENTS if len(parent_indices) else KNOT_COUNT
        start, stop = np.arcsinh(
            [(sorted_values[0] - GRID_MARGIN) / 2, (sorted_values[-1] + GRID_MARGIN) / 2]
        )
        grid = 2 * np.sinh(np.linspace(start, stop, knot_count))

        def evaluate_basis(values: np.ndarray) -> np.ndarray:
            rescaled = (2 * values.clip(low, high) - low - high) / (high - low)
            return np.polynomial.legendre.legvander(rescaled, DEGREE)

        basis = evaluate_basis(x)
        interactions = parent_features[:, 1:, None] * basis[:, None, : INTERACTION_DEGREE + 1]
        design = np.hstack([basis, interactions.reshape(len(x), -1)])
        gram = design.T @ design + RIDGE * len(x) * np.eye(design.shape[1]) / 100
        # The target is the difference from a standard Gaussian's score, which is -x.
        coefficients = np.linalg.solve(gram, design.T @ (score[fit_indices, coordinate] + x))

        knot_basis = evaluate_basis(grid).T
        interaction_coefficients = coefficients[DEGREE + 1 :].reshape(-1, INTERACTION_DEGREE + 1)
        interaction_scores = interaction_coefficients @ knot_basis[: INTERACTION_DEGREE + 1]
        main_score = coefficients[: DEGREE + 1] @ knot_basis - grid.clip(low, high)
        # Beyond the draws, the density decays exponentially.
        main_score = np.select(
            [grid < low, grid > high],
            [main_score.clip(MIN_TAIL_DECAY_RATE), main_score.clip(max=-MIN_TAIL_DECAY_RATE)],
            main_score,
        )
        score_table = np.vstack([main_score, interaction_scores])
        logp_table = scipy.integrate.cumulative_trapezoid(score_table, grid, initial=0)
        return cls(parent_indices, grid, logp_table)

    def compute_tables(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the normalized log density and the CDF at the knots, given the parents in ``u``.

        Both have shape (draw, knot), or (1, knot) if there are no parents.
        """
        if len(self.parent_indices):
            logp = build_parent_features(u, self.parent_indices) @ self.logp_table
        else:
            logp = self.logp_table.copy()
        logp -= logp.max(axis=1, keepdims=True)
        # A cell's mass is width × max density × (1 − exp(−|Δ|)) / |Δ|, for a log increment Δ.
        increments = np.diff(logp)
        max_density = np.exp(np.maximum(logp[:, 1:], logp[:, :-1]))
        masses = max_density * scipy.special.exprel(-np.abs(increments)) * np.diff(self.grid)
        masses = masses.cumsum(axis=1)
        total_mass = masses[:, -1:]
        return logp - np.log(total_mass), np.pad(masses / total_mass, [(0, 0), (1, 0)])

    def compute_logp(self, u: np.ndarray, coordinate: int) -> np.ndarray:
        """Compute the (draw,) log density of ``u[:, coordinate]`` given its parents."""
        x = u[:, coordinate]
        knot_logp, _ = self.compute_tables(u)
        cell = (self.grid.searchsorted(x) - 1).clip(0, len(self.grid) - 2)
        fraction = (x - self.grid[cell]) / np.diff(self.grid)[cell]
        left_logp, right_logp = get_cell_endpoints(knot_logp, cell)
        is_on_grid = (fraction >= 0) & (fraction <= 1)
        return np.where(is_on_grid, left_logp + fraction * (right_logp - left_logp), -np.inf)

    def compute_quantile(self, u: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the quantiles at (draw,) ``levels`` given the parents, and their log density."""
        knot_logp, knot_cdf = self.compute_tables(u)
        if len(knot_cdf) == 1:
            knots_below = knot_cdf[0].searchsorted(levels)
        else:
            knots_below = (knot_cdf < levels[:, None]).sum(axis=1)
        cell = (knots_below - 1).clip(0, len(self.grid) - 2)
        left_logp, right_logp = get_cell_endpoints(knot_logp, cell)
        left_cdf, right_cdf = get_cell_endpoints(knot_cdf, cell)
        increment = np.where(right_logp == left_logp, 1e-300, right_logp - left_logp).clip(max=700)
        mass_fraction = (levels - left_cdf) / (right_cdf - left_cdf)
        fraction = np.log1p(mass_fraction * np.expm1(increment)) / increment
        quantiles = self.grid[cell] + fraction * np.diff(self.grid)[cell]
        return quantiles, left_logp + fraction * increment


def get_cell_endpoints(table: np.ndarray, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of a (draw or 1, knot) ``table`` at both ends of each draw's ``cell``."""
    rows = np.arange(len(table))
    return table[rows, cell], table[rows, cell + 1]


def build_parent_features(u: np.ndarray, parent_indices: np.ndarray) -> np.ndarray:
    """Build the (draw, feature) matrix of 1, ``t`` and ``t² − 1`` for each clipped parent ``t``."""
    t = u[:, parent_indices].clip(-4, 4)
    return np.column_stack([np.ones(len(u)), t, t**2 - 1])


def fit_conditionals(u: np.ndarray, score: np.ndarray) -> list[TabulatedConditional]:
    """Fit each coordinate's density given its parents.

    The parents are the earlier coordinates whose values or squares correlate most with its own.
    """
    dim = u.shape[1]
    dependence = np.zeros((dim, 0))
    if 0 < dim <= MAX_DIM_FOR_PARENTS:
        clipped = u.clip(-4, 4)
        r_squared = np.corrcoef(np.hstack([clipped, clipped**2]).T) ** 2
        r_squared[r_squared < MIN_SIGNAL_TO_NOISE / len(u)] = 0
        dependence = r_squared.reshape(2, dim, 2, dim).sum(axis=(0, 2))
    conditionals = []
    for coordinate, explained in enumerate(dependence):
        candidates = np.argsort(-explained[:coordinate])[:MAX_PARENTS]
        parent_indices = candidates[explained[candidates] > MIN_EXPLAINED_FRACTION]
        conditionals.append(TabulatedConditional.from_scores(u, score, coordinate, parent_indices))
    return conditionals
