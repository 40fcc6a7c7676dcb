"""Control variates built from the gradient of a quantity's level function ``t``.

For a shape function ``ψ`` and a field ``a``, the control is
``ψ′(t) a · ∇t + ψ(t) (div a + a · score)``. A kink in ``ψ`` gives the control a jump exactly where
the quantity has one. The jumps cancel where ``a · ∇t`` is constant on the level set, so ``a`` may
also vary with a few interacting coordinates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate, chain
from typing import Self

import numpy as np
import scipy

from pymc_stein.core.control_variates.classifiers import (
    AnyLevelFunction,
    AnyLevelSet,
    CrossFittedLevel,
)
from pymc_stein.core.control_variates.families.family import ControlFamily
from pymc_stein.core.control_variates.features import Features
from pymc_stein.core.regression.crossfit import sum_other_folds
from pymc_stein.runtime.slicing import make_chunk_slices, subsample_evenly

# In standard deviations of a Gaussian. More widths fit more irregular marginals, and overfit.
KINK_WIDTHS = np.array([0.9, 0.4, 2.0])
# A smaller fraction of the draws describes the threshold more locally, with more noise.
NEAR_THRESHOLD_FRACTION = 0.15
# Where two level sets meet, each one's controls are multiplied by smooth steps in the other's level
# function. These are the steps' widths, relative to that level function's first kink width.
GATE_WIDTHS = (0.15, 0.6)


@dataclass
class LevelValues:
    """A level function evaluated at some draws.

    Attributes
    ----------
    values
        Shape (draw,).
    coordinate_indices
        The smooth coordinates on which it depends.
    gradient
        Its gradient in those coordinates after standardization, shape (index, draw).
    interaction_indices
        The interacting coordinates last chosen for it. A single one is reused for all thresholds,
        which avoids repeating the search.
    """

    values: np.ndarray
    coordinate_indices: np.ndarray
    gradient: np.ndarray
    interaction_indices: np.ndarray | None = None

    @classmethod
    def from_function(cls, level_function: AnyLevelFunction, features: Features) -> Self:
        if isinstance(level_function, CrossFittedLevel):
            values, indices, gradient = level_function.evaluate(features)
        else:
            values, indices, gradient = level_function(features.draws.position)
        indices = features.draws.coordinate_indices[indices]
        is_smooth = indices < features.scaling.dim
        if not is_smooth.all():
            indices = indices[is_smooth]
            gradient = gradient[is_smooth]
        scale = features.scaling.standardization.scale[indices, None]
        return cls(values, indices, gradient * scale)


@dataclass(frozen=True)
class VectorFields:
    """The constant fields ``a`` of one level set, each fold's fitted on the other folds.

    In order, they are: the posterior covariance times ``covector``; its diagonal times
    ``covector``; the covariance times each interacting axis; and each interacting axis. The first
    two are the main fields. Those that need the covariance are omitted if ``scaling.directions``,
    which estimates it, is empty.

    Attributes
    ----------
    coordinate_indices
        The coordinates on which the level function depends.
    covector
        The normalized mean gradient near the threshold, shape (fold, index).
    diagonal
        ``covector`` times each coordinate's variance, shape (fold, index).
    interaction_indices
        The interacting coordinates.
    """

    coordinate_indices: np.ndarray
    covector: np.ndarray
    diagonal: np.ndarray
    interaction_indices: np.ndarray

    def compute_vectors(self, features: Features, indices: np.ndarray) -> np.ndarray:
        """Compute the fields' components in the coordinates ``indices``: (fold, field, index)."""
        fold_count = len(self.covector)
        directions = features.scaling.directions
        diagonal_field = self.diagonal[:, None]
        if not np.array_equal(indices, self.coordinate_indices):
            dense = np.zeros((fold_count, 1, features.scaling.dim))
            dense[..., self.coordinate_indices] = diagonal_field
            diagonal_field = dense[..., indices]
        axis_fields = (self.interaction_indices[:, None] == indices)[None].repeat(fold_count, 0)
        if not len(directions):
            return np.hstack([diagonal_field, axis_fields])
        covariance_field = (
            directions[:, indices[:, None], self.coordinate_indices] @ self.covector[..., None]
        )
        covariance_axis_fields = directions[:, indices, self.interaction_indices[:, None]]
        return np.hstack([covariance_field.mT, diagonal_field, covariance_axis_fields, axis_fields])

    def project_scores(self, features: Features) -> np.ndarray:
        """Compute ``a · score``, as (field, draw)."""

        def project_chunk(chunk: slice) -> np.ndarray:
            score = features.get_standardized(self.coordinate_indices[chunk]).score
            return multiply_per_fold(features, self.diagonal[:, None, chunk], score)

        chunks = make_chunk_slices(len(self.coordinate_indices), features.sample_count)
        diagonal_score = reduce(np.add, map(project_chunk, chunks or [slice(0)]))
        axis_scores = features.get_standardized(self.interaction_indices).score
        if not len(features.scaling.directions):
            return np.vstack([diagonal_score, axis_scores])
        covariance_score = multiply_per_fold(
            features,
            self.covector[:, None],
            select_rows(features.directional_scores, self.coordinate_indices),
        )
        covariance_axis_scores = features.directional_scores[self.interaction_indices]
        return np.vstack([covariance_score, diagonal_score, covariance_axis_scores, axis_scores])

    def project_gradient(self, features: Features, level: LevelValues) -> np.ndarray:
        """Compute ``a · ∇t``, as (field, draw)."""
        vectors = self.compute_vectors(features, level.coordinate_indices)
        return multiply_per_fold(features, vectors, level.gradient)


def select_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return ``array[indices]``, with no copy if that is every row, as for a sum of parameters."""
    return array if np.array_equal(indices, np.arange(len(array))) else array[indices]


def multiply_per_fold(features: Features, matrices: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Multiply each fold of a (k, draw) ``array`` by its own of the (fold, m, k) ``matrices``."""
    folds = zip(matrices, features.fold_slices, strict=True)
    return np.hstack([matrix @ array[:, rows] for matrix, rows in folds])


@dataclass(frozen=True)
class ShapeFunctions:
    """The shape functions ``ψ`` of one level set.

    Attributes
    ----------
    center
        The threshold, or the level function's median if there is none.
    widths
        Each kink's decay length below and above ``center``, shape (kink, 2).
    is_step
        Whether there is a threshold. If not, the main shape function is linear.
    """

    center: float
    widths: np.ndarray
    is_step: bool

    @classmethod
    def from_values(cls, values: np.ndarray, threshold: float | None) -> Self:
        """Set the widths from the quantiles of the level function's (draw,) ``values``."""
        sorted_values = np.sort(values)
        count = len(values)
        center = sorted_values[count // 2] if threshold is None else threshold
        center_probability = np.clip(sorted_values.searchsorted(center), 2, count - 2) / count
        z_scores = scipy.special.ndtri(center_probability) + KINK_WIDTHS[:, None] * [-1, 1]
        ranks = (scipy.special.ndtr(z_scores) * (count - 1)).astype(int)
        widths = np.abs(sorted_values[ranks] - center)
        min_width = 1e-3 * widths.max() or 1.0
        return cls(center, np.maximum(widths, min_width), threshold is not None)

    def evaluate_shapes(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate ``ψ`` and ``ψ′`` at (draw,) ``values``, each as (shape function, draw).

        The first function is the main one, and the last is the constant 1. Kinks decay to zero on
        both sides, so they stay continuous across the pole of a ratio.
        """
        offset = values - self.center
        ones = np.ones((1, len(values)))
        zeros = np.zeros_like(ones)
        if not self.is_step:
            width = self.widths[0].mean()
            return np.vstack([offset / width, ones]), np.vstack([ones / width, zeros])
        is_above = offset > 0
        rates = np.where(is_above, -1 / self.widths[:, 1:], 1 / self.widths[:, :1])
        kinks = np.exp(rates * offset)
        slopes = rates * kinks
        # Differences of two kinks vanish at the threshold, so they are continuous on one side too.
        psi = np.vstack([kinks, is_above * (kinks[1:] - kinks[0]), ones])
        derivative = np.vstack([slopes, is_above * (slopes[1:] - slopes[0]), zeros])
        return psi, derivative

    def evaluate_gates(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate smooth steps at ``center`` and their derivatives, each as (gate, draw).

        Like the kinks, they decay to zero far from ``center``.
        """
        width = self.widths[0].mean()
        rates = 1 / np.array(GATE_WIDTHS)[:, None]
        offset = (values - self.center) / width
        steps = np.tanh(rates * offset)
        envelope = 1 / (1 + (offset / 20) ** 2)
        slopes = rates * (1 - steps**2) - steps * envelope * offset / 200
        return steps * envelope, slopes * envelope / width


class LevelSetControls:
    """Builds the family, of at most ``max_controls``, of each quantity that has level sets."""

    def __init__(self, features: Features, max_controls: float) -> None:
        self.features = features
        self.max_controls = max_controls

    @cached_property
    def fold_variances(self) -> np.ndarray:
        """Minus each coordinate's slope on its score over each training set, (fold, coordinate)."""
        folds = self.features.fold_slices
        training_counts = sum_other_folds(np.array(self.features.fold_sizes)[:, None])

        def sum_training_draws(array: np.ndarray) -> np.ndarray:
            return sum_other_folds([array[:, rows].sum(axis=1) for rows in folds])

        def compute_comoment(array: np.ndarray, score: np.ndarray) -> np.ndarray:
            products = sum_other_folds([np.vecdot(array[:, r], score[:, r]) for r in folds])
            sum_products = sum_training_draws(array) * sum_training_draws(score)
            return products - sum_products / training_counts

        def compute_variances(coordinates: slice) -> np.ndarray:
            u, _, score = self.features.get_standardized(coordinates)
            return -compute_comoment(u, score) / (compute_comoment(score, score) + 1e-300)

        return np.hstack(list(self.features.map_coordinate_chunks(compute_variances)))

    def build_family(
        self,
        level_sets: Sequence[AnyLevelSet],
        levels: Sequence[LevelValues],
        interaction_count: int,
    ) -> tuple[ControlFamily, np.ndarray]:
        """Build one quantity's family.

        Parameters
        ----------
        level_sets, levels
            The quantity's level sets, and their level functions at the training draws.
        interaction_count
            The number of interacting coordinates for each level set.

        Returns
        -------
        family
            The family.
        controls
            Its controls at the training draws, shape (draw, control).
        """
        shapes = [
            ShapeFunctions.from_values(level.values, level_set.threshold)
            for level_set, level in zip(level_sets, levels, strict=True)
        ]
        fields = [
            self.fit_fields(level, shape, interaction_count)
            for level, shape in zip(levels, shapes, strict=True)
        ]
        tiers = build_control_tiers(self.features, levels, shapes, fields)
        cumulative_sizes = accumulate(sum(map(len, tier)) for tier in tiers)
        tier_sizes = sorted({size for size in cumulative_sizes if size <= self.max_controls})
        if not tier_sizes:
            tier_sizes = [max(int(self.max_controls), 1)]

        def concatenate_tiers(tiers: list[list[np.ndarray]]) -> np.ndarray:
            return np.vstack(list(chain(*tiers)))[: tier_sizes[-1]].T

        def evaluate_controls(features: Features) -> np.ndarray:
            new_levels = [
                LevelValues.from_function(level_set.level_function, features)
                for level_set in level_sets
            ]
            return concatenate_tiers(build_control_tiers(features, new_levels, shapes, fields))

        return ControlFamily(evaluate_controls, tier_sizes), concatenate_tiers(tiers)

    def fit_fields(
        self, level: LevelValues, shapes: ShapeFunctions, interaction_count: int
    ) -> VectorFields:
        """Fit one level set's fields from the mean gradient near its threshold."""
        features = self.features
        near_count = int(NEAR_THRESHOLD_FRACTION * len(level.values))
        near_mask = np.ones(len(level.values))
        if shapes.is_step:
            distance = np.abs(level.values - shapes.center)
            near_mask *= distance <= np.partition(distance, near_count)[near_count]
        gradient_sums = sum_other_folds(
            [level.gradient[:, rows] @ near_mask[rows] for rows in features.fold_slices]
        )
        covector = gradient_sums / (np.linalg.norm(gradient_sums, axis=1, keepdims=True) + 1e-300)
        fields = VectorFields(
            level.coordinate_indices,
            covector,
            covector * self.fold_variances[:, level.coordinate_indices],
            np.arange(min(interaction_count, features.scaling.dim)),
        )
        if not 0 < interaction_count < features.scaling.dim:
            return fields
        if interaction_count > 1 or level.interaction_indices is None:
            rows = subsample_evenly(np.flatnonzero(near_mask), near_count + 3)
            influence = self.compute_influence(level, fields, rows)
            level.interaction_indices = influence.argsort()[-interaction_count:]
        return replace(fields, interaction_indices=level.interaction_indices)

    def compute_influence(
        self, level: LevelValues, fields: VectorFields, rows: np.ndarray
    ) -> np.ndarray:
        """Measure how much each coordinate changes ``a · ∇t`` and ``a · score``, given ``t``.

        ``a`` is the first field, and only the draws ``rows`` are used. The result is (coordinate,).
        """
        main_fields = replace(fields, interaction_indices=fields.interaction_indices[:0])
        projections = (
            main_fields.project_gradient(self.features, level)[0],
            main_fields.project_scores(self.features)[0],
        )
        residuals = np.array(
            [projection[rows] / (np.abs(projection).mean() + 1e-300) for projection in projections]
        )
        # Remove a quadratic trend in the rank of t.
        ranks = level.values[rows].argsort().argsort() / len(rows)
        trend_basis = np.linalg.qr(np.vander(ranks, 3))[0]
        residuals -= residuals @ trend_basis @ trend_basis.T
        magnitudes = np.abs(residuals) - np.abs(residuals).mean(axis=1, keepdims=True)
        responses = np.vstack([residuals, magnitudes])
        covariances = self.features.get_standardized(rows=rows).position @ responses.T / len(rows)
        influence = (covariances**2).sum(axis=1)
        gradient = level.gradient[:, rows]
        influence[level.coordinate_indices] += (
            gradient.var(axis=1) * len(rows) / ((gradient**2).sum() + 1e-300)
        )
        return influence


def build_control_tiers(
    features: Features,
    levels: Sequence[LevelValues],
    shapes: Sequence[ShapeFunctions],
    fields: Sequence[VectorFields],
) -> list[list[np.ndarray]]:
    """Evaluate the controls of one quantity, which has one entry per level set in each sequence.

    Returns
    -------
    list
        For each of four tiers, the blocks of shape (control, draw) that it adds. The tiers hold the
        first field; the other constant fields; the first field scaled by the interacting
        coordinates; and the interacting fields scaled by them.
    """
    first_tier: list[np.ndarray] = []
    constant_tier: list[np.ndarray] = []
    scaled_tier: list[np.ndarray] = []
    interaction_tier: list[np.ndarray] = []
    first = slice(1)
    all_shapes = slice(None)
    main_field_count = 2 if len(features.scaling.directions) else 1
    for level, shape, field in zip(levels, shapes, fields, strict=True):
        operator = FieldSteinOperator(
            *shape.evaluate_shapes(level.values),
            field.project_gradient(features, level),
            field.project_scores(features),
        )
        shape_count = len(operator.psi)

        first_tier.append(operator.apply_constant_fields(all_shapes, first))
        for other_level, other_shape in zip(levels, shapes, strict=True):
            if other_shape is shape:
                continue
            gates, gate_slopes = other_shape.evaluate_gates(other_level.values)
            derivatives = field.project_gradient(features, other_level)[:, None] * gate_slopes
            first_tier += [
                operator.apply_scaled_fields(shape_index, first, gates, derivatives)
                for shape_index in range(shape_count - 1)
            ]

        constant_tier += [
            operator.apply_constant_fields(all_shapes, slice(1, main_field_count)),
            operator.apply_constant_fields(first, slice(main_field_count, None)),
        ]

        if not len(field.interaction_indices):
            continue
        field_count = main_field_count + len(field.interaction_indices)
        interacting_fields = slice(main_field_count, field_count)
        # The main shape function, the widest kink if there is one, and the constant.
        broad_shapes = sorted({0, shape_count // 3, shape_count - 1})
        u, jacobian, _ = features.get_standardized(field.interaction_indices)
        factors = np.tanh(u / 2)
        components = field.compute_vectors(features, field.interaction_indices)[:, :field_count]
        derivatives = np.repeat(np.moveaxis(components, 0, -1), features.fold_sizes, axis=-1)
        derivatives *= (1 - factors**2) / 2 * jacobian
        scaled_tier += [
            operator.apply_scaled_fields(shape_index, first, factors, derivatives)
            for shape_index in broad_shapes
        ]
        scaled_tier.append(operator.apply_constant_fields(broad_shapes[1:], interacting_fields))
        interaction_tier.append(
            operator.apply_scaled_fields(0, interacting_fields, factors, derivatives)
        )
    return [first_tier, constant_tier, scaled_tier, interaction_tier]


@dataclass(frozen=True)
class FieldSteinOperator:
    """The Stein operator on the fields ``ψ(t) a`` of one level set.

    Attributes
    ----------
    psi, psi_derivative
        ``ψ(t)`` and ``ψ′(t)``, shape (shape function, draw).
    projected_gradients, projected_scores
        ``a · ∇t`` and ``a · score``, shape (field, draw).
    """

    psi: np.ndarray
    psi_derivative: np.ndarray
    projected_gradients: np.ndarray
    projected_scores: np.ndarray

    def apply_constant_fields(
        self, shape_indices: slice | list[int], field_indices: slice
    ) -> np.ndarray:
        """Compute ``ψ′ a · ∇t + ψ a · score`` for each selected pair, as (control, draw)."""
        controls = (
            self.psi_derivative[shape_indices, None] * self.projected_gradients[field_indices]
        )
        controls += self.psi[shape_indices, None] * self.projected_scores[field_indices]
        return controls.reshape(-1, self.psi.shape[1])

    def apply_scaled_fields(
        self, shape_index: int, field_indices: slice, factors: np.ndarray, derivatives: np.ndarray
    ) -> np.ndarray:
        """Compute the controls of the fields ``f ψ a``, as (control, draw).

        ``factors`` holds each ``f`` as (factor, draw), and ``derivatives`` holds ``a · ∇f`` as
        (field, factor, draw).
        """
        controls = self.apply_constant_fields([shape_index], field_indices)[:, None] * factors
        controls += self.psi[shape_index] * derivatives[field_indices]
        return controls.reshape(-1, self.psi.shape[1])
