"""A lazy concatenation of arrays along their last axis."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np


class ColumnsView:
    """A view that acts like the (chain, draw, column) float concatenation of ``parts``.

    ``view[chains, draws]`` returns another view and copies nothing. ``view[..., start:stop]``
    returns an array.

    Attributes
    ----------
    parts
        The (chain, draw, column) arrays to concatenate.
    selections
        The ``(chains, draws)`` indices to apply to each part, in order.
    edges
        The first column of each part, followed by the total column count.
    """

    def __init__(self, parts: Sequence[np.ndarray], selections: tuple[Any, ...] = ()) -> None:
        self.parts = parts
        self.selections = selections
        self.edges = list(accumulate((part.shape[2] for part in parts), initial=0))
        sample_shape = self.apply_selections(parts[0][..., :0]).shape[:2]
        self.shape = (*sample_shape, self.edges[-1])

    def apply_selections(self, array: np.ndarray) -> np.ndarray:
        for selection in self.selections:
            array = array[selection]
        return array

    def __getitem__(self, index: tuple[Any, slice]) -> Any:
        if index[0] is not Ellipsis:
            return ColumnsView(self.parts, (*self.selections, index))
        start, stop, _ = index[1].indices(self.shape[2])
        overlapping = slice(bisect_right(self.edges, start) - 1, bisect_left(self.edges, stop))
        selected = [
            self.apply_selections(part[..., max(start - offset, 0) : stop - offset])
            for part, offset in zip(self.parts[overlapping], self.edges[overlapping], strict=True)
        ]
        return np.concatenate(selected, axis=-1, dtype=float)


ColumnValues: TypeAlias = np.ndarray | ColumnsView
