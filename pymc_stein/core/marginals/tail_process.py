"""A Gaussian process for the quantile function in each tail, as a function of the probit."""

from typing import NamedTuple

import numpy as np

# The prior's length scale in probits, and its standard deviation over the span of the knots.
# A smoother prior gains on Gaussian marginals, and is overconfident near a bound.
LENGTH_SCALE = 2.0
AMPLITUDE = 2.0
NEIGHBOR_CORRELATION = 0.25  # Between the errors of adjacent knots.
JITTER = 1e-6
SAMPLE_COUNT = 32
FOURIER_FEATURE_COUNT = 32


class TailKnots(NamedTuple):
    """Estimated quantiles, from the extreme draw inwards.

    ``probits`` has shape (knot,), and gives the probability beyond each knot, in either tail.
    ``values`` and ``mcse`` have shape (quantity, tail, knot).
    """

    probits: np.ndarray
    values: np.ndarray
    mcse: np.ndarray

    @property
    def spans(self) -> np.ndarray:
        """Return each tail's extent without its two noisiest knots, as (quantity, tail, 1)."""
        return np.abs(self.values[..., -1:] - self.values[..., 2:3])

    def select(self, indices: np.ndarray) -> "TailKnots":
        """Return the knots of the quantities with these indices."""
        return TailKnots(self.probits, self.values[indices], self.mcse[indices])


class ProcessFit(NamedTuple):
    """The regression on knots that are standardized by ``center`` and ``scale``.

    ``precision`` has shape (quantity, tail, knot, knot), and the rest (quantity, tail, knot or 1).
    """

    center: np.ndarray
    scale: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    precision: np.ndarray
    weights: np.ndarray


class TailProcess:
    """Interpolates knots so that the precise ones correct the noisy ones.

    Parameters
    ----------
    knot_probits
        The knots' probits, with shape (knot,).
    grid
        The probits at which curves are sampled, with shape (tail, point).
    """

    def __init__(self, knot_probits: np.ndarray, grid: np.ndarray) -> None:
        self.knot_probits = knot_probits
        self.grid_covariance = self.compute_covariance(grid)
        indices = np.arange(len(knot_probits))
        self.error_correlation = NEIGHBOR_CORRELATION ** np.abs(indices[:, None] - indices)

        # Samples of the prior, from random Fourier features, and of the knots' errors.
        rng = np.random.default_rng(0)
        frequencies, phases = rng.normal(size=(2, SAMPLE_COUNT, FOURIER_FEATURE_COUNT, 1))
        features = np.cos(frequencies / LENGTH_SCALE * np.append(knot_probits, grid) + 10 * phases)
        paths = features.sum(axis=1) * np.sqrt(2 / FOURIER_FEATURE_COUNT)
        self.prior_at_knots = paths[:, : len(indices)]
        self.prior_on_grid = paths[:, len(indices) :].reshape(-1, *grid.shape)
        noise = rng.normal(size=(SAMPLE_COUNT, 2, len(indices)))
        self.noise = noise @ np.linalg.cholesky(self.error_correlation).T

    def compute_covariance(self, probits: np.ndarray) -> np.ndarray:
        """Compute the prior covariance of ``probits`` with the knots, as (..., knot)."""
        return np.exp(-(((probits[..., None] - self.knot_probits) / LENGTH_SCALE) ** 2) / 2)

    def fit_knots(self, knots: TailKnots) -> ProcessFit:
        """Condition the process on ``knots``, whose spans must be positive."""
        center = knots.values[..., -2:-1]
        scale = AMPLITUDE * knots.spans
        values = (knots.values - center) / scale
        errors = knots.mcse / scale + JITTER
        error_covariance = errors[..., None] * errors[..., None, :] * self.error_correlation
        precision = np.linalg.inv(self.compute_covariance(self.knot_probits) + error_covariance)
        weights = np.einsum("qtij,qtj->qti", precision, values)
        return ProcessFit(center, scale, values, errors, precision, weights)

    def predict_mean(self, knots: TailKnots, probits: np.ndarray) -> np.ndarray:
        """Predict the quantiles at (point,) ``probits``, with shape (quantity, tail, point)."""
        fit = self.fit_knots(knots)
        return fit.center + fit.scale * (fit.weights @ self.compute_covariance(probits).T)

    def sample_curves(self, knots: TailKnots) -> np.ndarray:
        """Return the mean curve and then posterior samples, as (curve, quantity, tail, point)."""
        fit = self.fit_knots(knots)
        mean = np.einsum("tgi,qti->qtg", self.grid_covariance, fit.weights, optimize=True)
        # Matheron's rule: a prior sample, minus its regression on simulated knots.
        simulated = self.prior_at_knots[:, None, None] + fit.errors * self.noise[:, None]
        weights = np.einsum("qtij,sqtj->sqti", fit.precision, simulated)
        regression = np.einsum("tgi,sqti->sqtg", self.grid_covariance, weights, optimize=True)
        deviations = self.prior_on_grid[:, None] - regression
        # Knots with more curvature than the prior allows inflate the posterior in proportion.
        chi_square = (fit.weights * fit.values).mean(axis=-1, keepdims=True)
        samples = mean + np.sqrt(np.maximum(chi_square, 1)) * deviations
        return fit.center + fit.scale * np.vstack([mean[None], samples])
