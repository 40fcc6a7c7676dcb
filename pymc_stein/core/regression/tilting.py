"""Exponential tilting: weights on the draws under which given control variates average to zero."""

from functools import reduce

import numpy as np
import scipy

from pymc_stein.core.regression.crossfit import compute_gram, invert_cholesky_factor
from pymc_stein.runtime.slicing import make_chunk_slices
from pymc_stein.runtime.threads import map_in_threads

RIDGE = 1e-3  # A smaller ridge meets the constraints more closely, with more variable weights.
JITTER = 1e-10
MIN_CHUNK_ROWS = 2000


def fit_exponential_tilt(
    controls: np.ndarray, log_weights: np.ndarray | float = 0
) -> tuple[np.ndarray, float]:
    """Fit the weights nearest in relative entropy to ``log_weights`` that zero the controls' means.

    The weights are ``softmax(log_weights + Hθ)`` for the whitened controls ``H``, where ``θ``
    minimizes ``log Σ exp(log_weights + Hθ) + RIDGE |θ|² / 2``. The ridge keeps ``θ`` finite where
    no weights satisfy the constraints.

    Parameters
    ----------
    controls
        Shape (draw, control).
    log_weights
        The initial log weights, shape (draw,). They are uniform by default.

    Returns
    -------
    coefficients
        ``θ`` on the scale of ``controls``, shape (control,).
    constraint_violation
        The norm of the weighted means of ``H``.
    """
    chunks = make_chunk_slices(len(controls), controls.shape[1], MIN_CHUNK_ROWS)
    grams = map_in_threads(lambda rows: compute_gram(controls[rows].T), chunks)
    moments = reduce(np.add, grams) / len(controls)
    # The matrix must be positive definite even where controls are collinear or identically zero.
    diagonal = np.einsum("ii->i", moments)
    diagonal += np.where(diagonal == 0, 1.0, JITTER * diagonal)
    invert_cholesky_factor(moments)
    whitener = moments.T

    def compute_weights(theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log normalizing constant and the normalized weights."""
        exponent = log_weights + controls @ (whitener @ theta)
        weights = np.exp(exponent - exponent.max())
        return exponent.max() + np.log(weights.mean()), weights / weights.sum()

    def compute_objective_and_gradient(theta: np.ndarray) -> tuple[float, np.ndarray]:
        log_normalizer, weights = compute_weights(theta)
        objective = log_normalizer + RIDGE * (theta @ theta) / 2
        return objective, weights @ controls @ whitener + RIDGE * theta

    theta = scipy.optimize.minimize(
        compute_objective_and_gradient,
        np.zeros(len(whitener)),
        jac=True,
        method="L-BFGS-B",
        options={"gtol": 1e-5, "ftol": 1e-14, "maxiter": 300},
    ).x
    _, weights = compute_weights(theta)
    return whitener @ theta, float(np.linalg.norm(weights @ controls @ whitener))
