"""Surrogate level functions, fitted to quantities that are known only at the draws."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from math import comb

import numpy as np
import scipy

from pymc_stein.core.level_sets import CoordinateLevel, LevelFunction, LevelSet
from pymc_stein.core.operator.polynomials import list_terms_up_to
from pymc_stein.core.regression.ridge import solve_ridge
from pymc_stein.core.whitening import Whitening
from pymc_stein.runtime.slicing import subsample_evenly

# Two quantities that rank this many draws identically count as monotonic in each other.
RANK_DRAW_COUNT = 256
# Higher limits give a closer fit and take longer.
MAX_NONLINEAR_COORDINATES = 6
MAX_TERMS = 130
MAX_ORDER = 6
DRAWS_PER_TERM = 16  # With fewer, the surrogate overfits, which biases the controls.
MAX_CLASSIFIER_COORDINATES = 40  # Each one makes the decision boundary less certain.
MIN_CLASS_COUNT = 10  # With fewer draws in a class, some fold has none.
# A classifier with no more training errors has the form of the true boundary, and little bias.
MAX_TRAINING_ERRORS = 2
EXACT_FIT_TOLERANCE = 1e-12  # As a fraction of the variance.
RELATIVE_RIDGE = 1e-13
ABSOLUTE_RIDGE = 1e-100


@dataclass(frozen=True, eq=False)
class PolynomialSurrogate:
    """A level function that is linear in some coordinates and nonlinear in the first few of them.

    The nonlinear terms are monomials of the whitened coordinates, and the coordinates'
    exponentials, which are the values of log-transformed variables.

    Attributes
    ----------
    coordinate_indices
        The coordinates used, nonlinear ones first.
    slopes
        The linear coefficient of each of them.
    whitening
        The map applied to the nonlinear coordinates, or ``None`` if there are none.
    exponents
        Shape (monomial, nonlinear coordinate), or ``None`` if there are none.
    coefficients
        Those of the monomials, followed by those of the exponentials.
    """

    coordinate_indices: np.ndarray
    slopes: np.ndarray
    whitening: Whitening | None = None
    exponents: np.ndarray | None = None
    coefficients: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __call__(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        x = position[:, self.coordinate_indices]
        values = x @ self.slopes
        gradient = np.repeat(self.slopes[:, None], len(x), axis=1)
        if self.whitening is None or self.exponents is None:
            return values, self.coordinate_indices, gradient

        nonlinear = slice(self.exponents.shape[1])
        monomials = evaluate_monomials(
            self.whitening.whiten_position(x[:, nonlinear]), self.exponents
        )
        monomial_weights, exponential_weights = np.split(self.coefficients, [len(monomials)])
        exponentials = exponential_weights[:, None] * evaluate_exponentials(
            x[:, nonlinear], self.whitening
        )
        values += monomial_weights @ monomials + exponentials.sum(axis=0)
        gradient[nonlinear] += exponentials * compute_exponential_rates(self.whitening)[:, None]
        derivatives = differentiate_polynomial(monomial_weights, self.exponents)
        gradient[nonlinear] += self.whitening.unwhiten_score(derivatives.T).T @ monomials
        return values, self.coordinate_indices, gradient


def list_exponents(dim: int, order: int) -> np.ndarray:
    """Return the exponents of all monomials up to ``order``, constant first, as (monomial, dim)."""
    terms = [(), *list_terms_up_to(dim, order)]
    exponents = np.zeros((len(terms), dim), int)
    for row, term in zip(exponents, terms, strict=True):
        for coordinate, degree in term:
            row[coordinate] = degree
    return exponents


def index_monomials(exponents: np.ndarray) -> dict[tuple[int, ...], int]:
    """Map each row of ``exponents`` to its index."""
    return {tuple(row): index for index, row in enumerate(exponents.tolist())}


def evaluate_monomials(position: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Evaluate the monomials at (draw, coordinate) ``position``, as (monomial, draw)."""
    coordinates = np.ascontiguousarray(position.T)
    monomials = np.ones((len(exponents), len(position)))
    indices = index_monomials(exponents)
    # After the constant, each monomial is an earlier one times a coordinate.
    for row, index in list(indices.items())[1:]:
        axis = next(axis for axis, power in enumerate(row) if power)
        lowered = (*row[:axis], row[axis] - 1, *row[axis + 1 :])
        np.multiply(monomials[indices[lowered]], coordinates[axis], out=monomials[index])
    return monomials


def differentiate_polynomial(coefficients: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Return each partial derivative's coefficients on the same monomials, as (axis, monomial)."""
    dim = exponents.shape[1]
    indices = index_monomials(exponents)
    derivatives = np.zeros((dim, len(exponents)))
    for term, axis in zip(*exponents.nonzero(), strict=True):
        lowered = exponents[term].copy()
        lowered[axis] -= 1
        derivatives[axis, indices[tuple(lowered)]] = exponents[term, axis] * coefficients[term]
    return derivatives


def compute_exponential_rates(whitening: Whitening) -> np.ndarray:
    """Return 1 for each coordinate, or less if its scale is too large for a logarithm."""
    return np.minimum(1, 2 / whitening.scale)


def evaluate_exponentials(x: np.ndarray, whitening: Whitening) -> np.ndarray:
    """Evaluate ``exp(rate (x − center))`` at (draw, coordinate) ``x``, as (coordinate, draw)."""
    return np.exp(((x - whitening.center) * compute_exponential_rates(whitening)).clip(max=200)).T


def compute_rank_keys(values: np.ndarray) -> list[bytes]:
    """Return a hashable key for the order in which each column sorts a subsample of the draws."""
    rows = np.ascontiguousarray(subsample_evenly(values, RANK_DRAW_COUNT).T)
    return [row.tobytes() for row in rows.argsort(kind="stable").astype(np.int16)]


class SurrogateFitter:
    """Fits level functions to quantities at ``position``, of shape (draw, coordinate)."""

    def __init__(self, position: np.ndarray) -> None:
        self.position = position
        self.max_terms = len(position) / DRAWS_PER_TERM

    @cached_property
    def standardization(self) -> Whitening:
        return Whitening.fit_diagonal(self.position)

    @cached_property
    def coordinate_by_rank_key(self) -> dict[bytes, int]:
        return {key: index for index, key in enumerate(compute_rank_keys(self.position))}

    @cached_property
    def standardized_position(self) -> np.ndarray:
        return self.standardization.whiten_position(self.position)

    @cached_property
    def inverse_gram(self) -> np.ndarray | None:
        """The inverse Gram matrix of the standardized coordinates; ``None`` with too few draws."""
        x = self.standardized_position
        sample_count, dim = x.shape
        if dim > sample_count / 4:
            return None
        return solve_ridge(x.T @ x, np.eye(dim), RELATIVE_RIDGE, ABSOLUTE_RIDGE)

    def match_coordinates(self, values: np.ndarray) -> list[LevelFunction | None]:
        """Find the coordinate, if any, in which each of (draw, quantity) values is monotonic."""
        coordinates = self.coordinate_by_rank_key
        subsample = subsample_evenly(values, RANK_DRAW_COUNT)
        keys = zip(compute_rank_keys(subsample), compute_rank_keys(-subsample), strict=True)
        matches: list[LevelFunction | None] = []
        for increasing_key, decreasing_key in keys:
            if increasing_key in coordinates:
                matches.append(CoordinateLevel(coordinates[increasing_key], 1.0))
            elif decreasing_key in coordinates:
                matches.append(CoordinateLevel(coordinates[decreasing_key], -1.0))
            else:
                matches.append(None)
        return matches

    def fit_linear(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Regress (draw, quantity) ``values`` on the standardized coordinates.

        Returns
        -------
        slopes
            Shape (quantity, coordinate). With too few draws, each is from a simple regression.
        unexplained_fraction
            The fraction of each quantity's variance left in the residuals; 1 with too few draws.
        """
        centered = values - values.mean(axis=0)
        products = centered.T @ self.standardized_position
        if self.inverse_gram is None:
            return products / len(values), np.ones(values.shape[1])
        slopes = products @ self.inverse_gram
        return slopes, 1 - np.vecdot(slopes, products) / ((centered**2).sum(axis=0) + 1e-300)

    def make_linear_surrogate(self, slopes: np.ndarray) -> PolynomialSurrogate:
        """Build a surrogate from one quantity's standardized slopes, dropping negligible ones."""
        indices = np.flatnonzero(np.abs(slopes) >= 1e-7 * np.abs(slopes).max())
        return PolynomialSurrogate(indices, slopes[indices] / self.standardization.scale[indices])

    def rank_coordinates(self, values: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Return the coordinates that influence (draw,) ``values``, most influential first.

        The influence adds the variance that only the coordinate's linear term explains to how
        strongly the coordinate predicts the residuals and their magnitude.
        """
        x = self.standardized_position
        residuals = values - values.mean()
        unique_variance: np.ndarray | float = 1.0
        if self.inverse_gram is not None:
            residuals = residuals - x @ slopes
            unique_variance = 1 / self.inverse_gram.diagonal() / len(values)
        magnitude = np.abs(residuals) - np.abs(residuals).mean()
        nonlinearity = (residuals @ x**2) ** 2 + (magnitude @ x) ** 2 + (magnitude @ np.abs(x)) ** 2
        influence = slopes**2 * unique_variance + nonlinearity / len(values) ** 2
        ranked = np.argsort(-influence)
        return ranked[influence[ranked] >= 1e-4 * influence.max()]

    def fit_polynomial(self, values: np.ndarray) -> PolynomialSurrogate:
        """Fit a surrogate to (draw,) ``values``, or to their logarithm if that is more linear."""
        responses = np.column_stack([values, np.log(values)] if values.min() > 0 else [values])
        all_slopes, unexplained_fractions = self.fit_linear(responses)
        response = responses[:, unexplained_fractions.argmin()]
        slopes = all_slopes[unexplained_fractions.argmin()]
        if unexplained_fractions.min() < EXACT_FIT_TOLERANCE:
            return self.make_linear_surrogate(slopes)

        ranked = self.rank_coordinates(response, slopes)
        nonlinear_indices = ranked[:MAX_NONLINEAR_COORDINATES]
        linear_count = 0 if self.inverse_gram is None else int(self.max_terms)
        linear_indices = ranked[MAX_NONLINEAR_COORDINATES:][:linear_count]
        max_terms = min(MAX_TERMS, self.max_terms)
        orders = [
            order
            for order in range(1, MAX_ORDER + 1)
            if comb(len(nonlinear_indices) + order, order) <= max_terms
        ]
        build_surrogate, design = self.build_design(
            nonlinear_indices, linear_indices, max(orders, default=1)
        )
        products = design @ (response - response.mean())
        return build_surrogate(
            solve_ridge(design @ design.T, products, RELATIVE_RIDGE, ABSOLUTE_RIDGE)
        )

    def build_design(
        self, nonlinear_indices: np.ndarray, linear_indices: np.ndarray, order: int
    ) -> tuple[Callable[[np.ndarray], PolynomialSurrogate], np.ndarray]:
        """Build the design matrix of a surrogate with monomials up to ``order``.

        Returns
        -------
        build_surrogate
            Maps coefficients of shape (term,) to the surrogate.
        design
            Shape (term, draw): the monomials, the exponentials, then the linear coordinates.
        """
        x = self.position[:, nonlinear_indices]
        whitening = Whitening.from_positions(x)
        exponents = list_exponents(len(nonlinear_indices), order)
        terms = evaluate_monomials(whitening.whiten_position(x), exponents)
        terms = np.vstack([terms, evaluate_exponentials(x, whitening)])

        def build_surrogate(coefficients: np.ndarray) -> PolynomialSurrogate:
            weights, slopes = np.split(coefficients, [len(terms)])
            slopes = slopes / self.standardization.scale[linear_indices]
            weights[0] -= slopes @ self.standardization.center[linear_indices]
            return PolynomialSurrogate(
                np.append(nonlinear_indices, linear_indices),
                np.append(np.zeros(len(nonlinear_indices)), slopes),
                whitening,
                exponents,
                weights,
            )

        return build_surrogate, np.vstack([terms, self.standardized_position[:, linear_indices].T])

    def fit_level_set(
        self, values: np.ndarray, primary_index: int, allows_classifier: bool
    ) -> tuple[LevelSet, ...]:
        """Fit a level set that separates the two distinct values in (draw,) ``values``.

        The coordinate ``primary_index`` is used if it separates them, and otherwise a logistic
        classifier if ``allows_classifier``. The tuple holds one level set, or none.
        """
        events = values == values.max()
        minority_count = min(events.sum(), (~events).sum())
        if minority_count < MIN_CLASS_COUNT or not (events | (values == values.min())).all():
            return ()
        for sign in (1.0, -1.0):
            coordinate = sign * self.position[:, primary_index]
            low = coordinate[~events].max()
            high = coordinate[events].min()
            if low < high:
                level_function = CoordinateLevel(primary_index, sign)
                return (LevelSet(level_function, (low + high) / 2, rank_uncertainty=1),)
        if not allows_classifier:
            return ()

        indicator = events.astype(float)
        slopes, _ = self.fit_linear(indicator[:, None])
        ranked = self.rank_coordinates(indicator, slopes[0])
        ranked = ranked[: np.clip(minority_count // 8, 1, MAX_CLASSIFIER_COORDINATES)]
        for order in (1, 2):
            build_surrogate, design = self.build_design(
                ranked[:MAX_NONLINEAR_COORDINATES], ranked[MAX_NONLINEAR_COORDINATES:], order
            )
            coefficients = fit_logistic_regression(design, events)
            error_count = np.count_nonzero((coefficients @ design > 0) != events)
            if error_count <= MAX_TRAINING_ERRORS or minority_count < 4 * len(design):
                break
        classifier = build_surrogate(coefficients)
        return (LevelSet(classifier, 0.0, rank_uncertainty=np.sqrt(len(design))),)


def fit_logistic_regression(design: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Fit coefficients on a (term, draw) ``design`` to boolean ``events`` by Newton's method.

    A small ridge keeps them finite where the classes are separable.
    """
    coefficients = np.zeros(len(design))
    ridge = 1e-4 * np.eye(len(design))
    for _ in range(16):
        probabilities = scipy.special.expit(coefficients @ design)
        weights = probabilities * (1 - probabilities)
        is_near_boundary = weights > 1e-6
        boundary_design = design[:, is_near_boundary]
        hessian = (boundary_design * weights[is_near_boundary]) @ boundary_design.T + ridge
        gradient = design @ (events - probabilities) - ridge @ coefficients
        coefficients += np.linalg.solve(hessian, gradient)
    return coefficients
