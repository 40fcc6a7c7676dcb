"""The intercept of a least-squares regression on control variates."""

from functools import partial, reduce

import numpy as np
import scipy

from pymc_stein.core.operator.polynomials import ControlFunction
from pymc_stein.core.regression.crossfit import GramFunction, compute_gram
from pymc_stein.runtime.slicing import make_chunk_slices
from pymc_stein.runtime.threads import map_in_threads

# Normal equations square the condition number. Above this limit, QR and an SVD are used instead.
MAX_CONDITION_NUMBER = 1e7
MAX_CACHED_ELEMENTS = 2e7  # Above 160 MB, the controls are recomputed at each pass.
MIN_CHUNK_ROWS = 1000
# Exact leverages for all the draws would make a fit 1.6 to 2 times as slow.
PROBE_COUNT = 32
MAX_APPROXIMATE_LEVERAGE = 0.25


class InterceptRegression:
    """A least-squares regression on the controls, computed in chunks of draws.

    Parameters
    ----------
    evaluate_controls
        Maps a slice of the draws to their controls, shape (control, draw).
    sample_count
        The number of draws.
    weights
        Importance weights of shape (draw,) with a mean of one, or ``None``.
    gram_function
        Computes a chunk's Gram matrix.

    Attributes
    ----------
    whitener
        Makes the centered controls orthonormal, shape (rank, control).
    intercept_weights
        Shape (draw,). The intercept for any values is their sum with these weights.
    leverage
        The diagonal of the hat matrix, shape (draw,). Small entries are approximate.
    """

    def __init__(
        self,
        evaluate_controls: ControlFunction,
        sample_count: int,
        weights: np.ndarray | None = None,
        gram_function: GramFunction = compute_gram,
    ) -> None:
        self.evaluate_controls = evaluate_controls
        self.draw_weights = np.ones(sample_count) if weights is None else weights
        control_count = len(evaluate_controls(slice(0, 1)))
        self.chunk_slices = make_chunk_slices(
            sample_count, control_count, max(MIN_CHUNK_ROWS, 2 * control_count)
        )
        self.map_chunks = partial(map_in_threads, items=self.chunk_slices)
        self.is_cache_enabled = sample_count * control_count <= MAX_CACHED_ELEMENTS
        self.design_cache: dict[int, np.ndarray] = {}

        def compute_moments(rows: slice) -> np.ndarray:
            """Return the chunk's Gram matrix, with the controls' sums as an extra row."""
            design = self.get_design(rows)
            root_weights = np.sqrt(self.draw_weights[rows])
            if weights is not None:
                design = design * root_weights
            return np.vstack([gram_function(design), design @ root_weights])

        moments = reduce(np.add, self.map_chunks(compute_moments))
        self.control_means = moments[-1] / sample_count
        self.whitener = self.compute_whitener(moments[:-1])
        self.intercept_weights, self.leverage = self.compute_weights_and_leverage()

    def get_design(self, rows: slice) -> np.ndarray:
        """Return the controls of one chunk, shape (control, draw), from the cache if possible."""
        design = self.design_cache.get(rows.start)
        if design is None:
            design = self.evaluate_controls(rows)
            if self.is_cache_enabled:
                self.design_cache[rows.start] = design
        return design

    def compute_weights_and_leverage(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute each draw's weight in the intercept, and its leverage.

        For a draw with weight ``w`` and controls ``h``, whose mean is ``m`` and centered Gram
        matrix ``G``, they are ``w (1/n − mᵀG⁻¹(h − m))`` and ``w (1/n + (h − m)ᵀG⁻¹(h − m))``.
        """
        solved_means = self.whitener.T @ (self.whitener @ self.control_means)
        probes = self.whitener
        if len(probes) > PROBE_COUNT:
            probes = np.random.default_rng(0).choice([-1, 1], (PROBE_COUNT, len(probes))) @ probes
            probes /= np.sqrt(PROBE_COUNT)

        def compute_quadratic_forms(rows: slice) -> np.ndarray:
            design = self.get_design(rows)
            # A small leverage barely changes the error, so a random projection is accurate enough.
            distances = self.compute_squared_norms(probes, design)
            is_large = distances * self.draw_weights[rows] > MAX_APPROXIMATE_LEVERAGE
            distances[is_large] = self.compute_squared_norms(self.whitener, design[:, is_large])
            return np.array([solved_means @ self.control_means - solved_means @ design, distances])

        forms = np.hstack(list(self.map_chunks(compute_quadratic_forms)))
        intercept_weights, leverage = self.draw_weights * (1 / len(self.draw_weights) + forms)
        return intercept_weights, leverage

    def compute_squared_norms(self, directions: np.ndarray, controls: np.ndarray) -> np.ndarray:
        """Project centered (control, draw) ``controls``, and return each draw's squared norm."""
        projected_means = (directions @ self.control_means)[:, None]
        return ((directions @ controls - projected_means) ** 2).sum(axis=0)

    def compute_whitener(self, uncentered_gram: np.ndarray) -> np.ndarray:
        """Compute a (rank, control) matrix that makes the centered controls orthonormal."""
        lapack = scipy.linalg.lapack
        norms = np.sqrt(uncentered_gram.diagonal()) + 1e-150
        sample_count = len(self.draw_weights)
        gram = uncentered_gram - sample_count * np.outer(self.control_means, self.control_means)
        gram /= np.outer(norms, norms)
        factor, status = lapack.dpotrf(gram, lower=True)
        gram_norm = np.abs(gram).sum(axis=0).max()
        if not status and lapack.dpocon(factor, gram_norm, "L")[0] > 1 / MAX_CONDITION_NUMBER:
            return lapack.dtrtri(factor, lower=True)[0] / norms

        factor = np.empty((0, len(gram)))
        for rows in self.chunk_slices:
            root_weights = np.sqrt(self.draw_weights[rows, None])
            centered = (self.get_design(rows).T - self.control_means) * root_weights
            factor = np.linalg.qr(np.vstack([factor, centered / norms]), mode="r")
        _, singular_values, right_vectors = np.linalg.svd(factor, full_matrices=False)
        is_nonzero = singular_values > 1e-13
        return right_vectors[is_nonzero] / singular_values[is_nonzero, None] / norms

    def fit_values(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Regress centered ``values`` of shape (quantity, draw) on the controls.

        Returns
        -------
        slopes
            Shape (quantity, control).
        pseudo_values
            Jackknife pseudo-values, shape (quantity, draw). Their mean is the intercept, and each
            one's deviation from it is that draw's leave-one-out influence.
        """
        weighted = values * self.draw_weights
        products = self.map_chunks(lambda rows: weighted[:, rows] @ self.get_design(rows).T)
        slopes = reduce(np.add, products) @ self.whitener.T @ self.whitener
        fitted = np.hstack(list(self.map_chunks(lambda rows: slopes @ self.get_design(rows))))
        residuals = values - fitted + (slopes @ self.control_means)[:, None]
        sample_count = len(self.intercept_weights)
        factors = sample_count * self.intercept_weights / np.maximum(1 - self.leverage, 1e-6)
        influence = factors * residuals
        offsets = values @ self.intercept_weights - influence.mean(axis=1)
        return slopes, influence + offsets[:, None]
