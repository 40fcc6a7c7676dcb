"""Reference values and their errors. They use pymc_stein only to compute scores."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import join_nonshared_inputs
from scipy import special
from scipy.optimize import brentq

import pymc_stein

QUANTILE_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
BATCH_COUNT = 40
# The number of nodes per axis, keyed by the posterior's dimension.
QUADRATURE_NODES = {3: 50, 4: 20, 6: 11}


@dataclass(frozen=True)
class ReferenceValue:
    """A reference value and its error, as arrays of the same shape."""

    value: np.ndarray
    error: np.ndarray

    @classmethod
    def from_exact(cls, value):
        return cls(np.array(value), np.zeros(np.shape(value)))

    @classmethod
    def from_batches(cls, estimates):
        estimates = np.array(estimates)
        return cls(estimates.mean(axis=0), estimates.std(axis=0, ddof=1) / np.sqrt(len(estimates)))

    def compute_mse(self, estimates):
        """Return the mean squared error over replicates, minus the reference's squared error.

        The result is floored at the reference's squared error, which limits the resolution.
        """
        mse = ((np.array(estimates) - self.value) ** 2).mean(axis=0)
        return np.maximum(mse - self.error**2, self.error**2)


def stack_variables(idata, names):
    """Concatenate the posterior variables ``names`` into shape (chain, draw, element)."""
    arrays = [idata["posterior"][name].values for name in names]
    return np.concatenate([a.reshape(*a.shape[:2], -1) for a in arrays], axis=-1)


def flatten_chains(array):
    return array.reshape(-1, *array.shape[2:])


class DrawArrays(NamedTuple):
    """Arrays of shape (chain, draw, element), except ``logp``, which is (chain, draw)."""

    values: np.ndarray
    position: np.ndarray
    score: np.ndarray
    logp: np.ndarray


def compute_draw_arrays(runs, idata):
    """Return the values of the free variables, the positions, scores and log densities."""
    scores = pymc_stein.compute_scores(idata, runs.model, progressbar=False)
    values = stack_variables(idata, [rv.name for rv in runs.model.free_RVs])
    return DrawArrays(values, *(scores[name].values for name in ("position", "score", "logp")))


def build_second_order_controls(x, score, cross_terms=True):
    """Build the second-order control variates explicitly, with shape (draw, control)."""
    x = x - x.mean(axis=0)
    dims = range(x.shape[1])
    pairs = combinations_with_replacement(dims, 2) if cross_terms else zip(dims, dims, strict=True)
    quadratic = [x[:, i] * score[:, j] + x[:, j] * score[:, i] + 2 * (i == j) for i, j in pairs]
    return np.column_stack([score, *quadratic])


def fit_coefficients(values, controls):
    centered = controls - controls.mean(axis=0)
    scale = controls.std(axis=0)
    return np.linalg.lstsq(centered / scale, values - values.mean(axis=0))[0] / scale[:, None]


def estimate_least_squares_mean(values, controls):
    """Return the intercept of a regression of ``values`` on ``controls``."""
    return values.mean(axis=0) - controls.mean(axis=0) @ fit_coefficients(values, controls)


def compute_predictive_quantiles(location_and_scale):
    """Compute the quantiles of a Normal mixture with one (location, scale) row per draw."""
    location, scale = location_and_scale.T
    low = (location - 5 * scale).min()
    high = (location + 5 * scale).max()

    def solve_quantile(level):
        return brentq(lambda y: special.ndtr((y - location) / scale).mean() - level, low, high)

    return np.array([solve_quantile(level) for level in QUANTILE_LEVELS])


def compute_correlations(values):
    return np.corrcoef(values.T)[np.triu_indices(values.shape[1], 1)]


def compute_quadrature_moments(model, x, node_count):
    """Compute means, second moments and sds by Gauss-Hermite quadrature of PyMC's logp."""
    nodes, weights = special.roots_hermitenorm(node_count)
    grid = np.indices([node_count] * x.shape[1]).reshape(x.shape[1], -1).T
    positions = x.mean(axis=0) + nodes[grid] @ np.linalg.cholesky(np.cov(x.T)).T
    values = pt.concatenate([v.ravel() for v in model.replace_rvs_by_values(model.free_RVs)])
    outputs, position = join_nonshared_inputs(
        model.initial_point(), [pt.concatenate([model.logp()[None], values])], model.value_vars
    )
    evaluate = pm.compile([position], outputs[0])
    table = np.array([evaluate(position) for position in positions])
    masses = special.softmax(table[:, 0] + (np.log(weights) + nodes**2 / 2)[grid].sum(axis=1))
    mean = masses @ table[:, 1:]
    variance = masses @ (table[:, 1:] - mean) ** 2
    return np.array([mean, variance + mean**2, np.sqrt(variance)])


class Reference:
    """Reference values for one posterior.

    They come from exact marginals if available, otherwise from quadrature in low dimensions,
    otherwise from batch means of the long run.
    """

    def __init__(self, runs):
        idata = runs.load_long_run()
        values, x, score, _ = map(flatten_chains, compute_draw_arrays(runs, idata))
        self.draws = values
        if runs.posterior.exact is not None:
            marginals = runs.posterior.exact.marginals
            self.thresholds = np.array([m.ppf(QUANTILE_LEVELS) for m in marginals]).T
            self.mean = ReferenceValue.from_exact([m.mean() for m in marginals])
            self.square = ReferenceValue.from_exact([m.moment(2) for m in marginals])
            self.sd = ReferenceValue.from_exact([m.std() for m in marginals])
            self.probability = ReferenceValue.from_exact(
                np.repeat(QUANTILE_LEVELS[:, None], len(marginals), axis=1)
            )
        else:
            self.thresholds = np.quantile(values, QUANTILE_LEVELS, axis=0)
            estimates = self._estimate_zvcv_batch_means(values, x, score)
            self.mean, self.square = (ReferenceValue.from_batches(estimates[:, i]) for i in (0, 1))
            self.sd = ReferenceValue.from_batches(np.sqrt(estimates[:, 1] - estimates[:, 0] ** 2))
            self.probability = ReferenceValue.from_batches(estimates[:, 2:])
            if node_count := QUADRATURE_NODES.get(x.shape[1]):
                fine, coarse = (
                    compute_quadrature_moments(runs.model, x, count)
                    for count in (node_count, node_count - 2)
                )
                errors = np.abs(fine - coarse) + 1e-14 * np.abs(fine)
                self.mean, self.square, self.sd = map(ReferenceValue, fine, errors)
        derived = {
            name: flatten_chains(stack_variables(idata, [name]))
            for name in ("nonlinear", "predictive")
        }
        self.nonlinear_sd = derived["nonlinear"].std(axis=0)
        self.nonlinear = self._estimate_from_batches(
            lambda batch: batch.mean(axis=0), derived["nonlinear"]
        )
        self.predictive = self._estimate_from_batches(
            compute_predictive_quantiles, derived["predictive"]
        )
        self.correlation = self._estimate_from_batches(compute_correlations, values)

    def evaluate_quantities(self, values):
        """Stack each element, its square and its five quantile indicators: (..., 7, element)."""
        is_below = values[..., None, :] < self.thresholds
        return np.concatenate([np.stack([values, values**2], axis=-2), is_below], axis=-2)

    def _estimate_zvcv_batch_means(self, values, x, score):
        """Return batch means minus second-order control variates fitted on the whole run."""
        controls = build_second_order_controls(x, score, cross_terms=x.shape[1] < 30)
        quantities = self.evaluate_quantities(values).reshape(len(x), -1)
        residuals = quantities - controls @ fit_coefficients(quantities, controls)
        return residuals.reshape(BATCH_COUNT, -1, 2 + len(QUANTILE_LEVELS), values.shape[1]).mean(
            axis=1
        )

    @staticmethod
    def _estimate_from_batches(statistic, values):
        return ReferenceValue.from_batches(
            [statistic(batch) for batch in np.split(values, BATCH_COUNT)]
        )
