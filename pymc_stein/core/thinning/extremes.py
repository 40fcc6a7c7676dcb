"""Statistics over the elements of each draw, which thinning balances as additional marginals.

Each marginal alone rounds its tail mass to an integer number of thinned draws, and all marginals
would round in the same direction. Maxima, norms and counts over many elements would then be biased.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from pymc_stein.runtime.slicing import FlatView, make_chunk_slices
from pymc_stein.runtime.threads import map_in_threads

EXCEEDANCE_Z_THRESHOLD = 2.5  # Exceedances of a higher threshold are too rare to balance.
MIN_ELEMENTS = 4  # Variables with fewer elements show no bias.
MAX_VARIABLES = 6  # The statistics of each variable cost as much as 9 marginals.


def compute_extreme_statistics(
    marginals: FlatView, indices: np.ndarray, weights: np.ndarray, variable_sizes: Sequence[int]
) -> np.ndarray:
    """Compute the statistics of each of the largest variables, and of all variables together.

    Parameters
    ----------
    marginals
        The values, as (sample, marginal).
    indices, weights
        The rows to use and the weight of each.
    variable_sizes
        The number of marginals of each variable.

    Returns
    -------
    numpy.ndarray
        The statistics, as (statistic, index).
    """
    edges = np.cumsum([0, *variable_sizes])
    largest_variables = np.argsort(variable_sizes, kind="stable")[-MAX_VARIABLES:]
    bounds = [(edges[variable], edges[variable + 1]) for variable in largest_variables]
    unique_bounds = dict.fromkeys([*bounds, (0, edges[-1])])
    spans = [slice(start, stop) for start, stop in unique_bounds if stop - start >= MIN_ELEMENTS]
    if not spans:
        return np.empty((0, len(indices)))
    chunks = make_chunk_slices(len(indices), edges[-1], 8)
    origin = marginals[indices[:1]]

    def sum_powers(chunk: slice) -> np.ndarray:
        offsets = marginals[indices[chunk]] - origin
        first_moment = weights[chunk] @ offsets
        second_moment = weights[chunk] @ np.square(offsets, out=offsets)
        return np.array([first_moment, second_moment])

    mean_offset, mean_square = reduce(np.add, map_in_threads(sum_powers, chunks))
    mean = origin + mean_offset
    variance = mean_square - mean_offset**2
    sd = np.sqrt(np.where(variance > 0, variance, 1))

    def compute_chunk(chunk: slice) -> np.ndarray:
        values = marginals[indices[chunk]]
        standardized = (values - mean) / sd
        return np.vstack(
            [compute_row_statistics(values[:, span], standardized[:, span]) for span in spans]
        )

    return np.hstack(list(map_in_threads(compute_chunk, chunks)))


def compute_row_statistics(values: np.ndarray, standardized: np.ndarray) -> list[np.ndarray]:
    """Compute the extremes, sum, norms and exceedance counts of each row of (sample, element)."""
    return [
        values.min(axis=1),
        values.max(axis=1),
        standardized.min(axis=1),
        standardized.max(axis=1),
        standardized.sum(axis=1),
        np.abs(standardized).sum(axis=1),
        np.sqrt(np.einsum("ij,ij->i", standardized, standardized)),
        np.count_nonzero(standardized > EXCEEDANCE_Z_THRESHOLD, axis=1),
        np.count_nonzero(standardized < -EXCEEDANCE_Z_THRESHOLD, axis=1),
    ]
