"""Control functionals: the Stein kernel ``k(·, c)`` at centers ``c``, as control variates."""

from dataclasses import replace

import numpy as np
import scipy

from pymc_stein.core.control_variates.families.family import ControlFamily
from pymc_stein.core.control_variates.features import Features
from pymc_stein.core.control_variates.options import ZvcvOptions
from pymc_stein.core.draws import Draws, find_unique_rows
from pymc_stein.core.kernel.preconditioner import build_kernel_space
from pymc_stein.core.kernel.stein_kernel import create_stein_kernel
from pymc_stein.core.operator.polynomials import make_control_function
from pymc_stein.runtime.slicing import subsample_evenly

MAX_CENTERS = 400  # More centers resolve finer detail, at a cubic cost.
LENGTH_SCALE_FACTORS = (1.0, 3.0, 9.0)  # Relative to the preconditioner's length scale.
MAX_INTERPOLATED_DRAWS = 5000  # Their kernel matrix takes 200 MB.
NUGGETS = (0.0, 1e-13, 1e-11, 1e-9, 1e-7, 1e-5)


def build_kernel_families(features: Features, options: ZvcvOptions) -> list[ControlFamily]:
    """Build one Nyström family per length scale, with a subsample of the draws as centers."""
    assert options.base_kernel is not None
    base_kernel = options.base_kernel
    x, score = features.draws.flat_arrays
    center_indices = subsample_evenly(find_unique_rows(x)[0], MAX_CENTERS)
    fold_stops = [rows.stop for rows in features.fold_slices]
    source_folds = np.searchsorted(fold_stops, center_indices, side="right")

    def build_family(length_scale_factor: float) -> ControlFamily:
        def evaluate_controls(chunk: Features) -> np.ndarray:
            chunk_x, chunk_score = chunk.draws.flat_arrays
            chunk_size = len(chunk_x)
            # The kernel's points are the chunk's draws, followed by the centers.
            points = np.vstack([chunk_x, x[center_indices]])
            scores = np.vstack([chunk_score, score[center_indices]])
            space = build_kernel_space(points, scores, options.preconditioner, x)
            kernel = create_stein_kernel(
                replace(space, scale=space.scale / length_scale_factor), base_kernel
            )
            rows = kernel.compute_rows(chunk_size + np.arange(len(center_indices)), chunk_size)
            return (rows / np.sqrt(kernel.diagonal[chunk_size:, None] * kernel.diagonal[-1])).T

        return ControlFamily(evaluate_controls, [len(center_indices)], source_folds)

    factors = LENGTH_SCALE_FACTORS[:1] if options.has_fixed_length_scale else LENGTH_SCALE_FACTORS
    return [build_family(factor) for factor in factors]


def compute_interpolation_weights(draws: Draws, options: ZvcvOptions) -> np.ndarray | None:
    """Compute the weights ``K⁻¹H (HᵀK⁻¹H)⁻¹ e₁`` of the control functional estimator.

    ``K`` is the Stein kernel matrix of the distinct draws, and ``H`` is a column of ones beside any
    polynomial control variates. Repeated draws split their weight equally.

    Returns
    -------
    numpy.ndarray or None
        Shape (draw,). ``None`` if there are too many distinct draws for ``K`` or too few for ``H``,
        or if no nugget makes ``K`` positive definite.
    """
    assert options.base_kernel is not None
    x, score = draws.flat_arrays
    unique_indices, inverse_indices = find_unique_rows(x)
    unique_count = len(unique_indices)
    if unique_count > MAX_INTERPOLATED_DRAWS:
        return None
    evaluate_controls = make_control_function(draws, options.order)
    design = np.column_stack([np.ones(len(x)), evaluate_controls(slice(None)).T])[unique_indices]
    if design.shape[1] >= unique_count:
        return None
    design[:, 1:] /= np.linalg.norm(design[:, 1:], axis=0) / np.sqrt(unique_count) + 1e-300

    space = build_kernel_space(x[unique_indices], score[unique_indices], options.preconditioner, x)
    kernel = create_stein_kernel(space, options.base_kernel)
    kernel_matrix = kernel.compute_rows(np.arange(unique_count))
    for nugget in NUGGETS:
        np.fill_diagonal(kernel_matrix, kernel.diagonal * (1 + nugget))
        factor, status = scipy.linalg.lapack.dpotrf(kernel_matrix, lower=True)
        if not status:
            whitened = scipy.linalg.solve_triangular(factor, design, lower=True)
            weights = scipy.linalg.solve_triangular(factor.T, np.linalg.pinv(whitened)[0])
            return (weights / np.bincount(inverse_indices))[inverse_indices]
    return None
