"""Build the kernel that compares the marginals of the thinned and of all the weighted draws."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from pymc_stein.core.kernel.interface import MarginalKernel
from pymc_stein.core.kernel.marginal_terms import CROSS_TERM, LINEAR_TERM
from pymc_stein.runtime.slicing import make_chunk_slices, subsample_evenly
from pymc_stein.runtime.threads import map_in_threads

# The weight of each squared discrepancy, after scaling it to equal 1 for one random draw.
ENERGY_WEIGHT = 1.25
MEAN_WEIGHT = 0.6
VARIANCE_WEIGHT = 0.35
COVARIANCE_WEIGHT = 0.25
MAX_DIM_FOR_COVARIANCES = 1500
MAX_COST_FOR_COVARIANCES = 2e10
# The total is divided among the marginals. The error of a mean distance is about the square of a
# bin's mass.
TOTAL_BIN_COUNT = 2**16
MIN_BIN_COUNT = 2**11


@dataclass(frozen=True)
class Histograms:
    """The distribution of the leading marginals over all draws, when only a subsample is loaded.

    Attributes
    ----------
    centers, masses
        The mean value and the mass of each bin, as (marginal, bin).
    weight_adjustments
        Signed weights on the loaded draws that refine the histograms, as (sample,).
    """

    centers: np.ndarray
    masses: np.ndarray
    weight_adjustments: np.ndarray

    def concatenate_bins(
        self, marginal_index: int, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Append a marginal's nonempty bins to its loaded values, and return values and weights."""
        is_nonempty = self.masses[marginal_index] > 0
        centers = self.centers[marginal_index, is_nonempty]
        masses = self.masses[marginal_index, is_nonempty]
        return np.concatenate([values, centers]), np.concatenate([self.weight_adjustments, masses])


def build_marginal_kernel(
    read_marginals: Callable[[slice], np.ndarray],
    marginal_weights: np.ndarray,
    draw_weights: np.ndarray,
    thinned_count: int,
    candidates: np.ndarray,
    dtype: type = float,
    histograms: Histograms | None = None,
    has_covariances: bool = True,
) -> MarginalKernel:
    """Build the marginal kernel between the candidates, and its mean under the weighted draws.

    Parameters
    ----------
    read_marginals
        Returns a slice of the marginals, as (sample, marginal).
    marginal_weights
        The weight of each marginal in the kernel, as (marginal,).
    draw_weights
        The weight of each draw, as (sample,).
    thinned_count
        The number of draws that will be selected.
    candidates
        The indices of the draws that may be selected.
    dtype
        The dtype of the kernel's ``values``.
    histograms
        If given, these replace ``draw_weights`` for the marginals that they cover.
    has_covariances
        Whether to include the cross term, which balances the covariances.
    """
    # Importing Numba is slow, so the import is deferred.
    from pymc_stein.core.thinning.marginal_loops import compute_mean_distances, standardize_in_place

    marginal_count = len(marginal_weights)
    sample_count = len(draw_weights)
    # The covariances use a subset of the marginals and of the draws, to bound their cost.
    max_covariance_dim = MAX_DIM_FOR_COVARIANCES if has_covariances else 0
    covariance_indices = subsample_evenly(np.arange(marginal_count), max_covariance_dim)
    stride = int(sample_count * len(covariance_indices) ** 2 / MAX_COST_FOR_COVARIANCES) + 1
    strided_weights = draw_weights[::stride]
    strided_values = np.zeros((len(covariance_indices), len(strided_weights)), np.float32)
    candidate_values: np.ndarray = np.empty((marginal_count, len(candidates)), dtype)
    term_weights = np.zeros((4, marginal_count))
    bin_count = max(TOTAL_BIN_COUNT // marginal_count, MIN_BIN_COUNT)
    # One thinned draw beyond this limit would contribute more than the whole variance. Without
    # clipping, the few largest draws of a heavy tail would determine the moments to match.
    clip_limit = max(np.sqrt(thinned_count), 4.0)

    def process_chunk(chunk: slice) -> np.ndarray:
        """Fill in some marginals, and return their terms of the diagonal and the mean embedding."""
        standardized = np.array(read_marginals(chunk).T, order="C")
        chunk_size = len(standardized)
        bins = np.empty((bin_count, 4))
        values, distances = np.zeros((2, chunk_size, len(candidates)))
        is_varying = standardized.min(axis=1) < standardized.max(axis=1)
        variances_of_square = np.ones(chunk_size)
        mean_distances = np.ones(chunk_size)
        for row in np.flatnonzero(is_varying):
            u = standardized[row]
            weights = draw_weights
            if histograms and chunk.start + row < len(histograms.masses):
                u, weights = histograms.concatenate_bins(chunk.start + row, u)
            variances_of_square[row] = standardize_in_place(u, weights, clip_limit) - 1
            standardized[row] = u[:sample_count]
            values[row] = u[candidates]
            mean_distances[row] = compute_mean_distances(
                u, weights, bins, values[row], distances[row]
            )
        standardized[~is_varying] = 0
        is_in_chunk = (chunk.start <= covariance_indices) & (covariance_indices < chunk.stop)
        covariance_rows = covariance_indices[is_in_chunk] - chunk.start
        strided_values[is_in_chunk] = standardized[covariance_rows, ::stride]
        candidate_values[chunk] = values

        chunk_weights = marginal_weights[chunk] * is_varying
        energy = ENERGY_WEIGHT * chunk_weights / mean_distances
        linear = MEAN_WEIGHT * chunk_weights
        quadratic = VARIANCE_WEIGHT * chunk_weights / np.maximum(variances_of_square, 1)
        term_weights[:CROSS_TERM, chunk] = (energy, linear, quadratic)
        squares = values**2
        embedding = quadratic @ squares - energy @ distances
        for row in np.flatnonzero(has_point_mass(values) & is_varying):
            # Shift a random mass of up to half a thinned draw between the minimum and the
            # maximum, so that the counts of discrete values are rounded without bias.
            rng = np.random.default_rng([chunk.start + row, int(standardized[row].argmax())])
            lower = standardized[row].min()
            upper = standardized[row].max()
            shifted_mass = (rng.random() - 0.5) / thinned_count
            slope = 2 * energy[row] + (upper - lower) * linear[row]
            curvature = quadratic[row] * (upper**2 - lower**2)
            embedding += shifted_mass * (slope * values[row] + curvature * squares[row])
        diagonal = linear @ squares
        diagonal += quadratic @ np.square(squares, out=squares)
        return np.array([diagonal, embedding])

    # Small chunks stay in the CPU cache, and balance the load of the threads.
    chunks = make_chunk_slices(marginal_count, 4 * sample_count, 1)
    diagonal, mean_embedding = reduce(np.add, map_in_threads(process_chunk, chunks))
    kernel = MarginalKernel(candidate_values.T, term_weights, diagonal, mean_embedding)
    if has_covariances:
        add_covariances(
            kernel,
            covariance_indices,
            marginal_weights[covariance_indices],
            strided_values,
            strided_weights,
        )
    return kernel


def add_covariances(
    kernel: MarginalKernel,
    marginal_indices: np.ndarray,
    marginal_weights: np.ndarray,
    standardized: np.ndarray,
    draw_weights: np.ndarray,
) -> None:
    """Add the cross term ``(Σₖ w₃uv)²`` to the weights, diagonal and embedding of ``kernel``.

    Parameters
    ----------
    marginal_indices, marginal_weights
        The marginals to include and the weight of each, as (marginal,).
    standardized, draw_weights
        Their (marginal, sample) values at the draws that estimate the covariance, and the
        (sample,) weights of those draws.
    """
    candidate_values = kernel.values.T
    dtype = kernel.values.dtype
    marginal_count = len(marginal_indices)
    is_varying = kernel.weights[LINEAR_TERM, marginal_indices] != 0
    marginal_weights = marginal_weights * is_varying
    cast_weights = marginal_weights.astype(dtype)
    draw_weights = draw_weights / draw_weights.sum()

    def sum_products(chunk: slice) -> tuple[float, np.ndarray]:
        values = standardized[:, chunk].astype(dtype)
        diagonal_sum = draw_weights[chunk] @ (cast_weights @ values**2) ** 2
        values *= np.sqrt(draw_weights[chunk]).astype(dtype)
        return diagonal_sum, values @ values.T

    covariance = np.zeros((marginal_count, marginal_count))
    mean_diagonal = 0.0
    chunks = make_chunk_slices(len(draw_weights), marginal_count, 500)
    for diagonal_sum, products in map_in_threads(sum_products, chunks):
        mean_diagonal += diagonal_sum
        covariance += products
    # Over all the draws the variances are 1, so rescale those of this subsample to 1.
    sd = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))
    covariance /= np.outer(sd, sd)
    single_draw_discrepancy = mean_diagonal - marginal_weights @ covariance**2 @ marginal_weights
    normalizer = max(single_draw_discrepancy, marginal_weights @ marginal_weights) or 1.0
    factor = COVARIANCE_WEIGHT / normalizer
    kernel.weights[CROSS_TERM, marginal_indices] = np.sqrt(factor) * marginal_weights
    covariance = covariance.astype(dtype, copy=False)

    def add_cross_terms(chunk: slice) -> None:
        values = candidate_values[marginal_indices, chunk]
        weighted = values * cast_weights[:, None]
        kernel.diagonal[chunk] += factor * np.einsum("ki,ki->i", weighted, values) ** 2
        quadratic_form = np.einsum("ki,ki->i", covariance @ weighted, weighted)
        kernel.mean_embedding[chunk] += factor * quadratic_form

    chunks = make_chunk_slices(candidate_values.shape[1], marginal_count, 500)
    list(map_in_threads(add_cross_terms, chunks))


def has_point_mass(values: np.ndarray) -> np.ndarray:
    """Test each row of (marginal, sample) values for a value that a quarter of the draws share."""
    subsample = np.sort(subsample_evenly(values.T, 256).T)
    sample_count = subsample.shape[1]
    quarter = sample_count // 4
    return (subsample[:, quarter:] == subsample[:, : sample_count - quarter]).any(axis=1)
