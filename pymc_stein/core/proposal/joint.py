"""The proposal density over all coordinates, including the discrete ones."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from pymc_stein.core.draws import Draws, flatten_chains
from pymc_stein.core.proposal.transport import Transport, fit_transport
from pymc_stein.runtime.slicing import subsample_evenly

DRAWS_PER_PREDICTOR = 50
MAX_FITTED_DRAWS = 8000
VALIDATION_DRAW_COUNT = 2000


@dataclass(frozen=True)
class Proposal:
    """A density in which independent discrete coordinates shift the continuous ones linearly.

    Points have shape (point, coordinate), with the coordinates ordered as by ``stack_coordinates``.

    Attributes
    ----------
    is_discrete
        A (coordinate,) mask of the discrete coordinates.
    discrete_samples
        Their sorted draws, with shape (discrete, draw), whose frequencies are their probabilities.
    slopes
        The regression of the continuous coordinates on them, with shape (discrete, continuous).
    transport
        The density of that regression's residuals, or ``None`` if no coordinate is continuous.
    """

    is_discrete: np.ndarray
    discrete_samples: np.ndarray
    slopes: np.ndarray
    transport: Transport | None

    @classmethod
    def from_draws(
        cls,
        draws: Draws,
        validation_draws: Draws,
        is_discrete: np.ndarray,
        variable_sizes: np.ndarray | None,
    ) -> Self:
        """Fit a proposal to ``draws``.

        Parameters
        ----------
        validation_draws
            Other draws, with ``logp``, which select among the candidate fits.
        is_discrete
            A (coordinate,) mask of the discrete coordinates.
        variable_sizes
            The size of each coordinate's variable. If ``None``, the continuous part is Gaussian.
        """
        assert validation_draws.logp is not None
        fit_indices = subsample_evenly(np.arange(draws.sample_count), MAX_FITTED_DRAWS)
        points = stack_coordinates(draws)[fit_indices]
        x = points[:, ~is_discrete]
        discrete_values = points[:, is_discrete]
        discrete_count = discrete_values.shape[1]
        slopes = np.zeros((discrete_count, x.shape[1]))
        if 0 < discrete_count <= len(x) / DRAWS_PER_PREDICTOR:
            slopes = np.linalg.lstsq(discrete_values - discrete_values.mean(axis=0), x)[0]
        discrete_proposal = cls(is_discrete, np.sort(discrete_values.T), slopes, None)
        if not x.size:
            return discrete_proposal

        x = x - discrete_values @ slopes
        score = flatten_chains(draws.score)[fit_indices]
        if x.shape[1] > draws.dim:
            # Coordinates without a score use that of a Gaussian with the draws' moments.
            score = np.hstack([score, compute_gaussian_score(x)[:, draws.dim :]])

        validation_indices = subsample_evenly(
            np.arange(validation_draws.sample_count), VALIDATION_DRAW_COUNT
        )
        validation_points = stack_coordinates(validation_draws)[validation_indices]
        validation_logp = validation_draws.logp.ravel()[validation_indices]
        transport = fit_transport(
            x,
            score,
            discrete_proposal.compute_continuous_residuals(validation_points),
            validation_logp - discrete_proposal.compute_logp(validation_points),
            None if variable_sizes is None else variable_sizes[~is_discrete],
        )
        return cls(is_discrete, discrete_proposal.discrete_samples, slopes, transport)

    def compute_continuous_residuals(self, points: np.ndarray) -> np.ndarray:
        """Subtract the discrete coordinates' shift from the continuous coordinates."""
        return points[:, ~self.is_discrete] - points[:, self.is_discrete] @ self.slopes

    def compute_discrete_logp(self, points: np.ndarray) -> np.ndarray:
        """Compute the (point,) log probability of the discrete coordinates."""
        logp = np.zeros(len(points))
        by_coordinate = points[:, self.is_discrete].T
        for values, samples in zip(by_coordinate, self.discrete_samples, strict=True):
            counts = samples.searchsorted(values, "right") - samples.searchsorted(values, "left")
            # Unlike np.log, xlogy does not warn about a count of zero.
            logp += scipy.special.xlogy(1, counts / len(samples))
        return logp

    def compute_logp(self, points: np.ndarray) -> np.ndarray:
        """Compute the (point,) normalized log density."""
        logp = self.compute_discrete_logp(points)
        if self.transport:
            logp += self.transport.compute_logp(self.compute_continuous_residuals(points))
        return logp

    def transform_uniform(self, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map (point, coordinate) ``uniforms`` to samples, and return those and their logp."""
        points = np.empty_like(uniforms)
        ranks = uniforms[:, self.is_discrete] * self.discrete_samples.shape[1]
        discrete_values = np.take_along_axis(self.discrete_samples.T, ranks.astype(int), 0)
        points[:, self.is_discrete] = discrete_values
        logp = self.compute_discrete_logp(points)
        if self.transport:
            x, continuous_logp = self.transport.transform_uniform(uniforms[:, ~self.is_discrete])
            points[:, ~self.is_discrete] = x + discrete_values @ self.slopes
            logp += continuous_logp
        return points, logp


def compute_gaussian_score(x: np.ndarray) -> np.ndarray:
    """Compute the score, at (draw, dim) ``x``, of the Gaussian with the moments of ``x``."""
    sd = x.std(axis=0)
    standardized = (x - x.mean(axis=0)) / sd
    precision = np.linalg.pinv(standardized.T @ standardized / len(x), hermitian=True)
    return -standardized @ precision / sd


def stack_coordinates(draws: Draws) -> np.ndarray:
    """Stack the smooth and then the conditioned coordinates as (chain × draw, coordinate)."""
    return np.hstack([flatten_chains(draws.x), flatten_chains(draws.conditioned)])
