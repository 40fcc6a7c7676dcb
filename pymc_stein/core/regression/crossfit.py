"""Cross-fitted regressions, in which each fold of draws is predicted from the other folds."""

from collections.abc import Callable, Sequence
from copy import copy
from itertools import pairwise
from typing import Self

import numpy as np
import scipy

FOLD_COUNT = 8  # More folds train on more draws, and each costs one factorization.
JITTER = 1e-12  # Keeps the Gram matrix positive definite where controls are collinear.
ROW_BATCH_SIZE = 128

# Maps an array of shape (..., control, draw) to its Gram matrices, (..., control, control).
GramFunction = Callable[[np.ndarray], np.ndarray]


def compute_gram(rows: np.ndarray) -> np.ndarray:
    return rows @ rows.mT


def compute_fold_edges(sample_count: int) -> np.ndarray:
    """Return the first draw index of each fold, followed by ``sample_count``."""
    return sample_count * np.arange(FOLD_COUNT + 1) // FOLD_COUNT


def make_fold_slices(sample_count: int) -> list[slice]:
    """Make contiguous folds, so that autocorrelation does not leak into the held-out draws."""
    edges = compute_fold_edges(sample_count).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


class FoldRegression:
    """The moments of the controls over each fold's training draws, which are all the other folds.

    Parameters
    ----------
    controls
        Shape (..., draw, control). Leading axes hold independent regressions. In every array with
        a fold axis, they come directly after it.
    weights
        Importance weights of shape (draw,), or ``None``.
    source_folds
        For each control that was built from a draw, that draw's fold, in which the control is not
        used; -1 for other controls. ``None`` if there are no such controls.
    gram_function
        Computes the Gram matrices.

    Attributes
    ----------
    training_counts
        The total weight of the training draws, shape (fold, ..., 1).
    control_means, square_sums
        The controls' means and uncentered sums of squares, shape (fold, ..., control).
    grams
        The centered Gram matrices, shape (fold, ..., control, control).
    """

    def __init__(
        self,
        controls: np.ndarray,
        weights: np.ndarray | None,
        source_folds: np.ndarray | None,
        gram_function: GramFunction,
    ) -> None:
        *batch_shape, sample_count, control_count = controls.shape
        self.controls = controls
        self.weights = weights
        self.fold_slices = make_fold_slices(sample_count)
        self.is_excluded = (
            None if source_folds is None else source_folds == np.arange(FOLD_COUNT)[:, None]
        )

        draw_weights = np.ones(sample_count) if weights is None else weights
        fold_weights = [draw_weights[rows].sum(keepdims=True) for rows in self.fold_slices]
        counts = sum_other_folds(fold_weights) + 1e-300
        self.training_counts = counts.reshape(FOLD_COUNT, *[1] * len(batch_shape), 1)
        fold_sums = [draw_weights[rows] @ controls[..., rows, :] for rows in self.fold_slices]
        self.control_means = sum_other_folds(fold_sums) / self.training_counts

        grams = np.empty((FOLD_COUNT, *batch_shape, control_count, control_count))
        for fold, rows in enumerate(self.fold_slices):
            fold_controls = controls[..., rows, :]
            if weights is not None:
                fold_controls = fold_controls * np.sqrt(weights[rows, None])
            grams[fold] = gram_function(fold_controls.mT)
        self.grams = sum_other_folds(grams)

        # The penalty scales with uncentered squares, so a constant control's slope shrinks to zero.
        squares = np.diagonal(self.grams, axis1=-2, axis2=-1)
        max_square = squares.max(axis=-1, keepdims=True)
        fallback = np.where(max_square == 0, 1.0, max_square)
        self.square_sums = np.where(squares > 1e-12 * max_square, squares, fallback)
        for gram, count, mean in zip(
            self.grams, self.training_counts, self.control_means, strict=True
        ):
            gram -= (count * mean)[..., None] * mean[..., None, :]
        if self.is_excluded is not None:
            self.grams[self.is_excluded] = 0
            self.grams.mT[self.is_excluded] = 0

    def compute_cross_products(self, values: np.ndarray) -> np.ndarray:
        """Multiply the centered controls by (draw, quantity) values over each training set.

        The result has shape (fold, control, quantity).
        """
        if self.weights is not None:
            values = values * self.weights[:, None]
        sums = sum_other_folds(
            [values[..., rows, :].sum(axis=-2, keepdims=True) for rows in self.fold_slices]
        )
        products = sum_other_folds(
            [self.controls[..., rows, :].mT @ values[..., rows, :] for rows in self.fold_slices]
        )
        products -= self.control_means[..., None] * sums
        return products if self.is_excluded is None else products * ~self.is_excluded[..., None]

    def fit_slopes(self, values: np.ndarray) -> np.ndarray:
        """Regress (draw, quantity) values, and return (fold, control, candidate, quantity)."""
        raise NotImplementedError

    def get_control_counts(self, candidate_count: int) -> list[int]:
        """Return the number of leading controls that each candidate uses."""
        return [self.controls.shape[-1]] * candidate_count

    def compute_residuals(self, values: np.ndarray, slopes: np.ndarray, out: np.ndarray) -> None:
        """Subtract each candidate's held-out prediction from ``values``.

        Parameters
        ----------
        values
            Shape (quantity, draw).
        slopes
            The result of ``fit_slopes``.
        out
            Receives the residuals, shape (candidate, quantity, draw).
        """
        for candidate, control_count in enumerate(self.get_control_counts(len(out))):
            residuals = out[candidate]
            candidate_slopes = slopes[..., :control_count, candidate, :]
            for rows, fold_slopes in zip(self.fold_slices, candidate_slopes, strict=True):
                controls = self.controls[..., rows, :control_count]
                np.matmul(fold_slopes.mT, controls.mT, out=residuals[..., rows])
            np.subtract(values, residuals, out=residuals)


class RidgeCrossFit(FoldRegression):
    """Ridge regressions on nested tiers of controls, with a candidate for each ridge and tier.

    One Gram matrix per fold serves all quantities and ridges. One Cholesky factor serves all tiers,
    because its leading block is the factor of the leading controls.

    Parameters
    ----------
    tier_sizes
        The number of leading controls in each tier, in increasing order.
    ridges
        The penalties, relative to each control's sum of squares.
    controls, weights, source_folds, gram_function
        As in ``FoldRegression``.

    Attributes
    ----------
    inverse_factors
        The inverses of the lower Cholesky factors, shape (ridge, fold, ..., control, control).
    """

    def __init__(
        self,
        controls: np.ndarray,
        tier_sizes: Sequence[int],
        ridges: Sequence[float],
        weights: np.ndarray | None = None,
        source_folds: np.ndarray | None = None,
        gram_function: GramFunction = compute_gram,
    ) -> None:
        super().__init__(controls, weights, source_folds, gram_function)
        self.tier_sizes = list(tier_sizes)
        self.inverse_factors = (
            self.grams[None] if len(ridges) == 1 else np.array([self.grams] * len(ridges))
        )
        del self.grams
        for matrices, ridge in zip(self.inverse_factors, ridges, strict=True):
            np.einsum("...ii->...i", matrices)[:] += (ridge + JITTER) * self.square_sums
            for matrix in matrices.reshape(-1, *matrices.shape[-2:]):
                invert_cholesky_factor(matrix)

    def truncate_controls(self, control_count: int) -> Self:
        """Return the regression on the first ``control_count`` controls, with the first ridge."""
        truncated = copy(self)
        truncated.controls = self.controls[:, :control_count]
        truncated.tier_sizes = [control_count]
        truncated.control_means = self.control_means[:, :control_count]
        truncated.inverse_factors = self.inverse_factors[:1, :, :control_count, :control_count]
        return truncated

    def compute_leverage(self) -> np.ndarray:
        """Compute the Mahalanobis distance from zero of each regression's control means."""
        whitened = (self.inverse_factors[0] @ self.control_means[..., None])[..., 0]
        return np.sqrt((self.training_counts * whitened**2).sum(axis=-1).mean(axis=0))

    def get_control_counts(self, candidate_count: int) -> list[int]:
        return self.tier_sizes * len(self.inverse_factors)

    def fit_slopes(self, values: np.ndarray) -> np.ndarray:
        products = self.compute_cross_products(values)
        quantity_count = values.shape[-1]
        ridge_count = len(self.inverse_factors)
        slopes = np.zeros(
            (*self.control_means.shape, ridge_count, len(self.tier_sizes), quantity_count)
        )
        # slopes = L⁻ᵀ L⁻¹ products, summed over batches of rows of L⁻¹. That skips the zeros above
        # the diagonal, and each tier reuses the sum for the smaller tiers.
        total = np.zeros((ridge_count, *products.shape))
        edges = sorted({*range(0, self.tier_sizes[-1], ROW_BATCH_SIZE), *self.tier_sizes})
        for start, stop in pairwise(edges):
            rows = self.inverse_factors[..., start:stop, :stop]
            total[..., :stop, :] += rows.mT @ (rows @ products[..., :stop, :])
            for tier in np.flatnonzero(np.equal(self.tier_sizes, stop)):
                slopes[..., :stop, :, tier, :] = np.moveaxis(total[..., :stop, :], 0, -2)
        return slopes.reshape(*self.control_means.shape, -1, quantity_count)


def sum_other_folds(per_fold: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """For each fold, sum ``per_fold`` over the other folds. An array argument is overwritten."""
    stacked = np.asarray(per_fold)
    return np.subtract(stacked.sum(axis=0), stacked, out=stacked)


def invert_cholesky_factor(gram: np.ndarray) -> None:
    """Overwrite ``gram`` with the inverse of its lower Cholesky factor, or with 0 on failure."""
    lapack = scipy.linalg.lapack
    _, status = lapack.dpotrf(gram.T, overwrite_a=True)
    if status:
        # Subtracting a fold with one extreme draw can cancel every correct digit of the others.
        gram[:] = 0
    else:
        lapack.dtrtri(gram.T, overwrite_c=True)


def stack_candidates(
    residuals: np.ndarray, draw_weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Find each quantity's convex combination of candidates with the least residual variance.

    Parameters
    ----------
    residuals
        Shape (candidate, quantity, draw). The array is overwritten.
    draw_weights
        Importance weights of shape (draw,), or ``None``.

    Returns
    -------
    stacked_residuals
        Shape (quantity, draw).
    weights
        Shape (candidate, quantity).
    """
    residuals = residuals.transpose(1, 0, 2)
    if draw_weights is None:
        means = residuals.mean(axis=-1)[..., None]
    else:
        means = (residuals @ draw_weights / draw_weights.sum())[..., None]
    residuals -= means
    influence = residuals if draw_weights is None else residuals * draw_weights
    grams = influence @ influence.mT
    norms = np.sqrt(np.diagonal(grams, axis1=1, axis2=2)) + 1e-150
    eigenvalues, eigenvectors = np.linalg.eigh(grams / norms[:, None] / norms[:, :, None])
    roots = np.sqrt(eigenvalues.clip(1e-10))[..., None] * eigenvectors.mT

    # Non-negative least squares with one extra row for the sum-to-one constraint gives the
    # minimizer up to a factor.
    inverse_norms = norms.min(axis=1, keepdims=True) / norms
    systems = np.concatenate([roots, inverse_norms[:, None]], axis=1)
    target = np.append(np.zeros(len(roots[0])), 1)
    solutions = [
        scipy.optimize.nnls(system, target, maxiter=100 * len(system))[0] for system in systems
    ]
    weights = solutions * inverse_norms
    weights /= weights.sum(axis=1, keepdims=True)
    return (weights[:, None] @ residuals + weights[:, None] @ means)[:, 0], weights.T
