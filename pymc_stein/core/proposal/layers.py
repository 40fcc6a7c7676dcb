"""Invertible maps that bring the draws closer to a standard Gaussian.

A layer maps ``u`` to ``z``, both with shape (draw, coordinate). It is fitted on ``u + score``,
which is zero for that Gaussian, so each layer reduces the noise in the fit of the next.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Protocol, Self

import numpy as np
import scipy

# Higher degrees fit funnels better, and extrapolate worse. Each additional scale parent lowers
# the degree in the scales by one.
SCALE_DEGREE = 4
LOCATION_DEGREE = 2
SATURATION_SCALE = 2.0  # The polynomials' inputs saturate at this many standard deviations.
RIDGE = 1e-4


class Layer(Protocol):
    """An invertible map from ``u`` to ``z``."""

    def forward(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Return ``z`` and ``log |dz/du|``, which is a scalar or has shape (draw,)."""

    def backward(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Return ``u`` and the same ``log |dz/du|`` as ``forward``."""

    def transform_score(self, u: np.ndarray, score: np.ndarray) -> np.ndarray:
        """Return the score of ``z``, given the ``score`` of ``u``."""


@dataclass(frozen=True)
class AffineLayer:
    """The map ``u = center + z @ root``.

    ``center`` has shape (dim,). ``root`` is an upper triangular matrix, or a (dim,) diagonal.
    """

    center: np.ndarray
    root: np.ndarray

    @classmethod
    def fit_diagonal(cls, u: np.ndarray) -> Self:
        return cls(u.mean(axis=0), u.std(axis=0))

    @classmethod
    def fit_dense(cls, u: np.ndarray, score: np.ndarray) -> Self:
        """Fit by regressing the score on the position, which is exact for a Gaussian."""
        centered = u - u.mean(axis=0)
        sample_root = scipy.linalg.cholesky(centered.T @ centered / len(u))
        whitened = scipy.linalg.solve_triangular(sample_root, centered.T, trans="T").T
        whitened_score = score @ sample_root.T
        slopes = whitened.T @ whitened_score / len(u)
        covariance = np.linalg.inv(-(slopes + slopes.T) / 2)
        center = u.mean(axis=0) + whitened_score.mean(axis=0) @ covariance @ sample_root
        return cls(center, scipy.linalg.cholesky(covariance) @ sample_root)

    @property
    def is_diagonal(self) -> bool:
        return self.root.ndim == 1

    @property
    def log_jacobian(self) -> float:
        return -np.log(self.root if self.is_diagonal else self.root.diagonal()).sum()

    def forward(self, u: np.ndarray) -> tuple[np.ndarray, float]:
        if self.is_diagonal:
            return (u - self.center) / self.root, self.log_jacobian
        z = scipy.linalg.solve_triangular(
            self.root, (u - self.center).T, trans="T", check_finite=False
        )
        return z.T, self.log_jacobian

    def backward(self, z: np.ndarray) -> tuple[np.ndarray, float]:
        if self.is_diagonal:
            return self.center + z * self.root, self.log_jacobian
        return self.center + z @ self.root, self.log_jacobian

    def transform_score(self, u: np.ndarray, score: np.ndarray) -> np.ndarray:
        return score * self.root if self.is_diagonal else score @ self.root.T


@dataclass(frozen=True)
class CouplingLayer:
    """The map ``z = (u − shift) exp(−log_scale)`` of each child, by polynomials in the parents.

    Attributes
    ----------
    parent_count
        The number of leading coordinates that are parents, which the map leaves unchanged. The
        other coordinates are the children.
    scale_count
        The number of leading parents that act as scales. The others act as locations.
    shift_coefficients, log_scale_coefficients
        The coefficients of the columns of ``build_design_matrix``, with shape (feature, child).
    """

    parent_count: int
    scale_count: int
    shift_coefficients: np.ndarray
    log_scale_coefficients: np.ndarray

    @classmethod
    def from_scores(
        cls, u: np.ndarray, score: np.ndarray, parent_count: int, scale_count: int, is_initial: bool
    ) -> Self:
        """Fit the layer by one Newton step, or by a robust initialization if ``is_initial``.

        Far from a Gaussian, ``|u / score|`` estimates the variance more reliably than that step.
        """
        design = build_design_matrix(u[:, :parent_count], scale_count)
        children = u[:, parent_count:]
        child_score = score[:, parent_count:]

        def fit_ridge(targets: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
            weighted_design = design.T * weights
            gram = weighted_design @ design
            regularized_gram = gram + RIDGE * np.diag(gram.diagonal())
            return np.linalg.solve(regularized_gram, weighted_design @ targets)

        if is_initial:
            # The shift matters most where the posterior is narrow.
            shift_coefficients = fit_ridge(children, np.abs(child_score).mean(axis=1) ** 2)
            squared_offsets = (children - design @ shift_coefficients) ** 2 + 1e-30
            log_scales = np.log(squared_offsets / (child_score**2 + 1e-30)) / 4
            return cls(parent_count, scale_count, shift_coefficients, fit_ridge(log_scales))
        residual = children + child_score
        shift_coefficients = fit_ridge(residual)
        log_scale_coefficients = fit_ridge(residual * children) / 2
        return cls(parent_count, scale_count, shift_coefficients, log_scale_coefficients)

    def compute_shift_and_log_scale(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate both polynomials at the parents in ``u``, each with shape (draw, child)."""
        design = build_design_matrix(u[:, : self.parent_count], self.scale_count)
        return design @ self.shift_coefficients, design @ self.log_scale_coefficients

    def forward(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shift, log_scale = self.compute_shift_and_log_scale(u)
        z = u.copy()
        z[:, self.parent_count :] -= shift
        z[:, self.parent_count :] *= np.exp(-log_scale)
        return z, -log_scale.sum(axis=1)

    def backward(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shift, log_scale = self.compute_shift_and_log_scale(z)
        u = z.copy()
        u[:, self.parent_count :] *= np.exp(log_scale)
        u[:, self.parent_count :] += shift
        return u, -log_scale.sum(axis=1)

    def transform_score(self, u: np.ndarray, score: np.ndarray) -> np.ndarray:
        shift, log_scale = self.compute_shift_and_log_scale(u)
        parents = u[:, : self.parent_count]
        children = u[:, self.parent_count :]
        child_score = score[:, self.parent_count :]
        # The gradient of the log density of z with respect to the features, as (draw, feature).
        feature_gradient = (
            child_score @ self.shift_coefficients.T
            + (child_score * (children - shift) + 1) @ self.log_scale_coefficients.T
        )
        transformed_score = score.copy()
        # Complex-step differentiation of the features with respect to each parent.
        for index, step in enumerate(1e-20j * np.eye(self.parent_count)):
            derivatives = build_design_matrix(parents + step, self.scale_count).imag * 1e20
            transformed_score[:, index] += np.einsum("ij,ij->i", derivatives, feature_gradient)
        transformed_score[:, self.parent_count :] *= np.exp(log_scale)
        return transformed_score


def build_design_matrix(parents: np.ndarray, scale_count: int) -> np.ndarray:
    """Build (draw, feature) features of (draw, parent) ``parents``, which start with the scales.

    The features are monomials in the saturated scales, each saturated location times powers of the
    first scale, and the parents themselves.
    """
    saturated = parents.T / np.sqrt(np.sqrt(1 + (parents.T / SATURATION_SCALE) ** 4))
    scale_indices = range(min(scale_count, len(saturated)))
    monomials: dict[tuple[int, ...], np.ndarray] = {(): np.ones(len(parents), saturated.dtype)}
    for degree in range(1, SCALE_DEGREE + 2 - scale_count):
        for term in combinations_with_replacement(scale_indices, degree):
            monomials[term] = monomials[term[:-1]] * saturated[term[-1]]
    location_features = [
        location * monomials[(0,) * degree]
        for location in saturated[scale_count:]
        for degree in range(LOCATION_DEGREE + 1)
    ]
    return np.array([*monomials.values(), *location_features, *parents.T]).T
