"""Standardized and whitened forms of the draws, from which control variates are built."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from pymc_stein.core.draws import Draws, flatten_chains
from pymc_stein.core.regression.crossfit import GramFunction
from pymc_stein.core.stats.tails import count_tail_draws, estimate_tail_indices, find_cut_points
from pymc_stein.core.whitening import MAX_DENSE_DIM, Whitening
from pymc_stein.runtime.slicing import FlatView, make_chunk_slices, subsample_evenly
from pymc_stein.runtime.threads import map_column_chunks, map_in_threads

# Below the first tail index, a coordinate is compressed in fields. Below the second, it is also
# excluded from polynomials.
COMPRESSION_TAIL_INDEX = 4.5
MIN_POLYNOMIAL_TAIL_INDEX = 2.5
COMPRESSION_WIDTH = 2.0  # A smaller width compresses the tails sooner, and distorts the bulk.
MAX_INDICATORS = 32  # Each adds a control for every coordinate.
MAX_CACHED_DIM = 1500
# Enough draws to find, among thousands of coordinates, one that explains 5% of a variance.
SEARCH_DRAW_COUNT = 600

Index = slice | np.ndarray
Result = TypeVar("Result")
FULL_SLICE = slice(None)


class StandardizedArrays(NamedTuple):
    """Standardized draws, each array of shape (coordinate, draw).

    Attributes
    ----------
    position
        ``u``: the standardized position ``z``, with heavy tails compressed to logarithmic ones so
        that every power of ``u`` has a finite mean.
    jacobian
        ``du/dz``.
    score
        The score with respect to ``z``.
    """

    position: np.ndarray
    jacobian: np.ndarray
    score: np.ndarray


class FeatureScaling:
    """The transformations fitted on the training draws, which apply to any other draws too.

    Attributes
    ----------
    compute_gram
        Computes the regressions' Gram matrices.
    basis_columns, basis_scale
        The indices of the user's non-constant controls, and their standard deviations.
    is_compressed
        A mask of the coordinates whose tails are compressed, shape (dim,).
    light_tailed_indices
        The coordinates that polynomials may use.
    max_safe_order
        The highest polynomial order whose control variates have a finite variance.
    standardization
        Each coordinate's center and scale, from quantiles where it is compressed.
    whitening
        The whitening of the light-tailed coordinates.
    directions
        Set by ``SingleCoordinateControls``, shape (fold, axis, primary). Until then it has no fold.
    cut_points
        The (index, threshold) pairs that define indicators of the conditioned coordinates.
    """

    def __init__(self, draws: Draws, gram_function: GramFunction) -> None:
        x = draws.x
        self.compute_gram = gram_function
        self.dim = draws.dim
        basis_sd = flatten_chains(draws.basis).std(axis=0)
        self.basis_columns = np.flatnonzero(basis_sd)
        self.basis_scale = basis_sd[basis_sd > 0]

        tail_count = count_tail_draws(draws.sample_count)
        tail_indices = map_column_chunks(
            lambda chunk: estimate_tail_indices(flatten_chains(chunk), tail_count), x
        )
        is_compressed = tail_indices < COMPRESSION_TAIL_INDEX
        light_tailed = np.flatnonzero(tail_indices >= MIN_POLYNOMIAL_TAIL_INDEX)
        self.is_compressed = is_compressed
        self.light_tailed_indices = light_tailed
        # With tail index ν, a polynomial of order q gives a finite variance if 2(q − 2) < ν.
        self.max_safe_order = np.ceil(1 + tail_indices[light_tailed].min(initial=np.inf) / 2)

        self.standardization = Whitening.fit_diagonal(FlatView(x))
        center = self.standardization.center
        scale = self.standardization.scale
        if len(light_tailed) <= MAX_DENSE_DIM:
            self.whitening = Whitening.from_positions(flatten_chains(x[..., light_tailed]))
        else:
            self.whitening = Whitening(center[light_tailed], scale[light_tailed])
        low, median, high = np.quantile(
            flatten_chains(x[..., is_compressed]), [0.16, 0.5, 0.84], axis=0
        )
        center[is_compressed] = median
        scale[is_compressed] = np.where(high > low, (high - low) / 2, scale[is_compressed])

        self.directions = np.empty((0, self.dim, self.dim))
        self.cut_points = find_cut_points(flatten_chains(draws.conditioned), MAX_INDICATORS)


@dataclass(frozen=True, eq=False)
class Features:
    """Some draws, their scaling, and the slice of their flattened rows that is in each fold."""

    scaling: FeatureScaling
    draws: Draws
    fold_slices: list[slice]

    @property
    def sample_count(self) -> int:
        return self.draws.sample_count

    @property
    def fold_sizes(self) -> list[int]:
        return [rows.stop - rows.start for rows in self.fold_slices]

    @property
    def weights(self) -> np.ndarray | None:
        """The importance weights, shape (draw,), if there are any."""
        return None if self.draws.weights is None else self.draws.weights.ravel()

    def get_standardized(
        self, coordinates: Index = FULL_SLICE, rows: Index = FULL_SLICE
    ) -> StandardizedArrays:
        """Return part of ``standardized``, which above ``MAX_CACHED_DIM`` is never built whole."""
        if self.scaling.dim > MAX_CACHED_DIM:
            return self.standardize_draws(coordinates, rows)
        return StandardizedArrays(*(array[coordinates][:, rows] for array in self.standardized))

    @cached_property
    def standardized(self) -> StandardizedArrays:
        return self.standardize_draws(FULL_SLICE, FULL_SLICE)

    def standardize_draws(self, coordinates: Index, rows: Index) -> StandardizedArrays:
        """Standardize the selected coordinates and draws, and compress their heavy tails."""
        u = np.array(FlatView(self.draws.x[..., coordinates])[rows].T, order="C")
        score = np.array(FlatView(self.draws.score[..., coordinates])[rows].T, order="C")
        scale = self.scaling.standardization.scale[coordinates, None]
        u -= self.scaling.standardization.center[coordinates, None]
        u /= scale
        score *= scale
        jacobian = np.broadcast_to(1.0, u.shape)
        is_compressed = self.scaling.is_compressed[coordinates]
        if is_compressed.any():
            ratio = u[is_compressed] / COMPRESSION_WIDTH
            u[is_compressed] = COMPRESSION_WIDTH * np.arcsinh(ratio)
            jacobian = jacobian.copy()
            jacobian[is_compressed] = 1 / np.hypot(1, ratio)
        return StandardizedArrays(u, jacobian, score)

    def map_coordinate_chunks(
        self, function: Callable[[slice], Result], row_count: int | None = None
    ) -> Iterator[Result]:
        """Call ``function`` on slices of the coordinates, in threads.

        The slices are sized for ``row_count`` rows per coordinate, by default one for each draw.
        """
        elements_per_coordinate = 4 * (row_count or self.sample_count)
        chunks = make_chunk_slices(self.scaling.dim, elements_per_coordinate, 16)
        return map_in_threads(function, chunks)

    @cached_property
    def directional_scores(self) -> np.ndarray:
        """``a · score`` for each coordinate's fitted direction ``a``, as (coordinate, draw)."""
        folds = zip(self.scaling.directions, self.fold_slices, strict=True)
        score = self.standardized.score
        return np.hstack([directions.T @ score[:, rows] for directions, rows in folds])

    @cached_property
    def search_indices(self) -> Index:
        """The draws used to search for a quantity's primary coordinate."""
        if self.scaling.dim > MAX_CACHED_DIM:
            return subsample_evenly(np.arange(self.sample_count), SEARCH_DRAW_COUNT)
        return FULL_SLICE

    @cached_property
    def search_powers(self) -> np.ndarray:
        """``u`` and ``u²`` at ``search_indices``, standardized, as (2, coordinate, draw)."""

        def compute_powers(coordinates: slice) -> np.ndarray:
            u = self.get_standardized(coordinates, self.search_indices).position
            powers = np.array([u, u**2], np.float32)
            powers -= powers.mean(-1, keepdims=True)
            return powers / (powers.std(-1, keepdims=True) + 1e-12)

        return np.hstack(list(self.map_coordinate_chunks(compute_powers, SEARCH_DRAW_COUNT)))

    def whiten_draws(self) -> tuple[np.ndarray, np.ndarray]:
        """Whiten the light-tailed coordinates' positions and scores, each (draw, coordinate)."""
        x, score = self.draws.flat_arrays
        indices = self.scaling.light_tailed_indices
        return self.scaling.whitening(x[:, indices], score[:, indices])

    def compute_indicators(self) -> np.ndarray:
        """Compute the conditioned coordinates' indicators, coded ±1, as (indicator, draw)."""
        conditioned = flatten_chains(self.draws.conditioned)
        signs = [
            np.where(conditioned[:, index] > threshold, 1.0, -1.0)
            for index, threshold in self.scaling.cut_points
        ]
        return np.reshape(signs, (-1, len(conditioned)))

    def standardize_basis(self) -> np.ndarray:
        """Scale the user's non-constant controls to unit variance, as (draw, control)."""
        basis = flatten_chains(self.draws.basis)
        return basis[:, self.scaling.basis_columns] / self.scaling.basis_scale
