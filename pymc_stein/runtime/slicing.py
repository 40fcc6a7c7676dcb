"""Deterministic subsets, chunks and flat views of the rows of an array."""

from itertools import pairwise

import numpy as np

from pymc_stein.runtime.columns import ColumnsView, ColumnValues

# Smaller chunks add call overhead, and larger ones exceed the CPU cache.
ELEMENTS_PER_CHUNK = 500_000


class FlatView:
    """A (sample, ...) view of a (chain, draw, ...) array, with the chains concatenated.

    Indexing copies at most the requested rows.

    Attributes
    ----------
    array
        The (chain, draw, ...) values.
    subset_indices
        The flat indices of the rows that the view exposes, or ``None`` for all rows.
    """

    def __init__(self, array: ColumnValues, subset_indices: np.ndarray | None = None) -> None:
        self.array = array
        self.subset_indices = subset_indices
        sample_count = array.shape[0] * array.shape[1]
        row_count = sample_count if subset_indices is None else len(subset_indices)
        self.shape = (row_count, *array.shape[2:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: np.ndarray | slice) -> np.ndarray:
        if self.subset_indices is not None:
            indices = self.subset_indices[indices]
        array = self.array
        if isinstance(array, ColumnsView):
            parts = [FlatView(array.apply_selections(part))[indices] for part in array.parts]
            return np.concatenate(parts, axis=-1, dtype=float)
        chain_count, draw_count, *value_shape = array.shape
        # With these strides, reshaping does not copy.
        if chain_count == 1 or array.strides[0] == draw_count * array.strides[1]:
            return array.reshape(chain_count * draw_count, *value_shape)[indices]
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(len(self)))
            if len(indices) == len(self):
                return array.reshape(self.shape)
        return array[np.divmod(indices, draw_count)]


def divide_rounding_up(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def subsample_evenly(rows: np.ndarray | FlatView, max_count: int) -> np.ndarray:
    """Select at most ``max_count`` evenly spaced rows."""
    return rows[np.linspace(0, len(rows) - 1, min(max_count, len(rows)), dtype=int)]


def compute_stride(chain_count: int, draw_count: int, max_sample_count: int) -> int:
    """Compute the stride within each chain that leaves at most ``max_sample_count`` draws in all.

    At least one draw per chain remains.
    """
    return divide_rounding_up(draw_count, max(max_sample_count // chain_count, 1))


def make_segment_slices(
    start: int, stop: int, chain_count: int, min_sample_count: int
) -> list[slice]:
    """Split the draws ``start:stop`` of each chain into segments of nearly equal length.

    Each segment holds at least ``min_sample_count`` draws over all chains. If there are too few
    draws for that, the result is one segment.
    """
    min_length = divide_rounding_up(min_sample_count, chain_count)
    segment_count = max((stop - start) // min_length, 1)
    edges = (start + (stop - start) * index // segment_count for index in range(segment_count + 1))
    return [slice(*bounds) for bounds in pairwise(edges)]


def make_chunk_slices(row_count: int, row_size: int, min_row_count: int = 128) -> list[slice]:
    """Split ``row_count`` rows of ``row_size`` elements into chunks that fit the CPU cache.

    Each chunk except the last has at least ``min_row_count`` rows.
    """
    chunk_size = max(ELEMENTS_PER_CHUNK // max(row_size, 1), min_row_count)
    starts = range(0, row_count, chunk_size)
    return [slice(start, min(start + chunk_size, row_count)) for start in starts]


def find_median_pair(values: np.ndarray) -> np.ndarray:
    """Find the two values whose mean is the median along the last axis, as (2, ...).

    ``values`` is reordered in place. One partition is several times faster than the two that
    ``np.median`` performs.
    """
    middle, remainder = divmod(values.shape[-1], 2)
    values.partition(middle)
    return np.array([values[..., : middle + remainder].max(axis=-1), values[..., middle]])
