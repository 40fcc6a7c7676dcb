"""Balanced thinning: minimize the Stein discrepancy plus the discrepancies of the marginals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_stein.core.checks.weighted_sample import WeightedSample
from pymc_stein.core.kernel.base_kernel import BaseKernel
from pymc_stein.core.kernel.objective import map_to_first_occurrences
from pymc_stein.core.kernel.preconditioner import KernelSpace, Metric, Preconditioner, fit_metric
from pymc_stein.core.kernel.stein_kernel import create_stein_kernel
from pymc_stein.core.stats.tails import rank_normalize
from pymc_stein.core.thinning.extremes import compute_extreme_statistics
from pymc_stein.core.thinning.marginal_kernel import Histograms, build_marginal_kernel
from pymc_stein.runtime.columns import ColumnValues
from pymc_stein.runtime.slicing import FlatView, make_chunk_slices
from pymc_stein.runtime.threads import map_in_threads

# Each sweep takes as long as the greedy selection, and gains less than the previous sweep.
SWEEP_COUNT = 3
# A larger weight preserves the posterior's width better, at the expense of the marginals.
SCORE_NORM_WEIGHT = 0.05
# A variable's weight is this power of its size. A lower power favors scalars over vector elements.
VARIABLE_SIZE_EXPONENT = 0.5
# The total weight of the extreme statistics is n / (n + this), for n marginals.
HALF_WEIGHT_MARGINAL_COUNT = 100
# With more marginals, the easiest way to balance the means is to select the anticorrelated
# neighbors that NUTS produces, which biases the covariances. Every second draw is then skipped.
MAX_MARGINALS_WITHOUT_STRIDE = 100
# All the draws define the distribution to match, but more candidates hardly improve the selection.
MIN_CANDIDATES = 8000
CANDIDATES_PER_THINNED_DRAW = 20
# From this dimension, the sums over coordinates dominate the time, so whitened draws use float32.
# Its rounding is far below the differences between candidates, unless a squared score overflows.
MIN_FLOAT32_DIM = 20
MAX_FLOAT32_SQUARED_NORM = 1e30


def count_candidates(thinned_count: int) -> int:
    return max(MIN_CANDIDATES, CANDIDATES_PER_THINNED_DRAW * thinned_count)


def select_balanced(
    sample: WeightedSample,
    marginals: ColumnValues,
    variable_sizes: Sequence[int],
    histograms: Histograms | None,
    thinned_count: int,
    base_kernel: BaseKernel,
    preconditioner: Preconditioner,
) -> np.ndarray:
    """Select the draws that minimize the sum of the squared Stein and marginal discrepancies.

    Parameters
    ----------
    sample
        The weighted draws to select from.
    marginals
        The values whose distributions to preserve, as (chain, draw, marginal).
    variable_sizes
        The number of marginals of each variable.
    histograms
        The marginals of all the draws, if ``sample`` is a subsample of them.

    Returns
    -------
    numpy.ndarray
        Indices into the rows of ``sample``, as (thinned_count,).
    """
    # Choose the candidates, and build the Stein kernel between them.
    marginal_count = marginals.shape[2]
    resampled, resampled_weights = select_candidates(
        sample.weights, count_candidates(thinned_count)
    )
    needs_stride = (
        marginal_count > MAX_MARGINALS_WITHOUT_STRIDE and len(resampled) >= 4 * thinned_count
    )
    strided = np.arange(0, len(resampled), 2 if needs_stride else 1)
    candidates = resampled[strided]
    x = sample.make_flat_view(sample.post_burn_in.x)
    score = sample.make_flat_view(sample.post_burn_in.score)
    metric = fit_metric(x, preconditioner)
    squared_score_norms = compute_squared_score_norms(score, metric)
    uses_float32 = (
        isinstance(preconditioner, str)
        and preconditioner == "whiten"
        and squared_score_norms.max() < MAX_FLOAT32_SQUARED_NORM
        and x.shape[1] >= MIN_FLOAT32_DIM
    )
    dtype = np.float32 if uses_float32 else float
    stein_kernel = create_stein_kernel(
        build_candidate_space(metric, x, score, candidates, dtype), base_kernel
    )

    # Build the kernel of the marginals. The Stein discrepancy favors small scores, which narrows
    # the directions that the data constrain, so the score norm is one more marginal.
    element_weights = np.maximum(variable_sizes, 1) ** (VARIABLE_SIZE_EXPONENT - 1)
    marginal_weights = np.repeat(element_weights, variable_sizes)
    marginal_weights = np.append(marginal_weights / marginal_weights.sum(), SCORE_NORM_WEIGHT)

    def read_marginals(chunk: slice) -> np.ndarray:
        columns = []
        if chunk.start < marginal_count:
            columns.append(sample.take_rows(marginals[..., chunk]))
        if chunk.stop == len(marginal_weights):
            return np.column_stack([*columns, rank_normalize(squared_score_norms)])
        return columns[0]

    marginal_kernel = build_marginal_kernel(
        read_marginals,
        marginal_weights,
        sample.weights,
        thinned_count,
        candidates,
        dtype,
        histograms,
    )
    extremes = compute_extreme_statistics(
        sample.make_flat_view(marginals), resampled, resampled_weights, variable_sizes
    )
    if len(extremes):
        total_weight = sum(variable_sizes) / (sum(variable_sizes) + HALF_WEIGHT_MARGINAL_COUNT)
        marginal_kernel += build_marginal_kernel(
            lambda chunk: extremes[chunk].T,
            np.full(len(extremes), total_weight / len(extremes)),
            resampled_weights,
            thinned_count,
            strided,
            dtype,
            has_covariances=False,
        )

    # Select greedily under the sum of the kernels, then improve the selection with sweeps.
    mean_diagonal = np.average(stein_kernel.diagonal, weights=resampled_weights[strided])
    stein_weight = 1 / mean_diagonal if mean_diagonal else 0.0
    initial_values = stein_weight * stein_kernel.diagonal + marginal_kernel.diagonal
    with stein_kernel.create_objective(
        initial_values, stein_weight, marginal_kernel, cache_size=thinned_count
    ) as objective:
        selected = objective.select_indices(
            thinned_count, reward=2 * marginal_kernel.mean_embedding, sweep_count=SWEEP_COUNT
        )

    candidate_marginals = marginal_kernel.values[:, : len(marginal_weights) - 1]
    if x.shape[1]:
        keys = sample.make_flat_view(sample.post_burn_in.x[..., :1])[candidates][:, 0]
    else:
        keys = candidate_marginals[:, 0]

    def get_candidate_rows(indices: np.ndarray) -> np.ndarray:
        return np.hstack([x[candidates[indices]], candidate_marginals[indices]])

    return candidates[map_to_first_occurrences(keys, get_candidate_rows, selected)]


def build_candidate_space(
    metric: Metric, x: FlatView, score: FlatView, candidates: np.ndarray, dtype: type
) -> KernelSpace:
    """Apply ``metric`` to the rows ``candidates``, in chunks to limit the temporary memory."""
    buffer: np.ndarray = np.empty((2, len(candidates), x.shape[1]), dtype)
    candidate_x, candidate_score = buffer

    def transform_chunk(chunk: slice) -> None:
        space = metric(x[candidates[chunk]], score[candidates[chunk]])
        candidate_x[chunk] = space.x
        candidate_score[chunk] = space.score

    list(map_in_threads(transform_chunk, make_chunk_slices(len(candidates), x.shape[1], 8)))
    return replace(metric(x[:0], score[:0]), x=candidate_x, score=candidate_score)


def select_candidates(weights: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Reduce weighted draws to at most ``max_count`` by systematic resampling.

    Return the distinct indices and the weight of each.
    """
    if len(weights) <= max_count:
        return np.arange(len(weights)), weights
    indices = weights.cumsum().searchsorted((np.arange(max_count) + 0.5) / max_count)
    indices, counts = np.unique(indices, return_counts=True)
    return indices, counts / max_count


def compute_squared_score_norms(score: FlatView, metric: Metric) -> np.ndarray:
    """Compute the squared norm of each score in the kernel space, as (sample,)."""

    def compute_chunk(chunk: slice) -> np.ndarray:
        space = metric(score[:0], score[chunk])
        return space.score**2 @ space.scale**-2

    chunks = make_chunk_slices(len(score), score.shape[1], 8)
    return np.concatenate(list(map_in_threads(compute_chunk, chunks)))
