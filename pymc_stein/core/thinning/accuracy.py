"""Estimate the errors in the means and standard deviations of thinned draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy

from pymc_stein.core.checks.modes import Mode
from pymc_stein.core.checks.screening import ValidatedDraws
from pymc_stein.core.ess import compute_mcse
from pymc_stein.core.regression.least_squares import InterceptRegression
from pymc_stein.core.stats.mcse import (
    EXACT_MCSE_TOLERANCE,
    compute_student_factor,
    inflate_for_low_ess,
)
from pymc_stein.core.stats.scaling import get_binary_scale
from pymc_stein.runtime.columns import ColumnValues
from pymc_stein.runtime.slicing import (
    FlatView,
    divide_rounding_up,
    make_chunk_slices,
    subsample_evenly,
)
from pymc_stein.runtime.threads import limit_blas_threads, map_in_threads

# The MCSE of the moments is only one term of a reported error, so an approximation suffices.
MCSE_DRAW_COUNT = 4000
SCALE_DRAW_COUNT = 64  # Enough to estimate an order of magnitude.
MAX_BATCH_COUNT = 250  # Per chain. The batch means have the same MCSE as the draws.


class ErrorComponents(NamedTuple):
    """The inputs to the MCSE of the moments, each as (2, marginal), with errors in sd units.

    Attributes
    ----------
    plain_mcse, ess
        The MCSE within the modes without control variates, and the corresponding ESS.
    mass_mcse
        The MCSE due to the uncertain masses of the modes.
    residual_sd
        The standard deviation that remains after regression on the control variates.
    """

    plain_mcse: np.ndarray
    ess: np.ndarray
    mass_mcse: np.ndarray
    residual_sd: np.ndarray


@dataclass(frozen=True)
class MarginalMoments:
    """The posterior moments of each marginal.

    Attributes
    ----------
    values, mcse
        The means and standard deviations, and their MCSEs, each as (2, marginal).
    """

    values: np.ndarray
    mcse: np.ndarray

    @classmethod
    @limit_blas_threads()
    def from_weighted_values(
        cls, marginals: ColumnValues, weights: np.ndarray, validated: ValidatedDraws | None
    ) -> Self:
        """Estimate the moments of (chain, draw, marginal) values under (sample,) ``weights``.

        ``validated`` holds the modes, and the bias checks that may have refined the weights.
        """
        mean, sd = compute_weighted_moments(marginals, weights)
        scale = np.where(sd, sd, 1)
        indices, compute_residual_sd = make_residual_sd_function(validated, np.flatnonzero(weights))
        modes = validated.modes if validated else [Mode(slice(None))]
        burn_in_count = weights.reshape(marginals.shape[:2]).any(axis=0).argmax()

        def estimate_components(chunk: slice) -> ErrorComponents:
            z = (marginals[..., chunk] - mean[chunk]) / scale[chunk]
            # To first order, the means of these are the errors in the mean and in the sd.
            influences = np.stack([z, (z**2 - 1) / 2], axis=2)
            subsample = FlatView(influences)[indices].reshape(len(indices), -1).T
            post_burn_in = influences[:, burn_in_count:].reshape(len(z), -1, len(subsample))
            fields = (*estimate_plain_errors(post_burn_in, modes), compute_residual_sd(subsample))
            return ErrorComponents(*(field.reshape(2, -1) for field in fields))

        by_chunk = map_in_threads(estimate_components, make_chunk_slices(len(sd), len(weights), 1))
        components = ErrorComponents(*map(np.hstack, zip(*by_chunk, strict=True)))
        # The residuals of the control variates may mix as slowly as the slowest marginal.
        min_ess = components.ess.min(initial=np.count_nonzero(weights))
        plain_mcse = components.plain_mcse * compute_student_factor(components.ess)
        mcse = np.minimum(components.residual_sd / np.sqrt(min_ess), components.plain_mcse)
        mcse = inflate_for_low_ess(mcse, plain_mcse, np.full(mcse.shape, min_ess))
        return cls(np.array([mean, sd]), np.hypot(mcse, components.mass_mcse) * sd)

    def compute_deviations(self, thinned: np.ndarray) -> np.ndarray:
        """Compute how far the moments of (draw, marginal) values deviate from ``self.values``.

        The result is (2, marginal), in posterior standard deviations.
        """
        mean, sd = self.values
        z = (thinned - mean) / np.where(sd, sd, np.inf)
        expected_sd = np.where(sd > 0, 1.0, 0.0)
        return np.abs([z.mean(axis=0), z.std(axis=0) - expected_sd])

    def to_sd_units(self, errors: np.ndarray) -> np.ndarray:
        """Divide the absolute (..., marginal) errors by the sd. A constant marginal gives 0."""
        _, sd = self.values
        return np.divide(np.abs(errors), sd, out=np.zeros_like(errors), where=sd > 0)

    def estimate_max_errors(self, thinned: np.ndarray) -> np.ndarray:
        """Estimate the largest error of a mean and of an sd in (draw, marginal) values, as (2,).

        The estimates are in sd units. Each true maximum is equally likely to be larger or smaller.
        """
        pairs = zip(self.compute_deviations(thinned), self.to_sd_units(self.mcse), strict=True)
        return np.array([compute_error_bound(deviations, mcse, 0.5) for deviations, mcse in pairs])


def compute_weighted_moments(marginals: ColumnValues, weights: np.ndarray) -> np.ndarray:
    """Return the (2, marginal) means and sds of (chain, draw, marginal) values.

    ``weights`` is (sample,), and sums to one.
    """
    values = FlatView(marginals)
    origin = values[np.array([weights.argmax()])][0]
    subsample = subsample_evenly(FlatView(marginals, np.flatnonzero(weights)), SCALE_DRAW_COUNT)
    scale = get_binary_scale(np.abs(subsample - origin).max(axis=0))

    def sum_powers(chunk: slice) -> np.ndarray:
        offsets = (values[chunk] - origin) / scale
        return np.array([weights[chunk] @ offsets, weights[chunk] @ offsets**2])

    chunks = make_chunk_slices(len(values), values.shape[1], 8)
    mean_offset, mean_square = np.sum(list(map_in_threads(sum_powers, chunks)), axis=0)
    mean = origin + scale * mean_offset
    sd = scale * np.sqrt((mean_square - mean_offset**2).clip(0))
    return np.array([mean, sd])


def estimate_plain_errors(
    values: np.ndarray, modes: Sequence[Mode]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Estimate the errors in the means of centered (chain, draw, column) values.

    Returns
    -------
    mcse, ess, mass_mcse
        The MCSE within the ``modes``, the corresponding ESS, and the MCSE due to the masses of the
        modes, each as (column,).
    """
    draw_count = values.shape[1]
    batch_size = divide_rounding_up(draw_count, MAX_BATCH_COUNT)
    variance, squared_mcse, squared_mass_mcse = np.zeros((3, values.shape[2]))
    for mode in modes:
        chains = values[mode.chain_indices, draw_count % batch_size :]
        batch_means = chains.reshape(len(chains), -1, batch_size, chains.shape[2]).mean(axis=2)
        variance += mode.mass * chains.var(axis=(0, 1))
        squared_mcse += (mode.mass * compute_mcse(batch_means)) ** 2
        squared_mass_mcse += (mode.mass * mode.log_mass_mcse * batch_means.mean(axis=(0, 1))) ** 2
    is_constant = variance < EXACT_MCSE_TOLERANCE**2
    ess = np.where(is_constant, values[..., 0].size, variance / (squared_mcse + 1e-100))
    return np.sqrt(squared_mcse), ess, np.sqrt(squared_mass_mcse)


def compute_error_bound(deviations: np.ndarray, mcse: np.ndarray, probability: float) -> float:
    """Compute a bound that some true error exceeds with at most the given ``probability``.

    Each error is modeled as ``eᵢ ~ Normal(deviationsᵢ, mcseᵢ)``. The result solves the union bound
    ``Σᵢ P(|eᵢ| > bound) = probability``.
    """
    if not deviations.size:
        return 0.0
    mcse = mcse + 1e-12

    def compute_excess_probability(bound: float) -> float:
        upper_tails = scipy.special.ndtr((deviations - bound) / mcse)
        lower_tails = scipy.special.ndtr((-deviations - bound) / mcse)
        return (upper_tails + lower_tails).sum() - probability

    max_bound = (deviations + 10 * mcse).max()
    return scipy.optimize.brentq(compute_excess_probability, 0, max_bound, xtol=1e-13)


def make_residual_sd_function(
    validated: ValidatedDraws | None, indices: np.ndarray
) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """Make a function for the sd that remains after the control variates refine the weights.

    If the weights were not refined, or there are several modes, it returns the plain sd.

    Returns
    -------
    subsample_indices
        At most ``MCSE_DRAW_COUNT`` of the flat draw ``indices``.
    compute_residual_sd
        Maps (quantity, sample) values at those draws to a (quantity,) array.
    """
    check = validated.bias_checks[0] if validated and len(validated.bias_checks) == 1 else None
    if check is None or not check.refinement_families or check.draws.sample_count != len(indices):
        return subsample_evenly(indices, MCSE_DRAW_COUNT), lambda values: values.std(axis=1)
    subsample = subsample_evenly(np.arange(len(indices)), MCSE_DRAW_COUNT)
    controls = check.evaluate_controls(check.refinement_families[:1], subsample)
    regression = InterceptRegression(lambda chunk: controls[:, chunk], len(subsample))

    def compute_residual_sd(values: np.ndarray) -> np.ndarray:
        residuals = regression.fit_values(values - values.mean(axis=1, keepdims=True))[1]
        return residuals.std(axis=1)

    return indices[subsample], compute_residual_sd
