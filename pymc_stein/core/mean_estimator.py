"""The estimator of posterior means behind ``zvcv``, ``summary``, Dask and the evidence."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from pymc_stein.core.checks.screening import Screening, ValidatedDraws
from pymc_stein.core.control_variates.estimate import ControlVariates
from pymc_stein.core.control_variates.estimators import FittedControls
from pymc_stein.core.control_variates.options import ZvcvOptions
from pymc_stein.core.control_variates.partial_sums import ResidualSums
from pymc_stein.core.draws import Draws
from pymc_stein.core.stats.plain_mean import PlainMean, QuantityMetadata
from pymc_stein.runtime.columns import ColumnValues
from pymc_stein.runtime.slicing import make_chunk_slices

# A 95% interval then allows for three draws, as the rule of three does for an unobserved event.
UNOBSERVED_DRAW_COUNT = 1.5


class MeanEstimates(NamedTuple):
    """Estimated means of some quantities.

    Attributes
    ----------
    mean, mcse
        Shape (quantity,).
    batch_errors
        Shape (quantity, batch). They show how the errors of different quantities correlate.
    screening
        The results of the checks on the draws.
    get_plain_mean
        Return the estimates without control variates, which are computed on the first call.
    """

    mean: np.ndarray
    mcse: np.ndarray
    batch_errors: np.ndarray
    screening: Screening
    get_plain_mean: Callable[[], PlainMean]


class WeightedMeanEstimates(NamedTuple):
    """Estimates under several importance weight vectors ``w``.

    Attributes
    ----------
    mean, mcse
        ``E[w f] / E[w]`` and its MCSE, with shape (weight vector, quantity).
    log_normalizer, log_normalizer_mcse
        ``log E[w]`` and its MCSE, with shape (weight vector,).
    """

    mean: np.ndarray
    mcse: np.ndarray
    log_normalizer: np.ndarray
    log_normalizer_mcse: np.ndarray


class Partitions(Protocol):
    """A posterior that is not in memory, of which the estimator has every ``stride``-th draw."""

    stride: int

    def sum_residuals(
        self, columns: slice, controls: Sequence[FittedControls]
    ) -> Sequence[tuple[PlainMean, ResidualSums]]:
        """Return each mode's plain means and residual sums of ``columns``, over all the draws."""

    def get_plain_mean(self) -> PlainMean:
        """Return the plain means of all the columns that have been summed."""


class MeanEstimator:
    """Validate some draws and factor their control variates once, then estimate any means.

    Parameters
    ----------
    draws
        Positions and scores.
    options
        Which control variates to use; by default, those of ``zvcv``.
    control_mask
        Shape (draws.dim,). The coordinates that give control variates; by default, all.
    warmup_count
        The number of warm-up draws at the start of each chain. The plain mean excludes them.
    has_divergences
        Whether the sampler diverged.
    """

    def __init__(
        self,
        draws: Draws,
        options: ZvcvOptions | None = None,
        control_mask: np.ndarray | None = None,
        *,
        warmup_count: int = 0,
        has_divergences: bool = False,
    ) -> None:
        if control_mask is None:
            control_mask = np.ones(draws.dim, bool)
        self.draws = draws
        self.options = options or ZvcvOptions.from_arguments()
        self.warmup_count = warmup_count
        self.has_divergences = has_divergences
        self.control_variates = ControlVariates(draws, self.options, control_mask)

    @property
    def validated(self) -> ValidatedDraws:
        return self.control_variates.validated

    def estimate_means(
        self, values: ColumnValues, metadata: QuantityMetadata, partitions: Partitions | None = None
    ) -> MeanEstimates:
        """Estimate the posterior means of ``values``, with shape (chain, draw, quantity).

        With ``partitions``, the slopes are fitted on ``values`` and applied to all the draws.
        """
        get_plain_mean: Callable[[], PlainMean]
        if partitions is None:
            stride = 1
            get_plain_mean = cache(partial(self.compute_plain_mean, values, metadata))
            plain = get_plain_mean() if self.has_unmodified_draws() else None
            estimate = self.control_variates(values, metadata, plain)
        else:
            stride = partitions.stride
            get_plain_mean = partitions.get_plain_mean
            estimate = self.control_variates(values, metadata, None, partitions.sum_residuals)

        # No residual shows a jump that no draw crossed.
        min_ess = self.draws.min_ess * stride
        mcse = np.hypot(estimate.mcse, UNOBSERVED_DRAW_COUNT * metadata.unobserved_jump / min_ess)
        if self.has_divergences:
            # One divergence can be the only sign of a region that the chains missed, so the 95%
            # interval must contain that of the plain mean.
            plain = get_plain_mean()
            shift = np.abs(estimate.mean - plain.mean)
            mcse = np.maximum(mcse, plain.conservative_mcse + shift / 1.96)
        screening = replace(estimate.screening, burn_in=stride * estimate.screening.burn_in)
        return MeanEstimates(estimate.mean, mcse, estimate.batch_errors, screening, get_plain_mean)

    def estimate_weighted_means(
        self, values: np.ndarray, log_weights: np.ndarray
    ) -> WeightedMeanEstimates:
        """Estimate the means of ``values`` under each of many importance weight vectors.

        With ``c`` the plain weighted mean, ``E[w f] / E[w] = c + E[w (f − c)] / E[w]``. Both
        expectations are under the sampled posterior, so every vector reuses the factored controls.

        Parameters
        ----------
        values
            Shape (chain, draw, quantity).
        log_weights
            Shape (chain, draw, weight vector). They need not be normalized.
        """
        elements_per_vector = self.draws.sample_count * (values.shape[2] + 1)
        batches = [
            self.estimate_weighted_batch(values, log_weights[..., batch])
            for batch in make_chunk_slices(log_weights.shape[2], elements_per_vector, 1)
        ]
        return WeightedMeanEstimates(*map(np.concatenate, zip(*batches, strict=True)))

    def estimate_weighted_batch(
        self, values: np.ndarray, log_weights: np.ndarray
    ) -> WeightedMeanEstimates:
        """Run :meth:`estimate_weighted_means` on weight vectors that fit in memory together."""
        log_scale = log_weights.max(axis=(0, 1))
        weights = np.exp(log_weights - log_scale)
        mean_weight = weights.mean(axis=(0, 1))
        weights /= mean_weight
        center = np.einsum("cdw,cdq->wq", weights, values) / self.draws.sample_count
        products = weights[..., None] * (values[:, :, None] - center)

        columns = np.concatenate([weights, products.reshape(*weights.shape[:2], -1)], axis=2)
        metadata = QuantityMetadata.from_events(np.zeros(columns.shape[2], bool))
        estimates = self.estimate_means(columns, metadata)
        normalizer, numerator = np.split(estimates.mean, [len(center)])
        normalizer_mcse, numerator_mcse = np.split(estimates.mcse, [len(center)])

        relative_mcse = normalizer_mcse / normalizer
        shift = numerator.reshape(center.shape) / normalizer[:, None]
        shift_mcse = numerator_mcse.reshape(center.shape) / normalizer[:, None]
        # If the weights have no finite variance, no weighted mean has a finite MCSE.
        is_infinite = np.isinf(relative_mcse)[:, None]
        scale_mcse = shift * np.where(is_infinite, 0, relative_mcse[:, None])
        return WeightedMeanEstimates(
            mean=center + shift,
            mcse=np.where(is_infinite, np.inf, np.hypot(shift_mcse, scale_mcse)),
            log_normalizer=log_scale + np.log(mean_weight * normalizer),
            log_normalizer_mcse=relative_mcse,
        )

    def compute_plain_mean(self, values: ColumnValues, metadata: QuantityMetadata) -> PlainMean:
        """Average (chain, draw, quantity) ``values`` over the draws after the warm-up."""
        start = self.warmup_count
        return PlainMean.from_values(values[:, start:], metadata, self.draws[:, start:])

    def has_unmodified_draws(self) -> bool:
        """Return whether the regression uses the same draws as the plain mean, and so needs it."""
        first_mode = self.control_variates.estimators[0]
        return not self.warmup_count and first_mode.input_draws is self.draws
