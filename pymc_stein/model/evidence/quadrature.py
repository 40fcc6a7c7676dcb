"""Integrate a prior over the range of a chain of transforms, using its CDF."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm
import scipy
from pytensor.graph import Variable

from pymc_stein.model.evidence.priors import ELEMENTWISE_TRANSFORMS, Prior, Values

# The initial grid is uniform in asinh(position), up to this value.
GRID_LIMIT = 40.0
REFINEMENT_COUNT = 6
MIN_POINTS_PER_REFINEMENT = 100
MAX_POINTS_PER_REFINEMENT = 2000
MAX_VALUES_PER_REFINEMENT = 200_000


class LogMass(NamedTuple):
    """The logarithm of a probability, and the error of that logarithm."""

    value: float
    error: float


class Quadrature:
    """Integrates independent elements under monotone transforms, and then one ``ordered``.

    Any other prior raises ``NotImplementedError``.
    """

    def __init__(self, prior: Prior) -> None:
        self.prior = prior
        self.elementwise = list(prior.transforms)
        self.ordered = self.elementwise.pop() if prior.transforms[-1].name == "ordered" else None
        if any(transform.name not in ELEMENTWISE_TRANSFORMS for transform in self.elementwise):
            raise NotImplementedError("The transforms are not elementwise.")
        self.function = prior.compile_function(self.build_log_cdf)

    def build_log_cdf(self, distribution: Variable, position: Variable) -> list[Variable]:
        """Build the value at a ``position`` of the elementwise transforms, and its log CDF."""
        value = position
        for transform in reversed(self.elementwise):
            value = transform.backward(value, *distribution.owner.inputs)
        outputs = [value, pm.logcdf(distribution, value, warn_rvs=False)]
        if outputs[1].ndim != position.ndim:
            raise NotImplementedError("The distribution function is not elementwise.")
        if hasattr(position.type, "dims"):
            return [output.transpose(*position.dims) for output in outputs]
        return outputs

    def evaluate_log_cdf(self, positions: np.ndarray, parents: Values) -> np.ndarray:
        """Evaluate the log CDF at (row, ...) ``positions``, which may be infinite."""
        values, log_cdf = self.function(positions, parents)
        return np.where(np.isinf(values), np.where(values > 0, 0.0, -np.inf), log_cdf)

    def integrate(self, parents: Values, row_count: int) -> list[LogMass]:
        """Compute the mass given each of the ``row_count`` rows of ``parents``."""
        with np.errstate(all="ignore"):
            if self.ordered is not None:
                rows = [{rv: parents[rv][k] for rv in self.prior.parents} for k in range(row_count)]
                return [self.integrate_ordered(row) for row in rows]
            shape = (row_count, *self.prior.shape)
            limit_log_cdfs = [
                self.evaluate_log_cdf(np.full(shape, limit), parents) for limit in (-np.inf, np.inf)
            ]
            log_masses = compute_log_increments(np.array(limit_log_cdfs)).reshape(row_count, -1)
        return [LogMass(float(total), 0.0) for total in log_masses.sum(axis=1)]

    def integrate_ordered(self, parents: Values) -> LogMass:
        """Compute the probability that the positions are sorted, given one value per parent."""
        shape = self.prior.shape
        direction = 1 if getattr(self.ordered, "ascending", True) else -1

        def evaluate_grid(grid: np.ndarray) -> np.ndarray:
            positions = np.repeat(np.sinh(grid), shape[-1]).reshape(len(grid), *shape)
            rows = {
                rv: np.broadcast_to(value, (len(grid), *value.shape))
                for rv, value in parents.items()
            }
            log_cdf = self.evaluate_log_cdf(positions, rows)
            return log_cdf.reshape(*grid.shape, shape[-1])[..., ::direction]

        is_positive = getattr(self.ordered, "positive", False)
        log_cdf = refine_grid(evaluate_grid, shape, is_positive)
        if (log_cdf == log_cdf[..., :1]).all():
            # Every order of identically distributed elements is equally probable.
            log_masses = compute_log_increments(log_cdf[[0, -1]]).sum(axis=(0, 2))
            return LogMass(float((log_masses - math.lgamma(shape[-1] + 1)).sum()), 0.0)
        # The error estimate is the change from dropping every other grid point.
        fine = compute_ordered_log_mass(log_cdf)
        coarse = compute_ordered_log_mass(np.concatenate([log_cdf[:-1:2], log_cdf[-1:]]))
        return LogMass(float(fine), float(abs(fine - coarse)))


def refine_grid(
    evaluate_grid: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...], is_positive: bool
) -> np.ndarray:
    """Tabulate the log CDF as (point, vector, element), densely where the sorted prior has mass.

    ``evaluate_grid`` maps a (point, vector) grid of ``asinh(position)`` to the log CDF. ``shape``
    is the variable's shape, and ``is_positive`` restricts the grid to positive positions.
    """
    point_count = MAX_VALUES_PER_REFINEMENT // math.prod(shape)
    point_count = min(max(point_count, MIN_POINTS_PER_REFINEMENT), MAX_POINTS_PER_REFINEMENT)
    points = np.linspace(0 if is_positive else -GRID_LIMIT, GRID_LIMIT, point_count)
    grid = np.repeat(points[:, None], math.prod(shape[:-1]), axis=1)
    limits = np.broadcast_to([[0 if is_positive else -np.inf], [np.inf]], grid[:2].shape)
    log_cdf = evaluate_grid(grid)
    log_cdf[[0, -1]] = evaluate_grid(limits)
    for _ in range(REFINEMENT_COUNT):
        increments = compute_log_increments(log_cdf)
        below = accumulate_ordered(increments)[..., :-1]
        above = accumulate_ordered(increments[::-1, :, ::-1])[::-1, :, -2::-1]
        log_weights = increments + average_cell_ends(below) + average_cell_ends(above)
        # The square root of each cell's mass leaves points for the tails.
        weights = scipy.special.softmax(log_weights / 2, axis=0).sum(axis=2)
        cumulative = np.cumsum(np.pad(np.nan_to_num(weights) + 1e-12, [(1, 0), (0, 0)]), axis=0)
        levels = (np.arange(point_count) + 0.5) / point_count
        columns = zip(cumulative.T, grid.T, strict=True)
        new_points = np.transpose([np.interp(levels * total[-1], total, x) for total, x in columns])
        grid = np.concatenate([grid, new_points])
        order = grid.argsort(axis=0, kind="stable")
        grid = np.take_along_axis(grid, order, axis=0)
        log_cdf = np.concatenate([log_cdf, evaluate_grid(new_points)])
        log_cdf = np.take_along_axis(log_cdf, order[..., None], axis=0)
    return log_cdf


def compute_ordered_log_mass(log_cdf: np.ndarray) -> float:
    """Compute the log probability that all vectors are sorted, from a table of `refine_grid`."""
    return accumulate_ordered(compute_log_increments(log_cdf))[-1, :, -1].sum()


def compute_log_increments(log_cdf: np.ndarray) -> np.ndarray:
    """Compute ``log |ΔF|`` along the first axis. A transform may reverse the direction."""
    high = np.maximum(log_cdf[1:], log_cdf[:-1])
    low = np.minimum(log_cdf[1:], log_cdf[:-1])
    return np.where(high == low, -np.inf, high + np.log(-np.expm1(low - high)))


def average_cell_ends(log_values: np.ndarray) -> np.ndarray:
    """Average adjacent rows of ``exp(log_values)``, and return the logarithm."""
    return np.logaddexp(log_values[1:], log_values[:-1]) - np.log(2)


def accumulate_ordered(log_increments: np.ndarray) -> np.ndarray:
    """Compute ``log P(u₁ < … < uₖ ≤ point)`` by the trapezoidal rule, for each k from 0.

    ``log_increments`` is (cell, vector, element), and the result is (cell + 1, vector, k).
    """
    cell_count, vector_count, element_count = log_increments.shape
    result = np.zeros((cell_count + 1, vector_count, element_count + 1))
    result[0, :, 1:] = -np.inf
    for k in range(element_count):
        terms = log_increments[..., k] + average_cell_ends(result[..., k])
        result[1:, :, k + 1] = np.logaddexp.accumulate(terms, axis=0)
    return result
