"""An affine map that gives positions unit covariance, and the matching map of scores."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_stein.runtime.slicing import FlatView
from pymc_stein.runtime.threads import map_column_chunks

# Beyond these limits a covariance matrix is too noisy or too slow, and only the scales are used.
DRAWS_PER_DIM = 8
MAX_DENSE_DIM = 300
# The fit gains little from more draws than this.
MAX_FITTED_DRAWS = 10_000
MIN_EIGENVALUE = 1e-13


@dataclass(frozen=True)
class Whitening:
    """The map ``y = ((x − center) / scale) R^(-1/2)``, where ``R`` is the correlation matrix.

    Attributes
    ----------
    center, scale
        The location and scale of each coordinate, with shape (dim,).
    correlation_roots
        ``R^(-1/2)`` and ``R^(1/2)``, each with shape (dim, dim), or ``None`` for a diagonal map.
        The symmetric root keeps each whitened coordinate as close as possible to its original.
    """

    center: np.ndarray
    scale: np.ndarray
    correlation_roots: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def fit_diagonal(cls, positions: np.ndarray | FlatView) -> Self:
        """Fit only the centers and scales of (draw, dim) ``positions``."""
        view = positions if isinstance(positions, FlatView) else FlatView(positions[None])
        stride = max(len(view) // MAX_FITTED_DRAWS, 1)

        def compute_moments(columns: np.ndarray) -> list[np.ndarray]:
            x = FlatView(columns, view.subset_indices)[::stride]
            return [x.mean(axis=0), x.std(axis=0)]

        center, scale = map_column_chunks(compute_moments, view.array)
        return cls(center, np.where(scale > 0, scale, 1.0))

    @classmethod
    def from_positions(cls, positions: np.ndarray | FlatView) -> Self:
        """Fit a dense map to (draw, dim) ``positions``, or a diagonal one if that is not safe."""
        if positions.shape[1] > MAX_DENSE_DIM:
            return cls.fit_diagonal(positions)
        x = positions[:: max(len(positions) // MAX_FITTED_DRAWS, 1)]
        diagonal = cls.fit_diagonal(x)
        sample_count, dim = x.shape
        if not 1 < dim <= sample_count / DRAWS_PER_DIM:
            return diagonal
        standardized = diagonal.whiten_position(x)
        eigenvalues, eigenvectors = np.linalg.eigh(standardized.T @ standardized / sample_count)
        if eigenvalues[0] < MIN_EIGENVALUE:
            return diagonal
        roots = build_symmetric_roots(eigenvectors, np.sqrt(eigenvalues))
        return cls(diagonal.center, diagonal.scale, roots)

    @property
    def log_volume(self) -> float:
        """The log of the volume, in the original space, of a whitened unit cube."""
        log_determinant = 0.0
        if self.correlation_roots is not None:
            _, root = self.correlation_roots
            _, log_determinant = np.linalg.slogdet(root)
        return float(np.log(self.scale).sum() + log_determinant)

    @property
    def conditional_scale(self) -> np.ndarray:
        """Each coordinate's standard deviation given the others, with shape (dim,)."""
        if self.correlation_roots is None:
            return self.scale.copy()
        inverse_root, _ = self.correlation_roots
        return self.scale / np.linalg.norm(inverse_root, axis=0)

    def whiten_position(self, x: np.ndarray) -> np.ndarray:
        """Map (..., dim) positions to the whitened space."""
        standardized = x - self.center
        standardized /= self.scale
        if self.correlation_roots is None:
            return standardized
        inverse_root, _ = self.correlation_roots
        return standardized @ inverse_root

    def unwhiten_score(self, score: np.ndarray) -> np.ndarray:
        """Map (..., dim) scores from the whitened space to the original one."""
        if self.correlation_roots is None:
            return score / self.scale
        inverse_root, _ = self.correlation_roots
        return score @ inverse_root / self.scale

    def whiten_transposed(
        self, x: np.ndarray, score: np.ndarray, dtype: type
    ) -> tuple[np.ndarray, np.ndarray]:
        """Whiten (draw, dim) positions and scores, and return both as (dim, draw) with ``dtype``.

        NumPy is much faster in that layout if ``dim`` is small.
        """
        y = np.subtract(x.T, self.center[:, None], order="C")
        scale = self.scale[:, None]
        if self.correlation_roots is None:
            y = y / scale
            score = np.multiply(score.T, scale, order="C")
        else:
            inverse_root, root = self.correlation_roots
            y = (inverse_root / scale).T @ y
            score = (root * scale).T @ score.T
        return y.astype(dtype, copy=False), score.astype(dtype, copy=False)

    def __call__(self, x: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whiten (..., dim) positions and scores."""
        scaled_score = score * self.scale
        y = self.whiten_position(x)
        if self.correlation_roots is None:
            return y, scaled_score
        _, root = self.correlation_roots
        return y, scaled_score @ root


def build_symmetric_roots(
    eigenvectors: np.ndarray, root_eigenvalues: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Build ``R^(-1/2)`` and ``R^(1/2)`` from the eigendecomposition of ``R^(1/2)``."""
    inverse_root = (eigenvectors / root_eigenvalues) @ eigenvectors.T
    root = (eigenvectors * root_eigenvalues) @ eigenvectors.T
    return inverse_root, root
