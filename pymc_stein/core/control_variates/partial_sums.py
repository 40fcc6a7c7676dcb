"""Statistics of one segment of draws, and their pooling across segments."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pymc_stein.core.draws import Draws, to_chain_major
from pymc_stein.core.ess import compute_mcse
from pymc_stein.core.stats.mcse import (
    compute_batch_sums,
    compute_residual_statistics,
    inflate_for_kurtosis,
)
from pymc_stein.core.stats.plain_mean import (
    PlainMean,
    QuantityMetadata,
    is_binary,
    make_column_slices,
)
from pymc_stein.core.stats.scaling import get_binary_scale
from pymc_stein.runtime.columns import ColumnValues


class SegmentMeans(NamedTuple):
    """The means of some quantities over one segment of draws.

    Attributes
    ----------
    weight
        The number of draws, or the sum of their weights.
    mean, mcse
        Shape (quantity,).
    chain_means
        Shape (chain, quantity).
    """

    weight: float
    mean: np.ndarray
    mcse: np.ndarray
    chain_means: np.ndarray


@dataclass(frozen=True)
class ResidualSums:
    """Additive statistics of residuals. Adding two instances pools their segments.

    Each sum is the scalar 0 until some segment contributes to it.

    Attributes
    ----------
    segment_means
        One entry per segment.
    square_sums, fourth_power_sums
        Sums of powers of the centered residuals, shape (quantity,).
    batch_sums
        Sums of the centered residuals over consecutive draws, shape (quantity, batch).
    cross_products
        For least squares, the products of the design with itself and then with the residuals,
        shape (term, term + quantity).
    """

    segment_means: tuple[SegmentMeans, ...] = ()
    square_sums: Any = 0.0
    fourth_power_sums: Any = 0.0
    batch_sums: Any = 0.0
    cross_products: Any = 0.0

    @classmethod
    def from_residuals(
        cls, residuals: np.ndarray, chain_count: int, weights: np.ndarray | None = None
    ) -> "ResidualSums":
        """Summarize one segment's (quantity, draw) residuals, with any (chain, draw) weights."""
        mean_weight = 1.0 if weights is None else weights.mean()
        if not mean_weight:
            return cls()
        if weights is not None:
            # The plain mean and error of these values are those of the weighted mean.
            mean = np.average(residuals, axis=1, weights=weights.ravel(), keepdims=True)
            residuals = mean + weights.ravel() / mean_weight * (residuals - mean)
        chain_means = to_chain_major(residuals, chain_count).mean(axis=1)
        mcse, square_sum, square_norm = compute_residual_statistics(residuals, chain_count)
        total_weight = residuals.shape[1] * mean_weight
        segment = SegmentMeans(total_weight, chain_means.mean(axis=0), mcse, chain_means)
        return cls(
            segment_means=(segment,),
            square_sums=square_sum * mean_weight**2,
            fourth_power_sums=(square_norm * mean_weight**2) ** 2,
            batch_sums=mean_weight * compute_batch_sums(residuals - segment.mean[:, None]),
        )

    def __add__(self, other: "ResidualSums") -> "ResidualSums":
        return ResidualSums(*map(operator.add, vars(self).values(), vars(other).values()))

    def compute_mean_and_mcse(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the pooled mean of the residuals and its MCSE, each of shape (quantity,)."""
        mean, mcse = pool_segment_means(self.segment_means)
        return mean, inflate_for_kurtosis(mcse, self.square_sums, np.sqrt(self.fourth_power_sums))


def pool_segment_means(segments: Sequence[SegmentMeans]) -> tuple[np.ndarray, np.ndarray]:
    """Pool the segments into one mean and MCSE, each of shape (quantity,).

    The MCSE is the larger of those within and between segments. The second detects autocorrelation
    that lasts longer than a segment.
    """
    if len(segments) == 1:
        return segments[0].mean, segments[0].mcse
    weights, means, mcses, chain_means = map(np.array, zip(*segments, strict=True))
    fractions = (weights / weights.sum())[:, None]
    mean = means[0] + (fractions * (means - means[0])).sum(axis=0)

    # Among many segments, a few may report an infinite variance by chance. If they are a minority,
    # they take the largest finite MCSE.
    is_infinite = np.isinf(mcses)
    max_finite_mcse = mcses.max(0, where=~is_infinite, initial=0)
    replacement = np.where(is_infinite.mean(axis=0) < 0.5, max_finite_mcse, np.inf)
    within_mcse = np.hypot.reduce(fractions * np.where(is_infinite, replacement, mcses))

    offsets = len(segments) * fractions * (chain_means - mean).swapaxes(0, 1)
    scale = get_binary_scale(np.abs(offsets).max(axis=(0, 1)))
    between_mcse = scale * compute_mcse(offsets / scale)
    return mean, np.maximum(within_mcse, between_mcse)


def compute_segment_plain_mean(
    values: ColumnValues, metadata: QuantityMetadata, draws: Draws
) -> tuple[SegmentMeans, PlainMean]:
    """Summarize one segment's (chain, draw, quantity) ``values`` for ``pool_plain_means``."""
    metadata = replace(metadata, is_event=metadata.is_event & is_binary(values))
    plain = PlainMean.from_values(values, metadata, draws)
    chain_offsets = [
        (values[..., columns] - plain.mean[columns]).mean(axis=1)
        for columns in make_column_slices(values)
    ]
    chain_means = plain.mean + np.hstack(chain_offsets)
    return SegmentMeans(draws.sample_count, plain.mean, plain.mcse, chain_means), plain


def pool_plain_means(
    segments: Sequence[tuple[SegmentMeans, PlainMean]], subsamples: Sequence[PlainMean]
) -> PlainMean:
    """Pool the plain means of consecutive segments.

    Parameters
    ----------
    segments
        The results of ``compute_segment_plain_mean``.
    subsamples
        Plain means of subsamples of all the draws, which can detect an infinite variance that short
        segments miss.
    """
    segment_means, plain_means = zip(*segments, strict=True)
    weights = [segment.weight for segment in segment_means]
    mean, mcse = pool_segment_means(segment_means)
    is_infinite = np.isinf([subsample.mcse for subsample in subsamples]).any(axis=0)
    mcse = np.where(is_infinite, np.inf, mcse)

    deviations = np.array([np.hypot(plain.sd, plain.mean - mean) for plain in plain_means])
    scale = get_binary_scale(deviations.max(axis=0))
    variance = np.average((deviations / scale) ** 2, axis=0, weights=weights)

    ess = np.sum([plain.ess for plain in plain_means], axis=0)
    is_defined = (mcse > 0) & np.isfinite(mcse) & (variance > 0)
    implied_ess = variance[is_defined] / (mcse / scale)[is_defined] ** 2
    ess[is_defined] = np.minimum(ess[is_defined], implied_ess)
    batch_errors = np.average(
        [plain.batch_errors for plain in plain_means], axis=0, weights=weights
    )
    return PlainMean(mean, mcse, scale * np.sqrt(variance), ess, batch_errors)
