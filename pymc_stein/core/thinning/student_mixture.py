"""Fit a Student-t mixture to the draws, as the auxiliary density of gradient-free thinning."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import scipy

from pymc_stein.core.whitening import Whitening
from pymc_stein.errors import SteinError
from pymc_stein.runtime.slicing import subsample_evenly

MAX_AUXILIARY_DIM = 300
COMPONENT_COUNTS = (1, 2, 4, 8, 16)
DEGREES_OF_FREEDOM = (1.0, 4.0, 15.0, 1000.0)
EM_ITERATIONS = 20  # The ratio q / p corrects an approximate fit, so more iterations gain nothing.
MAX_FITTED_DRAWS = 2000
DRAWS_PER_PARAMETER = 4
# Draws where q / p is tiny have a tiny kernel and would always be selected, so the ratio is
# clipped from below at this quantile.
RATIO_FLOOR_QUANTILE = 0.5


class MixtureEvaluation(NamedTuple):
    """A mixture's density at a set of draws.

    Attributes
    ----------
    log_density
        The log density up to a constant, as (sample,).
    responsibilities
        The posterior probability of each component, as (component, sample).
    score_weights
        The coefficient of ``precision @ (center − y)`` in the score, as (component, sample).
    """

    log_density: np.ndarray
    responsibilities: np.ndarray
    score_weights: np.ndarray


@dataclass(frozen=True)
class StudentMixture:
    """A mixture of multivariate Student-t densities with common degrees of freedom.

    ``weights`` is (component,), ``centers`` (component, dim), ``precisions`` (component, dim, dim).
    """

    weights: np.ndarray
    centers: np.ndarray
    precisions: np.ndarray
    degrees_of_freedom: float

    def evaluate_density(self, y: np.ndarray) -> MixtureEvaluation:
        """Evaluate the mixture at the (sample, dim) positions ``y``."""
        offsets = (y - center for center in self.centers)
        squared_distances = np.array(
            [
                np.einsum("ij,ij->i", offset @ precision, offset)
                for offset, precision in zip(offsets, self.precisions, strict=True)
            ]
        )
        power = self.degrees_of_freedom + y.shape[1]
        log_constants = np.log(self.weights) + np.linalg.slogdet(self.precisions)[1] / 2
        log_terms = log_constants[:, None] - power / 2 * np.log1p(
            squared_distances / self.degrees_of_freedom
        )
        log_density = scipy.special.logsumexp(log_terms, axis=0)
        responsibilities = np.exp(log_terms - log_density)
        score_weights = responsibilities * power / (self.degrees_of_freedom + squared_distances)
        return MixtureEvaluation(log_density, responsibilities, score_weights)


def fit_mixture(y: np.ndarray, component_count: int, degrees_of_freedom: float) -> StudentMixture:
    """Fit a mixture to whitened (sample, dim) positions by expectation maximization.

    Each scatter matrix is shrunk toward the identity, the covariance of the whitened draws.
    """
    initial_centers = subsample_evenly(y, component_count)
    assignments = scipy.spatial.distance.cdist(initial_centers, y).argmin(axis=0)
    responsibilities = np.eye(component_count)[assignments].T
    score_weights = responsibilities
    for _ in range(EM_ITERATIONS):
        counts = responsibilities.sum(axis=1) + 1
        centers = score_weights @ y / (score_weights.sum(axis=1, keepdims=True) + 1e-9)
        scatters = np.array(
            [
                (weights * (y - center).T) @ (y - center)
                for weights, center in zip(score_weights, centers, strict=True)
            ]
        )
        precisions = np.linalg.inv(scatters + np.eye(y.shape[1])) * counts[:, None, None]
        mixture = StudentMixture(counts / counts.sum(), centers, precisions, degrees_of_freedom)
        _, responsibilities, score_weights = mixture.evaluate_density(y)
    return mixture


def fit_auxiliary(x: np.ndarray, logp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit several mixtures ``q`` to the draws, and use the one where ``log(q / p)`` varies least.

    Returns
    -------
    log_ratio
        ``log(q / p)`` at each draw, clipped from below, as (sample,).
    score
        The score of ``q``, shaped like the (sample, dim) positions ``x``.
    """
    dim = x.shape[1]
    if dim > MAX_AUXILIARY_DIM:
        raise SteinError(
            f"method='gradient_free' cannot fit an auxiliary density in {dim} dimensions; the "
            f"limit is {MAX_AUXILIARY_DIM}. Use method='balanced', which needs no gradient either."
        )
    whitening = Whitening.from_positions(x)
    y = whitening.whiten_position(x)
    indices = subsample_evenly(np.arange(len(x)), MAX_FITTED_DRAWS)
    parameters_per_component = (dim + 1) * (dim + 2) / 2
    max_component_count = max(len(indices) / (DRAWS_PER_PARAMETER * parameters_per_component), 1)
    component_counts = [count for count in COMPONENT_COUNTS if count <= max_component_count]
    mixtures = (
        fit_mixture(y[indices], component_count, degrees_of_freedom)
        for component_count, degrees_of_freedom in product(component_counts, DEGREES_OF_FREEDOM)
    )

    def compute_log_ratio_variance(mixture: StudentMixture) -> float:
        return float(np.var(mixture.evaluate_density(y[indices]).log_density - logp[indices]))

    best = min(mixtures, key=compute_log_ratio_variance)
    log_q, _, score_weights = best.evaluate_density(y)
    components = zip(score_weights, best.centers, best.precisions, strict=True)
    score = np.zeros_like(y)
    for weights, center, precision in components:
        score += weights[:, None] * (center - y) @ precision
    log_ratio = log_q - logp
    min_log_ratio = np.quantile(log_ratio, RATIO_FLOOR_QUANTILE)
    return log_ratio.clip(min_log_ratio), whitening.unwhiten_score(score)
