"""Weights on the draws that minimize the kernel Stein discrepancy, on arrays."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from pymc_stein.core.checks.mode_boundaries import compute_boundary_indicators
from pymc_stein.core.checks.screening import Screening, validate_draws
from pymc_stein.core.checks.weighted_sample import WeightedSample
from pymc_stein.core.draws import Draws, check_draw_count, find_unique_rows, get_sample_shape
from pymc_stein.core.ess import compute_weights_ess
from pymc_stein.core.kernel.base_kernel import BaseKernel, Kernel, resolve_kernel
from pymc_stein.core.kernel.interface import SteinKernel
from pymc_stein.core.kernel.preconditioner import Preconditioner, build_kernel_space
from pymc_stein.core.kernel.stein_kernel import create_stein_kernel
from pymc_stein.core.stats.tails import find_cut_points
from pymc_stein.core.weights.dense import solve_dense_weights
from pymc_stein.core.weights.sparse import solve_sparse_weights
from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.runtime.limits import check_kernel_cost
from pymc_stein.runtime.slicing import subsample_evenly
from pymc_stein.runtime.threads import limit_blas_threads

MAX_SUPPORT_SIZE = 2000
MAX_SPARSE_ELEMENTS = 2e7
MAX_CONSTRAINTS = 500  # Each constrained probability adds to the cost of every kernel row.
MAX_CONSTRAINT_ELEMENTS = 5e7
# The tolerated change in a marginal probability has two parts: one in standard errors of all the
# draws, and one in standard errors of a random subset with the size of the support.
MARGINAL_Z_THRESHOLD = 3.5
SUBSET_Z_THRESHOLD = 2.5
MAX_ITERATIONS = 3


def stein_weights(
    x: ArrayLike,
    score: ArrayLike,
    draws: int | None = None,
    *,
    logp: ArrayLike | None = None,
    kernel: Kernel = "imq",
    preconditioner: Preconditioner = "whiten",
    smooth: ArrayLike | None = None,
    backend: Backend = None,
) -> np.ndarray:
    """Compute non-negative weights ``w`` that sum to one and minimize ``Σᵢⱼ wᵢ wⱼ k(xᵢ, xⱼ)``.

    Parameters
    ----------
    x, score, logp, kernel, preconditioner, smooth, backend
        As in :func:`thin`.
    draws
        As in :func:`pymc_stein.stein_weights`.

    Returns
    -------
    numpy.ndarray
        One weight per draw: ``(draw,)`` or ``(chain, draw)``.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(500, 2))
    >>> bool(np.abs(stein_weights(x, -x) @ x).max() < 0.005)
    True
    """
    weights, _ = compute_stein_weights(
        Draws.from_arrays(x, score, logp, smooth),
        draws,
        resolve_kernel(kernel, backend=backend),
        preconditioner,
    )
    return weights.reshape(get_sample_shape(np.asarray(x)))


def check_support_size(support_size: int | None, sample_count: int) -> None:
    """Raise if ``support_size``, the public argument ``draws``, is invalid or too large."""
    if support_size is None:
        return
    check_draw_count(support_size, sample_count)
    if MAX_SUPPORT_SIZE < support_size < sample_count:
        raise SteinError(
            f"draws={support_size} exceeds the limit of {MAX_SUPPORT_SIZE:,} sparse weights. "
            "Reduce draws, or omit it to weight all the draws."
        )


@limit_blas_threads()
def compute_stein_weights(
    draws: Draws, support_size: int | None, base_kernel: BaseKernel, preconditioner: Preconditioner
) -> tuple[np.ndarray, Screening]:
    """Validate the draws, and compute the weights that minimize the discrepancy.

    Penalty terms preserve the probabilities to which the Stein kernel is insensitive.

    Parameters
    ----------
    support_size
        The maximum number of nonzero weights, or ``None`` for dense weights.

    Returns
    -------
    weights
        One weight per draw, as (sample,).
    screening
        The results of the validation.
    """
    check_support_size(support_size, draws.sample_count)
    if support_size == draws.sample_count:
        support_size = None
    if support_size is None:
        check_kernel_cost(draws.sample_count**2, draws.dim, "Pass draws= for sparse weights.")
    validated = validate_draws(draws)
    sample = WeightedSample.from_validated(validated)
    if not sample.x.shape[1]:
        raise SteinError(
            "Every variable is constant or has no score, so there is no discrepancy to minimize. "
            "Use the unweighted draws, or pm.stein_thin, which needs no score."
        )
    candidates, inverse_indices = find_unique_rows(np.hstack([sample.x, sample.conditioned]))
    if support_size is not None:
        max_candidate_count = max(int(MAX_SPARSE_ELEMENTS / support_size), 2 * support_size)
        candidates = subsample_evenly(candidates, max_candidate_count)
    space = build_kernel_space(
        sample.x[candidates], sample.score[candidates], preconditioner, sample.x
    )
    stein_kernel = create_stein_kernel(space, base_kernel)

    # The Stein kernel is insensitive to the masses of modes and to the conditioned coordinates.
    max_constraint_count = int(min(MAX_CONSTRAINTS, MAX_CONSTRAINT_ELEMENTS / len(sample.indices)))
    fixed_indicators = [
        subsample_evenly(compute_boundary_indicators(sample.x), max_constraint_count),
        compute_quantile_indicators(sample.conditioned, max_constraint_count),
    ]
    ess = min(draws.min_ess, compute_weights_ess(sample.weights))
    subset_tolerance = 0 if support_size is None else SUBSET_Z_THRESHOLD / np.sqrt(support_size)
    tolerance = np.hypot(MARGINAL_Z_THRESHOLD / np.sqrt(ess), subset_tolerance)

    weights = np.zeros(len(sample.indices))
    is_constrained = np.zeros(sample.x.shape[1], bool)
    for _ in range(MAX_ITERATIONS):
        constraints = [
            standardize_indicators(indicators, sample.weights)
            for indicators in (
                *fixed_indicators,
                compute_quantile_indicators(sample.x[:, is_constrained], max_constraint_count),
            )
        ]
        penalty = np.vstack(constraints)[:, candidates] * np.sqrt(np.median(stein_kernel.diagonal))
        compute_rows = partial(compute_penalized_rows, stein_kernel, penalty)
        if support_size is None:
            # Identical draws are merged for the solver, and then share their weight equally.
            initial_weights = np.bincount(inverse_indices, sample.weights)
            unique_weights = solve_dense_weights(compute_rows, initial_weights)
            weights = (unique_weights / np.bincount(inverse_indices))[inverse_indices]
        else:
            diagonal = stein_kernel.diagonal + np.einsum("ij,ij->j", penalty, penalty)
            weights[candidates] = solve_sparse_weights(compute_rows, diagonal, support_size)
        # It is also nearly insensitive to heavy tails, so the next iteration constrains every
        # marginal that these weights distort.
        is_distorted = np.array(
            [
                compute_max_cdf_difference(column, sample.weights, weights) > tolerance
                for column in sample.x.T
            ]
        )
        if not (is_distorted & ~is_constrained).any():
            break
        is_constrained |= is_distorted
    all_weights = np.zeros(draws.sample_count)
    all_weights[sample.indices] = weights
    return all_weights, validated.screening


def compute_penalized_rows(
    stein_kernel: SteinKernel, penalty: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """Compute the rows ``indices`` of ``K + PᵀP``, for a (constraint, sample) ``penalty`` ``P``."""
    if not len(penalty):
        return stein_kernel.compute_rows(indices)
    return stein_kernel.compute_rows(indices) + penalty[:, indices].T @ penalty


def compute_quantile_indicators(values: np.ndarray, max_count: int) -> np.ndarray:
    """Compare (sample, column) values with up to ``max_count`` quantiles, as (quantile, sample)."""
    indicators = [values[:, column] > cut for column, cut in find_cut_points(values, max_count)]
    return np.reshape(indicators, (-1, len(values)))


def standardize_indicators(indicators: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Standardize (indicator, sample) values under ``weights``, then divide them by ``n^(1/4)``.

    ``n`` is the number of indicators, so each has less weight in a larger group.
    """
    probabilities = (indicators @ weights).clip(1e-9, 1 - 1e-9)[:, None]
    variances = probabilities * (1 - probabilities)
    return (indicators - probabilities) / np.sqrt(variances * np.sqrt(len(indicators)))


def compute_max_cdf_difference(
    values: np.ndarray, reference_weights: np.ndarray, weights: np.ndarray
) -> float:
    """Compute the largest difference between the CDFs of (sample,) values under two weightings.

    Each difference is in standard deviations of its indicator under ``reference_weights``.
    """
    indicators = compute_quantile_indicators(values[:, None], MAX_CONSTRAINTS)
    differences = standardize_indicators(indicators, reference_weights) @ weights
    return float(np.abs(differences).max(initial=0) * len(indicators) ** 0.25)
