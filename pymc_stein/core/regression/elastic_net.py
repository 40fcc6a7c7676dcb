"""The cross-fitted lasso and elastic net."""

import numpy as np

from pymc_stein.core.regression.crossfit import FoldRegression, GramFunction
from pymc_stein.runtime.jit import compile_cached

# Relative to the smallest penalty at which every slope is zero.
PENALTY_GRID = np.geomspace(0.3, 1e-6, 10)
MAX_SWEEPS = 40  # Further convergence barely changes the held-out variance.
TOLERANCE = 0.01  # The largest step at convergence, relative to the penalty.


class ElasticNet(FoldRegression):
    """Minimizes ``|f − Hβ|² / 2 + λ (α |β|₁ + (1 − α) |β|² / 2)`` on each training set.

    The values ``f`` and the controls ``H`` are scaled to unit norm. Each penalty ``λ`` is a
    candidate. ``α`` is ``l1_ratio``, and 1 gives the lasso. See ``FoldRegression`` for the rest.
    """

    def __init__(
        self,
        controls: np.ndarray,
        l1_ratio: float,
        weights: np.ndarray | None,
        source_folds: np.ndarray | None,
        gram_function: GramFunction,
    ) -> None:
        super().__init__(controls, weights, source_folds, gram_function)
        self.l1_ratio = l1_ratio
        self.control_norms = np.sqrt(self.square_sums)[..., None]
        self.grams /= self.control_norms
        self.grams /= self.control_norms.mT

    def fit_slopes(self, values: np.ndarray) -> np.ndarray:
        value_norms = np.linalg.norm(values, axis=0) + 1e-300
        products = self.compute_cross_products(values / value_norms) / self.control_norms
        slopes = np.zeros((*self.control_means.shape, len(PENALTY_GRID), values.shape[1]))
        for gram, fold_products, fold_slopes in zip(self.grams, products, slopes, strict=True):
            for quantity, product in enumerate(fold_products.T):
                penalties = PENALTY_GRID * np.abs(product).max() / self.l1_ratio
                path = run_coordinate_descent(gram, product.copy(), penalties, self.l1_ratio)
                fold_slopes[..., quantity] = path.T
        return slopes / self.control_norms[..., None] * value_norms


@compile_cached
def run_coordinate_descent(
    gram: np.ndarray, residual_products: np.ndarray, penalties: np.ndarray, l1_ratio: float
) -> np.ndarray:
    """Compute the regularization path by coordinate descent with warm starts.

    With scikit-learn's ``enet_path`` instead, an estimate takes twice as long.

    Parameters
    ----------
    gram
        ``HᵀH``, shape (control, control).
    residual_products
        ``Hᵀf``, shape (control,). It is updated in place to ``Hᵀ(f − Hβ)``.
    penalties, l1_ratio
        The decreasing values of ``λ``, and ``α``.

    Returns
    -------
    numpy.ndarray
        The slopes ``β``, shape (penalty, control).
    """
    control_count = len(residual_products)
    path = np.zeros((len(penalties), control_count))
    slopes = np.zeros(control_count)
    for index, penalty in enumerate(penalties):
        for _ in range(MAX_SWEEPS):
            max_step = 0.0
            for k in range(control_count):
                partial_product = residual_products[k] + gram[k, k] * slopes[k]
                thresholded = max(abs(partial_product) - l1_ratio * penalty, 0.0)
                curvature = gram[k, k] + (1 - l1_ratio) * penalty + 1e-12
                step = np.copysign(thresholded, partial_product) / curvature - slopes[k]
                if step:
                    slopes[k] += step
                    max_step = max(max_step, abs(step))
                    for j in range(control_count):
                        residual_products[j] -= step * gram[k, j]
            if max_step <= TOLERANCE * penalty:
                break
        for k in range(control_count):
            path[index, k] = slopes[k]
    return path
