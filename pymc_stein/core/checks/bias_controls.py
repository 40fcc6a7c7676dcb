"""The families of control variates that test draws for bias.

Throughout, ``y`` and ``score`` are whitened positions and scores with shape (dim, draw), and
``draw_indices`` are the flat indices of those draws.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pymc_stein.core.draws import Draws
from pymc_stein.core.operator.polynomials import Term, list_terms_up_to, make_stein_operator
from pymc_stein.core.whitening import Whitening
from pymc_stein.runtime.slicing import subsample_evenly

DIRECTION_COUNT = 3  # At each end of the spectrum. More directions detect little, and cost power.
DIRECTION_DRAW_COUNT = 4000
KRYLOV_STEPS = 8

RowIndex = np.ndarray | slice


@dataclass(frozen=True)
class BiasControls:
    """A family of ``control_count`` control variates.

    ``evaluate(y, score, draw_indices)`` returns their values, with shape (control, draw).
    """

    control_count: int
    evaluate: Callable[[np.ndarray, np.ndarray, RowIndex], np.ndarray]

    def compute_sums(self, y: np.ndarray, score: np.ndarray, draw_indices: RowIndex) -> np.ndarray:
        """Sum each control and its square over the draws, with shape (2, control)."""
        return compute_power_sums(self.evaluate(y, score, draw_indices))

    def evaluate_combination(
        self, slopes: np.ndarray, y: np.ndarray, score: np.ndarray, draw_indices: RowIndex
    ) -> np.ndarray:
        """Evaluate ``slopes · controls``, with shape (draw,)."""
        return slopes @ self.evaluate(y, score, draw_indices)

    def get_elements_per_draw(self, dim: int) -> int:
        """Return the elements per draw that ``compute_sums`` and ``evaluate_combination`` store."""
        return self.control_count


class QuadraticControls(BiasControls):
    """All polynomials up to degree 2, summed by matrix products without forming the controls.

    With ``s`` the score, the controls are ``sᵢ``, then ``yᵢ sⱼ + yⱼ sᵢ`` for ``i < j`` and
    ``√2 (1 + yᵢ sᵢ)`` for ``i = j``, in the order of the upper triangle.
    """

    def compute_sums(self, y: np.ndarray, score: np.ndarray, draw_indices: RowIndex) -> np.ndarray:
        products = y * score
        sums, square_sums = compute_cross_sums(y, score)
        quadratic_sums = np.array(
            [sums + sums.T, square_sums + square_sums.T + 2 * (products @ products.T)]
        )
        diagonal_view = np.einsum("sii->si", quadratic_sums)
        diagonal_view[:] = compute_power_sums(1 + products) * np.array([[2**0.5], [2]])
        return np.hstack([compute_power_sums(score), quadratic_sums[:, *np.triu_indices(len(y))]])

    def evaluate_combination(
        self, slopes: np.ndarray, y: np.ndarray, score: np.ndarray, draw_indices: RowIndex
    ) -> np.ndarray:
        dim = len(y)
        matrix = np.zeros((dim, dim))
        matrix[np.triu_indices(dim)] = slopes[dim:]
        matrix += matrix.T - (2 - 2**0.5) * np.diag(matrix.diagonal())
        return np.einsum("ki,ki->i", matrix @ y, score) + slopes[:dim] @ score + matrix.trace()

    def get_elements_per_draw(self, dim: int) -> int:
        return dim


class CrossFourierControls(BiasControls):
    """The controls ``cos(yᵢ) scoreⱼ`` for ``i ≠ j``, summed by matrix products."""

    def compute_sums(self, y: np.ndarray, score: np.ndarray, draw_indices: RowIndex) -> np.ndarray:
        return compute_cross_sums(np.cos(y), score)[:, ~np.eye(len(y), dtype=bool)]

    def get_elements_per_draw(self, dim: int) -> int:
        return dim


def compute_power_sums(controls: np.ndarray) -> np.ndarray:
    """Sum (control, draw) values and their squares over the draws, with shape (2, control)."""
    return np.array([controls.sum(axis=1), np.vecdot(controls, controls)], float)


def compute_cross_sums(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Sum ``leftᵢ rightⱼ`` and its square over the draws, with shape (2, dim, dim)."""
    return np.array([left @ right.T, (left * left) @ (right * right).T], float)


def build_polynomial_controls(terms: Sequence[Term]) -> BiasControls:
    apply_operator = make_stein_operator(terms)
    return BiasControls(len(terms), lambda y, score, _: apply_operator(y, score))


def build_quadratic_controls(dim: int) -> BiasControls:
    polynomials = build_polynomial_controls(list_terms_up_to(dim, 2))
    return QuadraticControls(polynomials.control_count, polynomials.evaluate)


def build_fourier_controls(dim: int, has_cross_terms: bool) -> list[BiasControls]:
    """Build the controls ``f score + f′`` for ``f = cos(ωy)`` and ``sin(ωy)``, with ω = 1 and 2.

    A Gaussian fitted to a skewed posterior passes the quadratic controls, but not these. If
    ``has_cross_terms``, a third family has the cross terms.
    """

    def build_family(frequency: int) -> BiasControls:
        def evaluate_controls(y: np.ndarray, score: np.ndarray, _: RowIndex) -> np.ndarray:
            sin = np.sin(frequency * y)
            cos = np.cos(frequency * y)
            return np.vstack([cos * score - frequency * sin, sin * score + frequency * cos])

        return BiasControls(2 * dim, evaluate_controls)

    families = [build_family(1), build_family(2)]
    if has_cross_terms:
        i, j = np.nonzero(~np.eye(dim, dtype=bool))
        families.append(CrossFourierControls(len(i), lambda y, score, _: np.cos(y)[i] * score[j]))
    return families


def build_scale_controls(draws: Draws, directions: np.ndarray | None) -> BiasControls:
    """Build controls for the first two moments, for use when the cross terms are too many.

    They test each coordinate's mean and scale, the overall scale, and the scale along any
    (direction, dim) ``directions``. The first half of those applies to the first half of each
    chain, and the rest to the second half.
    """
    is_first_half = make_first_half_mask(draws)

    def evaluate_controls(y: np.ndarray, score: np.ndarray, draw_indices: RowIndex) -> np.ndarray:
        scale_controls = 1 + y * score
        controls = [score, scale_controls, scale_controls.mean(axis=0, keepdims=True)]
        if directions is not None:
            by_half = np.split(1 + (directions @ y) * (directions @ score), 2)
            controls.append(np.where(is_first_half[draw_indices], *by_half))
        return np.vstack(controls)

    direction_count = 0 if directions is None else len(directions) // 2
    return BiasControls(2 * draws.dim + 1 + direction_count, evaluate_controls)


def make_first_half_mask(draws: Draws) -> np.ndarray:
    """Make a (chain × draw,) mask of the first half of each chain."""
    return np.tile(np.arange(draws.draw_count) < draws.draw_count // 2, draws.chain_count)


def find_biased_directions(draws: Draws, whitening: Whitening) -> np.ndarray:
    """Find the whitened directions with the most biased scales, with shape (direction, dim).

    Those from the second half of each chain come first, so each half is tested on the other's.
    """
    is_first_half = make_first_half_mask(draws)
    directions = []
    for mask in (~is_first_half, is_first_half):
        draw_indices = subsample_evenly(np.flatnonzero(mask), DIRECTION_DRAW_COUNT)
        y, score = whitening(*draws.take_rows(draw_indices).flat_arrays)
        y = y.astype(np.float32)
        score = score.astype(np.float32)
        products = y.T @ score
        directions.append(approximate_extreme_eigenvectors(products + products.T))
    return np.vstack(directions, dtype=np.float32)


def approximate_extreme_eigenvectors(matrix: np.ndarray) -> np.ndarray:
    """Approximate the eigenvectors at both ends of a symmetric matrix's spectrum.

    A large matrix is projected on a block Krylov subspace. The result has shape
    (2 × ``DIRECTION_COUNT``, dim).
    """
    block_size = 2 * DIRECTION_COUNT
    basis = np.eye(len(matrix))
    if len(matrix) > block_size * KRYLOV_STEPS:
        block = np.random.default_rng(0).normal(size=(len(matrix), block_size))
        basis = block
        for _ in range(KRYLOV_STEPS):
            basis = np.linalg.qr(np.hstack([basis, matrix @ block.astype(np.float32)])).Q
            block = basis[:, -block_size:]
    eigenvectors = np.linalg.eigh(basis.T @ matrix @ basis).eigenvectors
    return (basis @ eigenvectors[:, np.arange(-DIRECTION_COUNT, DIRECTION_COUNT)]).T
