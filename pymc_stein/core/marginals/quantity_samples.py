"""The draws of some quantities, with an estimator for the mean of any function of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from pymc_stein.core.ess import compute_ess
from pymc_stein.core.level_sets import LevelSet, MarginalLevelMap
from pymc_stein.core.marginals.ties import Ties
from pymc_stein.core.stats.plain_mean import PlainMean, QuantityMetadata
from pymc_stein.runtime.columns import ColumnsView, ColumnValues
from pymc_stein.runtime.slicing import FlatView, make_chunk_slices

MAX_FRACTION_Z_SCORE = 5.0


class ColumnEstimate(NamedTuple):
    """Estimated means and their MCSEs, each with shape (column,).

    ``get_plain_mean`` computes the plain estimate lazily, because most callers do not need it.
    """

    value: np.ndarray
    mcse: np.ndarray
    get_plain_mean: Callable[[], PlainMean]


@dataclass(frozen=True, eq=False)
class QuantitySamples:
    """The draws of a batch of quantities.

    Attributes
    ----------
    values
        The draws, with shape (chain, draw, quantity).
    metadata, level_maps
        The known properties of each quantity, and any map from its thresholds to level sets.
    resampled_indices
        Flat indices of equally weighted draws, which exclude the burn-in and give each mode its
        mass.
    estimate_means
        The control-variate estimator for (chain, draw, column) values with the given metadata.
    """

    values: np.ndarray
    metadata: QuantityMetadata
    level_maps: Sequence[MarginalLevelMap | None]
    resampled_indices: np.ndarray
    estimate_means: Callable[[ColumnValues, QuantityMetadata], ColumnEstimate]

    @cached_property
    def sorted_values(self) -> np.ndarray:
        """The resampled draws in increasing order, with shape (quantity, rank)."""
        sorted_values = np.array(FlatView(self.values)[self.resampled_indices].T, order="C")
        sorted_values.sort()
        return sorted_values

    @cached_property
    def ties(self) -> list[Ties]:
        """Each quantity's point masses and repeated draws."""
        return [
            Ties.from_draws(self.values[..., column], draws)
            for column, draws in enumerate(self.sorted_values)
        ]

    def count_draws(
        self, column_indices: np.ndarray, thresholds: np.ndarray, side: Literal["left", "right"]
    ) -> np.ndarray:
        """Count each column's draws below its threshold; for ``side="right"``, also those at it."""
        pairs = zip(column_indices, thresholds, strict=True)
        return np.array(
            [self.sorted_values[column].searchsorted(value, side) for column, value in pairs]
        )

    def compute_event_ess(self, column_indices: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Compute the ESS, within chains, of the event that a column is at most its threshold.

        Differences between chains are left to the MCSE of :meth:`estimate_probabilities`, which
        accounts for separate modes with known masses.
        """
        ess_batches = []
        for batch in make_chunk_slices(len(column_indices), len(self.resampled_indices)):
            events = self.values[..., column_indices[batch]] <= thresholds[batch]
            ess_batches.append(compute_ess(events - events.mean(axis=1, keepdims=True)))
        return np.minimum(np.concatenate(ess_batches), len(self.resampled_indices))

    def get_empirical_quantiles(self, column_indices: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return each column's smallest draw at which its empirical CDF reaches its level."""
        ranks = np.ceil(levels * len(self.resampled_indices) - 1e-9).astype(int) - 1
        return self.sorted_values[column_indices, ranks.clip(0, len(self.resampled_indices) - 1)]

    def estimate_probabilities(
        self, column_indices: np.ndarray, highs: np.ndarray, lows: np.ndarray | None = None
    ) -> ColumnEstimate:
        """Estimate the probability that each column is in ``(low, high]``.

        An estimate outside the confidence interval of the fraction of draws in that range is
        replaced by that fraction, with an MCSE that covers both. All arrays have shape (entry,).
        """
        events = np.empty((len(column_indices), *self.values.shape[:2]), bool)
        level_sets: list[tuple[LevelSet, ...]] = []
        for entry, column in enumerate(column_indices):
            values = self.values[..., column]
            thresholds = [highs[entry]]
            events[entry] = values <= highs[entry]
            if lows is not None:
                thresholds.append(lows[entry])
                events[entry] &= values > lows[entry]
            level_map = self.level_maps[column]
            level_sets.append(tuple(map(level_map.make_level_set, thresholds)) if level_map else ())
        metadata = QuantityMetadata.from_events(np.ones(len(column_indices), bool))
        metadata = metadata.replace_level_sets(level_sets)
        estimate = self.estimate_means(ColumnsView([np.moveaxis(events, 0, -1)]), metadata)

        counts = self.count_draws(column_indices, highs, "right")
        if lows is not None:
            counts -= self.count_draws(column_indices, lows, "right")
        draw_count = len(self.resampled_indices)
        return reconcile_with_fraction(estimate, counts / draw_count, draw_count)


def reconcile_with_fraction(
    estimate: ColumnEstimate, fraction: np.ndarray, draw_count: int
) -> ColumnEstimate:
    """Replace the probabilities in ``estimate`` that the ``fraction`` of the draws contradicts."""
    difference = np.abs(estimate.value - fraction)
    variance = np.maximum(fraction * (1 - fraction), estimate.value * (1 - estimate.value))
    mcse = np.hypot(estimate.mcse, np.sqrt(variance / draw_count))
    # Independent draws give the narrowest interval, so most calls need no ESS.
    if (difference <= MAX_FRACTION_Z_SCORE * mcse).all():
        return estimate
    mcse = np.maximum(mcse, estimate.get_plain_mean().conservative_mcse)
    is_contradicted = difference > MAX_FRACTION_Z_SCORE * mcse
    return ColumnEstimate(
        np.where(is_contradicted, fraction, estimate.value),
        np.where(is_contradicted, difference / 2, estimate.mcse),
        estimate.get_plain_mean,
    )
