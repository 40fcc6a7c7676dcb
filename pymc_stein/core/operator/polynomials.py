"""The Stein operator on polynomials, ``ΔP + ∇P · score``, in closed form."""

from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement, groupby
from math import comb, sqrt
from typing import NamedTuple

import numpy as np

from pymc_stein.core.draws import Draws, flatten_chains
from pymc_stein.core.whitening import Whitening

# A product of univariate polynomials, given by the (coordinate, degree) pair of each factor.
Term = tuple[tuple[int, int], ...]
# Maps a slice of the draws to their control variates, of shape (control, draw).
ControlFunction = Callable[[slice], np.ndarray]


def count_terms(dim: int, order: int) -> int:
    """Count the non-constant monomials in ``dim`` coordinates of degree at most ``order``."""
    return comb(dim + order, order) - 1


def list_terms(dim: int, degree: int) -> list[Term]:
    """List the terms of exactly this total ``degree``, in lexicographic order."""
    return [
        tuple((coordinate, factors.count(coordinate)) for coordinate in dict.fromkeys(factors))
        for factors in combinations_with_replacement(range(dim), degree)
    ]


def list_univariate_terms(dim: int, degree: int) -> list[Term]:
    """List the terms of this ``degree`` that involve a single coordinate."""
    return [((coordinate, degree),) for coordinate in range(dim)]


def list_terms_up_to(dim: int, order: int) -> list[Term]:
    """List the terms of degree 1 to ``order``, by increasing degree."""
    return [term for degree in range(1, order + 1) for term in list_terms(dim, degree)]


def evaluate_polynomial_controls(
    y: np.ndarray, score: np.ndarray, terms: Sequence[Term]
) -> np.ndarray:
    """Apply the Stein operator to ``terms``, and return shape (draw, term).

    ``y`` and ``score`` are standardized positions and their scores, of shape (draw, coordinate).
    """
    return make_stein_operator(terms)(np.ascontiguousarray(y.T), np.ascontiguousarray(score.T)).T


class TermGroup(NamedTuple):
    """Consecutive terms that differ only in their last coordinate, which is consecutive too.

    Attributes
    ----------
    shared_factors
        Every factor but the last.
    last_degree
        The degree of the last factor.
    last_coordinates
        The coordinate of the last factor in each term.
    term_indices
        The terms' indices in the full list.
    """

    shared_factors: Term
    last_degree: int
    last_coordinates: slice
    term_indices: slice


def group_terms(terms: Sequence[Term]) -> list[TermGroup]:
    """Split ``terms`` into groups that one vectorized operation can evaluate."""

    def get_group_key(index: int) -> tuple[Term, int, int]:
        coordinate, degree = terms[index][-1]
        return terms[index][:-1], degree, coordinate - index

    groups = []
    for (shared_factors, degree, offset), members in groupby(range(len(terms)), get_group_key):
        indices = list(members)
        start = indices[0]
        stop = indices[-1] + 1
        coordinates = slice(start + offset, stop + offset)
        groups.append(TermGroup(shared_factors, degree, coordinates, slice(start, stop)))
    return groups


def make_stein_operator(
    terms: Sequence[Term], metric: np.ndarray | None = None
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Make a function that applies the Stein operator to products of Hermite polynomials.

    Hermite polynomials span the same space as monomials and are orthogonal under a Gaussian, which
    keeps the regression well conditioned.

    Parameters
    ----------
    terms
        The products.
    metric
        A weight on each coordinate's derivatives, shape (coordinate,).

    Returns
    -------
    callable
        Maps positions and scores of shape (coordinate, draw) to controls of shape (term, draw).
    """
    order = max(degree for term in terms for _, degree in term)
    groups = group_terms(terms)

    def apply_operator(y: np.ndarray, score: np.ndarray) -> np.ndarray:
        # Orthonormal polynomials: √(n + 1) Hₙ₊₁ = y Hₙ − √n Hₙ₋₁.
        hermite = [np.ones((), y.dtype), y]
        for n in range(1, order):
            hermite.append((y * hermite[n] - sqrt(n) * hermite[n - 1]) / sqrt(n + 1))
        # Hₙ″ + Hₙ′ score, with Hₙ′ = √n Hₙ₋₁.
        univariate = [np.zeros(()), score]
        for n in range(2, order + 1):
            univariate.append(sqrt(n) * (hermite[n - 1] * score + sqrt(n - 1) * hermite[n - 2]))
        if metric is not None:
            univariate = [control * metric[:, None] for control in univariate]

        controls = np.empty((len(terms), y.shape[1]), y.dtype)
        for shared_factors, last_degree, last_coordinates, term_indices in groups:
            out = controls[term_indices]
            if not shared_factors:
                out[:] = univariate[last_degree][last_coordinates]
                continue
            # For factors in different coordinates, the operator obeys L(PQ) = Q LP + P LQ.
            coordinate, degree = shared_factors[0]
            product = hermite[degree][coordinate]
            control = univariate[degree][coordinate]
            for coordinate, degree in shared_factors[1:]:
                factor = hermite[degree][coordinate]
                control = control * factor + product * univariate[degree][coordinate]
                product = product * factor
            np.multiply(control, hermite[last_degree][last_coordinates], out=out)
            out += product * univariate[last_degree][last_coordinates]
        return controls

    return apply_operator


def make_control_function(
    draws: Draws, order: int | None, standardization: Whitening | None = None
) -> ControlFunction:
    """Make a function that evaluates the polynomial and user-defined controls at a slice of draws.

    Parameters
    ----------
    draws
        The draws. Constant columns of their ``basis`` are dropped.
    order
        The highest degree of the polynomials, or ``None`` for no polynomials.
    standardization
        A diagonal whitening of the positions. By default it is fitted to ``draws``.
    """
    x, score = draws.flat_arrays
    basis = flatten_chains(draws.basis)
    basis = basis[:, np.ptp(basis, axis=0) > 0]
    if order is None:
        return lambda rows: basis[rows].T
    # Standardizing conditions the regression, and the metric keeps the operator equal to that in x.
    standardize = standardization or Whitening.fit_diagonal(x)
    apply_operator = make_stein_operator(
        list_terms_up_to(draws.dim, order), metric=standardize.scale**-2
    )

    def evaluate_controls(rows: slice) -> np.ndarray:
        controls = apply_operator(
            *(np.ascontiguousarray(array.T) for array in standardize(x[rows], score[rows]))
        )
        return np.vstack([controls, basis[rows].T]) if basis.size else controls

    return evaluate_controls
