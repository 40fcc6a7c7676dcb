"""Fit a preconditioner, which defines the space where the kernel measures distance."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from pymc_stein.core.draws import to_float_array, validate_finite
from pymc_stein.core.whitening import Whitening
from pymc_stein.errors import SteinError
from pymc_stein.runtime.slicing import FlatView, find_median_pair, subsample_evenly

Preconditioner: TypeAlias = str | float | ArrayLike
PRECONDITIONER_NAMES = ("whiten", "id", "med", "sclmed", "smpcov")
# The stein-thinning package takes its median over 1,000 evenly spaced draws, and "med" and "sclmed"
# match it. Fewer draws suffice for "whiten".
REFERENCE_MEDIAN_DRAWS = 1000
MEDIAN_DRAWS = 256


@dataclass(frozen=True)
class KernelSpace:
    """Draws in a space where the base kernel is ``φ(Σₖ precisionₖ (uₖ − vₖ)²)``.

    Attributes
    ----------
    x, score
        Positions and scores, as (sample, dim).
    scale
        The (dim,) scale in ``u = x * scale``. The score of ``u`` is ``score / scale``.
    factor
        The Stein kernel in ``u``, times this constant, is the requested Stein kernel.
    precision
        A (dim,) array, or ``None`` if it is all ones.
    axis_scales
        The standardization that the preconditioner includes, along each original axis.
    """

    x: np.ndarray
    score: np.ndarray
    scale: np.ndarray
    factor: float = 1.0
    precision: np.ndarray | None = None
    axis_scales: np.ndarray | float = 1.0


# A fitted preconditioner, which maps (sample, dim) positions and scores to their kernel space.
Metric = Callable[[np.ndarray, np.ndarray], KernelSpace]


def build_kernel_space(
    x: np.ndarray,
    score: np.ndarray,
    preconditioner: Preconditioner,
    reference_x: np.ndarray | None = None,
) -> KernelSpace:
    """Fit the preconditioner to ``reference_x``, by default ``x``, and apply it to the draws."""
    metric = fit_metric(x if reference_x is None else reference_x, preconditioner)
    return metric(x, score)


def fit_metric(reference_x: np.ndarray | FlatView, preconditioner: Preconditioner) -> Metric:
    """Fit a preconditioner (a name, a length scale or a matrix) to (sample, dim) positions."""
    dim = reference_x.shape[1]
    ones = np.ones(dim)
    if not isinstance(preconditioner, str):
        if isinstance(preconditioner, Real):
            return make_isotropic_metric(ones, validate_length_scale(float(preconditioner)))
        return make_anisotropic_metric(ones, validate_matrix(preconditioner, dim))
    if preconditioner not in PRECONDITIONER_NAMES:
        raise SteinError(
            f"preconditioner={preconditioner!r} is unknown. Use one of "
            f"{', '.join(PRECONDITIONER_NAMES)}, a length scale or a matrix."
        )
    if dim == 0:
        return make_isotropic_metric(ones, 1.0)
    if preconditioner == "whiten":
        whitening = Whitening.from_positions(reference_x)
        whitened = whitening.whiten_position(subsample_evenly(reference_x, MEDIAN_DRAWS))
        isotropic_metric = make_isotropic_metric(ones, compute_median_distance(whitened) / 2)
        axis_scales = whitening.conditional_scale
        return lambda x, score: replace(
            isotropic_metric(*whitening(x, score)), axis_scales=axis_scales
        )

    positions = reference_x[:]
    deviation = compute_mean_deviation(positions)
    if preconditioner == "smpcov":
        ddof = 1 if len(positions) > 1 else 0
        covariance = np.atleast_2d(np.cov(positions / deviation, rowvar=False, ddof=ddof))
        return make_anisotropic_metric(deviation, covariance)
    length_scale = 1.0
    if preconditioner != "id":
        subsample = subsample_evenly(positions, REFERENCE_MEDIAN_DRAWS) / deviation
        length_scale = compute_median_distance(subsample)
        if preconditioner == "sclmed":
            length_scale /= np.sqrt(np.log(max(len(subsample), 2)))
    return make_isotropic_metric(deviation, length_scale)


def make_isotropic_metric(axis_scales: np.ndarray, length_scale: float) -> Metric:
    """Make a metric with one length scale for all the coordinates of ``x / axis_scales``."""
    scale = 1 / axis_scales / length_scale
    return partial(KernelSpace, scale=scale, factor=length_scale**-2, axis_scales=axis_scales)


def make_anisotropic_metric(axis_scales: np.ndarray, covariance: np.ndarray) -> Metric:
    """Make the Mahalanobis metric of a (dim, dim) ``covariance`` on ``x / axis_scales``.

    The Stein kernel is invariant under rotation, so the metric rotates to the eigenvectors, where
    the precision is diagonal.
    """
    variances, axes = np.linalg.eigh(covariance)
    if variances[0] <= 4 * np.finfo(float).eps * variances[-1]:
        raise SteinError(
            "The preconditioner's matrix is not positive definite: its eigenvalues range from "
            f"{variances[0]:.2g} to {variances[-1]:.2g}. For 'smpcov', that means too few "
            "distinct draws for the dimension. Use preconditioner='whiten'."
        )
    create_space = partial(
        KernelSpace, scale=np.ones(len(axes)), precision=1 / variances, axis_scales=axis_scales
    )
    return lambda x, score: create_space(x / axis_scales @ axes, score * axis_scales @ axes)


def validate_length_scale(length_scale: float) -> float:
    if not 0 < length_scale < np.inf:
        raise SteinError(
            f"preconditioner={length_scale} is a length scale, so it must be positive and finite."
        )
    return length_scale


def validate_matrix(preconditioner: ArrayLike, dim: int) -> np.ndarray:
    matrix = validate_finite("preconditioner", to_float_array("preconditioner", preconditioner))
    if matrix.shape != (dim, dim) or not np.allclose(matrix, matrix.T):
        raise SteinError(
            f"preconditioner has shape {matrix.shape}, but must be a symmetric {dim} × {dim} "
            "matrix, like a covariance, with one row for each coordinate that has a score."
        )
    return matrix


def compute_mean_deviation(x: np.ndarray) -> np.ndarray:
    """Compute the mean absolute deviation of each column, or 1 for a constant column."""
    # A vector-matrix product is much faster than a sum over the rows of a narrow array.
    weights = np.full(len(x), 1 / len(x))
    offsets = x - x[0]
    offsets -= weights @ offsets
    deviation = weights @ np.abs(offsets, out=offsets)
    return np.where(deviation > 0, deviation, 1.0)


def compute_median_distance(x: np.ndarray) -> float:
    """Compute the median distance between the rows of a (sample, dim) array.

    If most pairs are identical, only distinct pairs count. If all are, the result is 1.
    """
    from pymc_stein.core.kernel.cpu.loops import add_squared_distances

    squared_distances = np.zeros(len(x) * (len(x) - 1) // 2)
    add_squared_distances(np.ascontiguousarray(x.T), squared_distances)
    median = compute_median_root(squared_distances) if len(squared_distances) else 0.0
    if median:
        return median
    if squared_distances.any():
        return compute_median_root(squared_distances[squared_distances > 0])
    return 1.0


def compute_median_root(squares: np.ndarray) -> float:
    """Compute the median of ``√squares``, reordering ``squares`` in place."""
    return float(np.sqrt(find_median_pair(squares)).mean())
