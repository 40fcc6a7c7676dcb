"""Estimate the sample mean of each quantity, without control variates, and its MCSE."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pymc_stein.core.draws import Draws, to_chain_major, to_quantity_major
from pymc_stein.core.ess import compute_ess, compute_weights_ess
from pymc_stein.core.level_sets import LevelSet
from pymc_stein.core.stats.mcse import (
    compute_batch_sums,
    compute_proportion_mcse,
    compute_student_factor,
)
from pymc_stein.core.stats.scaling import get_binary_scale
from pymc_stein.core.stats.tails import has_heavy_weights, has_infinite_variance
from pymc_stein.runtime.columns import ColumnValues
from pymc_stein.runtime.threads import map_in_threads

MIN_EVENT_COUNT = 10  # With fewer events, a normal interval does not cover.
ELEMENTS_PER_BATCH = 128_000  # A batch of this size fits the cache.
MIN_COLUMNS_PER_BATCH = 48
MAX_ELEMENTS_PER_BATCH = 4_000_000


def make_column_slices(values: ColumnValues) -> list[slice]:
    """Split the columns of (chain, draw, column) ``values`` into batches of bounded memory."""
    sample_count = values.shape[0] * values.shape[1]
    min_batch_size = min(MIN_COLUMNS_PER_BATCH, MAX_ELEMENTS_PER_BATCH // sample_count)
    batch_size = max(ELEMENTS_PER_BATCH // sample_count, min_batch_size, 1)
    return [slice(start, start + batch_size) for start in range(0, values.shape[2], batch_size)]


def is_binary(values: ColumnValues) -> np.ndarray:
    """Return which columns of (chain, draw, column) ``values`` contain only zeros and ones."""
    batches = (values[..., batch] for batch in make_column_slices(values))
    return np.concatenate([((batch == 0) | (batch == 1)).all(axis=(0, 1)) for batch in batches])


def is_event(
    values: np.ndarray, axis: tuple[int, ...] | None, has_graph: bool = False
) -> np.ndarray:
    """Return whether (chain, draw, ...) ``values`` are indicators, reducing over ``axis``.

    An indicator's mean is a probability, with an error, even if its draws are all equal. Floats
    that are all equal count as a constant instead, unless they are zeros and no graph is available
    to analyze, that is, ``has_graph`` is false.
    """
    if values.dtype.kind == "b":
        return np.ones_like(values.any(axis))
    # The first draw excludes most quantities, without a pass over all draws.
    if not np.isin(values[0, 0], (0, 1)).any():
        values = values[:1, :1]
    is_zero = values == 0
    is_one = values == 1
    is_indicator = (is_zero | is_one).all(axis)
    if values.dtype.kind != "f":
        return is_indicator
    is_constant = is_one.all(axis) | (is_zero.all(axis) & has_graph)
    return is_indicator & ~is_constant


def is_probability(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return whether each range from ``low`` to ``high`` lies in [0, 1], up to rounding."""
    return (low >= -1e-12 * high) & (high <= 1 + 1e-12)


class PerQuantityRecord:
    """A base for dataclasses whose fields are arrays with a leading quantity axis."""

    @classmethod
    def concatenate_records(cls, records: Sequence[Self]) -> Self:
        arrays_by_field = zip(*(vars(record).values() for record in records), strict=True)
        return cls(*(np.concatenate(arrays) for arrays in arrays_by_field))

    def __getitem__(self, indices: slice | np.ndarray) -> Self:
        return type(self)(*(array[indices] for array in vars(self).values()))


@dataclass(frozen=True)
class QuantityMetadata(PerQuantityRecord):
    """Known properties of the quantities. Each field has shape (quantity,).

    Attributes
    ----------
    is_event, is_bounded
        Whether the quantity is an indicator, and whether it is bounded.
    unobserved_jump
        The size of any discontinuity in the quantity that no draw crossed.
    level_sets
        A tuple of the level sets on which to build the quantity's control variates.
    interaction_counts
        The number of other coordinates with which those control variates interact.
    """

    is_event: np.ndarray
    is_bounded: np.ndarray
    unobserved_jump: np.ndarray
    level_sets: np.ndarray
    interaction_counts: np.ndarray

    @classmethod
    def from_events(cls, is_event: np.ndarray) -> Self:
        """Build the metadata for quantities of which only the mask ``is_event`` is known."""
        quantity_count = len(is_event)
        return cls(
            is_event=is_event,
            is_bounded=is_event,
            unobserved_jump=np.zeros(quantity_count),
            level_sets=np.fromiter([()] * quantity_count, object),
            interaction_counts=np.zeros(quantity_count, int),
        )

    def replace_level_sets(self, level_sets: Iterable[tuple[LevelSet, ...]]) -> Self:
        return replace(self, level_sets=np.fromiter(level_sets, object))


@dataclass(frozen=True)
class PlainMean(PerQuantityRecord):
    """The sample statistics of each quantity, under the draws' importance weights if any.

    Attributes
    ----------
    mean, mcse, sd, ess
        Each has shape (quantity,). The MCSE is infinite if the variance is.
    batch_errors
        The contribution of each batch of draws to the mean's error, with shape (quantity, batch).
    """

    mean: np.ndarray
    mcse: np.ndarray
    sd: np.ndarray
    ess: np.ndarray
    batch_errors: np.ndarray

    @classmethod
    def from_values(cls, values: ColumnValues, metadata: QuantityMetadata, draws: Draws) -> Self:
        """Compute the statistics of (chain, draw, quantity) ``values``, in parallel batches."""
        records = map_in_threads(
            lambda batch: cls.from_batch(values[..., batch], metadata[batch], draws),
            make_column_slices(values),
        )
        return cls.concatenate_records(list(records))

    @classmethod
    def from_batch(cls, values: np.ndarray, metadata: QuantityMetadata, draws: Draws) -> Self:
        """Compute the statistics of one batch of (chain, draw, quantity) ``values``."""
        sample_count = draws.sample_count
        weights = None if draws.weights is None else draws.weights.ravel()
        # Offsets from the first draw make the mean of a constant exact.
        offsets = to_quantity_major(values) - values[0, 0, :, None]
        mean_offset = np.average(offsets, axis=1, weights=weights)
        mean = values[0, 0] + mean_offset
        offsets -= mean_offset[:, None]
        low = mean + offsets.min(axis=1)
        high = mean + offsets.max(axis=1)
        scale = get_binary_scale(high - low)
        offsets /= scale[:, None]

        influence = offsets if weights is None else offsets * weights
        ess = compute_ess(to_chain_major(influence, draws.chain_count))
        mcse = scale * np.linalg.norm(influence, axis=1) / np.sqrt(max(sample_count - 1, 1) * ess)
        if weights is not None:
            ess *= compute_weights_ess(weights) / sample_count

        is_rare = metadata.is_event & (np.minimum(mean, 1 - mean) * ess < MIN_EVENT_COUNT)
        if is_rare.any():
            # A rare event's own ESS does not show how well the chains mix.
            rare_ess = np.minimum(ess[is_rare], draws.min_ess)
            rare_mcse = compute_proportion_mcse(mean[is_rare], rare_ess)
            mcse[is_rare] = np.maximum(mcse[is_rare], rare_mcse)

        # With weights, even a bounded quantity has an unbounded influence.
        unbounded = np.flatnonzero(~metadata.is_bounded | (weights is not None))
        if unbounded.size:
            in_unit_interval = is_probability(low, high) & (weights is None)
            is_infinite = has_infinite_variance(
                influence[unbounded].T, draws, in_unit_interval[unbounded]
            )
            mcse[unbounded[is_infinite]] = np.inf
        if has_heavy_weights(draws):
            # The posterior has mass outside the range of the draws, whatever their values are.
            mcse[(high > low) | metadata.is_event] = np.inf

        sd = scale * np.sqrt(np.einsum("ij,ij->i", influence, offsets) / sample_count)
        batch_errors = scale[:, None] * compute_batch_sums(influence) / sample_count
        return cls(mean, mcse, sd, ess, batch_errors)

    @property
    def conservative_mcse(self) -> np.ndarray:
        """The MCSE, increased by Student's factor for its ESS."""
        return self.mcse * compute_student_factor(self.ess)
