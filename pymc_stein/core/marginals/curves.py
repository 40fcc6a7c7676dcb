"""Estimate densities and distribution functions on bins of equal width."""

import numpy as np

from pymc_stein.core.marginals.quantity_samples import QuantitySamples
from pymc_stein.core.marginals.ties import is_integer_valued

BIN_COUNT = 30  # More bins show finer detail, but each costs an estimate.
# The fraction of the draws excluded at each end. A heavy tail would leave one bin for the bulk.
TRIMMED_FRACTION = 0.002
LATTICE_TOLERANCE = 1e-3  # In lattice steps, for the rounding of floats.


def estimate_curves(
    samples: QuantitySamples, column_indices: np.ndarray, is_cdf: bool
) -> np.ndarray:
    """Estimate some columns' mean density in each bin, or if ``is_cdf`` the CDF at its right edge.

    Returns
    -------
    numpy.ndarray
        Both edges, the estimate, its MCSE and the plain estimate, with shape (5, bin, column).
        A lattice may need fewer bins, and the rest are then NaN.
    """
    edges = np.full((len(column_indices), BIN_COUNT + 1), np.nan)
    for row, column in zip(edges, column_indices, strict=True):
        column_edges = compute_bin_edges(samples, column)
        row[: len(column_edges)] = column_edges
    indices, bins = np.nonzero(~np.isnan(edges[:, 1:]))
    left = edges[indices, bins]
    right = edges[indices, bins + 1]
    estimate = samples.estimate_probabilities(
        column_indices[indices], right, None if is_cdf else left
    )
    edge_errors = np.array([compute_edge_error(samples, column) for column in column_indices])
    mcse = np.hypot(estimate.mcse, edge_errors[indices] * np.sqrt(1 if is_cdf else 2))
    statistics = np.array([estimate.value, mcse, estimate.get_plain_mean().mean])
    if not is_cdf:
        statistics = statistics / (right - left)
    table = np.full((5, BIN_COUNT, len(column_indices)), np.nan)
    table[:, bins, indices] = left, right, *statistics
    if is_cdf:
        _, _, cdf, _, _ = table
        cdf[:] = np.maximum.accumulate(cdf)
    return table


def compute_bin_edges(samples: QuantitySamples, column: int) -> np.ndarray:
    """Compute at most ``BIN_COUNT + 1`` edges. On a lattice, bins hold equally many points."""
    levels = np.array([TRIMMED_FRACTION, 0.1, 0.9, 1 - TRIMMED_FRACTION])
    low, first_decile, last_decile, high = samples.get_empirical_quantiles(np.array(column), levels)
    if last_decile > first_decile:
        margin = 3 * (last_decile - first_decile)
        draws = samples.sorted_values[column]
        # Drawn values, so that they are points of any lattice.
        low = max(low, draws[draws.searchsorted(first_decile - margin)])
        high = min(high, draws[draws.searchsorted(last_decile + margin, "right") - 1])
    step = find_lattice_step(samples, column)
    if step is None and high > low:
        return np.linspace(np.nextafter(low, -np.inf), high, BIN_COUNT + 1)
    step = step or abs(low) or 1.0
    point_count = round((high - low) / step) + 1
    points_per_bin = np.ceil(point_count / BIN_COUNT)
    bin_count = np.ceil(point_count / points_per_bin)
    return low + step * (points_per_bin * np.arange(bin_count + 1) - 0.5)


def find_lattice_step(samples: QuantitySamples, column: int) -> float | None:
    """Find the spacing of a uniform lattice that holds all of a column's draws, if there is one."""
    if not samples.ties[column].is_discrete:
        return None
    distinct = np.unique(samples.sorted_values[column])
    if is_integer_valued(distinct):
        return float(max(np.gcd.reduce(np.diff(distinct).astype(np.int64)), 1))
    spacings = np.diff(distinct)
    # Sums of the same terms in another order differ in their last digits.
    spacings = spacings[spacings > 1e-12 * np.abs(distinct).max()]
    if not len(spacings):
        return None
    multiples = spacings / spacings.min()
    if np.abs(multiples - multiples.round()).max() > LATTICE_TOLERANCE:
        return None
    return float(spacings.sum() / multiples.round().sum())


def compute_edge_error(samples: QuantitySamples, column: int) -> float:
    """Compute the error in a probability from the position of one bin edge.

    Control variates that use a level set matched by rank locate an edge only between two draws.
    In a gap or on a lattice, interpolation does not narrow that down, and no residual shows it.
    """
    level_map = samples.level_maps[column]
    if level_map is None or level_map.is_identity:
        return 0.0
    return samples.ties[column].multiplicity / len(samples.resampled_indices)
