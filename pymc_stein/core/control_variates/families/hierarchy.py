"""Control variates for hierarchical models, where a few coordinates interact with all the others.

A hyperparameter's score is mostly noise from the other coordinates. If each of them moves along a
field ``g(u)`` as the hyperparameter moves, that noise cancels, and ``scoreₕ + Σ (g′ + g score)`` is
close to the score of the hyperparameter's marginal. Each ``g`` comes from a regression of that one
coordinate's score on the hyperparameters, which is small and has almost no noise.
"""

from functools import partial

import numpy as np

from pymc_stein.core.control_variates.families.family import ControlFamily
from pymc_stein.core.control_variates.features import Features
from pymc_stein.core.regression.crossfit import FOLD_COUNT
from pymc_stein.core.regression.ridge import solve_ridge
from pymc_stein.runtime.slicing import subsample_evenly

MAX_HYPERPARAMETERS = 24  # Each adds a term to every coordinate's regression.
# The main hyperparameters also have linear and quadratic fields. The rest have constant ones.
MAIN_HYPERPARAMETER_COUNT = 5
HYPERPARAMETER_RATIO_THRESHOLD = 2.0  # Relative to the median unexplained fraction of a score.
MAX_FITTED_DRAWS = 500  # These regressions have so little noise that more draws only cost time.
CUBIC_TERM_COUNT = 4
RELATIVE_RIDGE = (1 + 1e-8) - 1  # 1e-8, rounded so that adding 1 to it is exact.
ABSOLUTE_RIDGE = 1e-30


class HierarchyControls:
    """Finds the hyperparameters, and fits the fields of the other coordinates.

    Attributes
    ----------
    hyperparameter_indices
        The hyperparameters' coordinates, the main ones first.
    field_coefficients
        For each half of the draws, the fields fitted on the other half, as their coefficients on
        ``1, u, u²``, shape (coordinate, power, hyperparameter).
    unexplained_fraction
        The median fraction of a score's sum of squares that its regression leaves.
    """

    def __init__(self, features: Features) -> None:
        midpoint = features.fold_slices[FOLD_COUNT // 2].start
        halves = [
            subsample_evenly(rows, MAX_FITTED_DRAWS)
            for rows in np.split(np.arange(features.sample_count), [midpoint])
        ]
        self.hyperparameter_indices = find_hyperparameters(features, np.concatenate(halves))
        self.field_coefficients = []
        unexplained_fractions: list[np.ndarray] = []
        for rows in reversed(halves):
            hyperparameters = features.get_standardized(self.hyperparameter_indices, rows).position
            fit_chunk = partial(fit_fields, features, rows, hyperparameters)
            chunk_coefficients, chunk_fractions = zip(
                *features.map_coordinate_chunks(fit_chunk, 8 * len(rows)), strict=True
            )
            coefficients = np.vstack(chunk_coefficients)
            coefficients[self.hyperparameter_indices] = 0
            self.field_coefficients.append(coefficients)
            unexplained_fractions.extend(chunk_fractions)
        self.unexplained_fraction = float(np.median(np.hstack(unexplained_fractions)))

    def build_family(self) -> ControlFamily:
        """Build two tiers: the hyperparameters' scores, then also the main ones' products."""
        score_count = 2 * len(self.hyperparameter_indices)
        product_count = 2 * MAIN_HYPERPARAMETER_COUNT**2
        return ControlFamily(self.evaluate_controls, [score_count, score_count + product_count])

    def evaluate_controls(self, features: Features) -> np.ndarray:
        """Evaluate the controls, as (draw, control).

        They are the marginal and joint scores of the hyperparameters, then ``δᵢⱼ u′ + uᵢ scoreⱼ``
        for both kinds of score and each pair of main hyperparameters.
        """
        midpoint = sum(features.fold_sizes[: FOLD_COUNT // 2])
        halves = [slice(midpoint), slice(midpoint, None)]

        def sum_field_controls(coordinates: slice) -> np.ndarray:
            """Return ``Σ (g′ + g score)`` over ``coordinates``, as (hyperparameter, draw)."""
            monomial_controls = compute_monomial_controls(*features.get_standardized(coordinates))
            half_sums = [
                sum(
                    coefficients[coordinates, power].T @ controls[:, rows]
                    for power, controls in enumerate(monomial_controls)
                )
                for coefficients, rows in zip(self.field_coefficients, halves, strict=True)
            ]
            return np.hstack(half_sums)

        u, jacobian, joint_score = features.get_standardized(self.hyperparameter_indices)
        marginal_score = sum(features.map_coordinate_chunks(sum_field_controls), joint_score)
        main = slice(MAIN_HYPERPARAMETER_COUNT)
        divergence = np.eye(MAIN_HYPERPARAMETER_COUNT)[..., None] * jacobian[main]
        products = [
            (u[main, None] * score[main] + divergence).reshape(-1, u.shape[1])
            for score in (marginal_score, joint_score)
        ]
        return np.vstack([marginal_score, joint_score, *products]).T


def find_hyperparameters(features: Features, rows: np.ndarray) -> np.ndarray:
    """Return the coordinates whose scores are least explained by a cubic in their own position."""

    def compute_unexplained_fraction(coordinates: slice) -> np.ndarray:
        u, _, score = features.get_standardized(coordinates, rows)
        return regress_per_coordinate(compute_powers(u), score)[1]

    chunks = features.map_coordinate_chunks(compute_unexplained_fraction, len(rows))
    fractions = np.hstack(list(chunks))
    count = np.count_nonzero(fractions > HYPERPARAMETER_RATIO_THRESHOLD * np.median(fractions))
    ranked = np.argsort(-fractions, kind="stable")
    return ranked[: np.clip(count, MAIN_HYPERPARAMETER_COUNT, MAX_HYPERPARAMETERS)]


def fit_fields(
    features: Features, rows: np.ndarray, hyperparameters: np.ndarray, coordinates: slice
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the fields that cancel the noise which ``coordinates`` add to hyperparameters' scores.

    Parameters
    ----------
    features, rows
        The features, and the indices of the training draws.
    hyperparameters
        Their standardized positions at those draws, shape (hyperparameter, draw).
    coordinates
        The coordinates to fit.

    Returns
    -------
    coefficients
        Each field's coefficients on ``1, u, u²``, shape (coordinate, power, hyperparameter).
    unexplained_fraction
        The fraction of each score's sum of squares that its regression leaves.
    """
    u, jacobian, score = features.get_standardized(coordinates, rows)
    hyperparameter_count = len(hyperparameters)
    main = slice(MAIN_HYPERPARAMETER_COUNT)

    # Regress each score on a cubic in u, the hyperparameters, and the main ones times u and u².
    product_start = CUBIC_TERM_COUNT + hyperparameter_count
    design = np.empty((len(u), product_start + 2 * MAIN_HYPERPARAMETER_COUNT, len(rows)))
    cubic = design[:, :CUBIC_TERM_COUNT]
    cubic[:] = compute_powers(u)
    design[:, CUBIC_TERM_COUNT:product_start] = hyperparameters
    for power, block in enumerate(np.split(design[:, product_start:], 2, axis=1), 1):
        np.multiply(cubic[:, power, None], hyperparameters[main], out=block)
    slopes, unexplained_fraction = regress_per_coordinate(design, score / jacobian)

    # The noise is the mixed second derivative of the log density, integrated along u.
    mixed_derivative = np.zeros((len(u), 3, hyperparameter_count))
    mixed_derivative[:, 0] = slopes[:, CUBIC_TERM_COUNT:product_start]
    mixed_derivative[:, 1:, main] = slopes[:, product_start:].reshape(len(u), 2, -1)
    noise_coefficients = mixed_derivative / np.arange(1, CUBIC_TERM_COUNT)[:, None]

    # Regress the noise on the controls, with the hyperparameters at their centers.
    central_score = (slopes[:, None, :CUBIC_TERM_COUNT] @ cubic)[:, 0] * jacobian
    controls = np.stack(compute_monomial_controls(u, jacobian, central_score), axis=1)
    controls -= controls.mean(axis=-1, keepdims=True)
    products = controls @ cubic[:, 1:].mT @ noise_coefficients
    noise_slopes = solve_ridge(controls @ controls.mT, products, RELATIVE_RIDGE, ABSOLUTE_RIDGE)
    return -noise_slopes, unexplained_fraction


def compute_monomial_controls(
    u: np.ndarray, jacobian: np.ndarray, score: np.ndarray
) -> list[np.ndarray]:
    """Compute ``g′ + g score`` for the fields ``g = 1``, ``u`` and ``u²``."""
    linear = jacobian + u * score
    return [score, linear, u * (jacobian + linear)]


def compute_powers(u: np.ndarray) -> np.ndarray:
    """Compute ``1, u, u², u³`` of (coordinate, draw) ``u``, as (coordinate, power, draw)."""
    square = u * u
    return np.stack([np.ones_like(u), u, square, square * u], axis=1)


def regress_per_coordinate(design: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Regress (coordinate, draw) ``values`` on a (coordinate, term, draw) ``design``.

    Return the (coordinate, term) slopes, and the unexplained fraction of each sum of squares.
    """
    products = design @ values[..., None]
    slopes = solve_ridge(design @ design.mT, products, RELATIVE_RIDGE, ABSOLUTE_RIDGE)
    explained = (slopes * products).sum(axis=(1, 2))
    return slopes[..., 0], 1 - explained / (np.einsum("ij,ij->i", values, values) + 1e-300)
