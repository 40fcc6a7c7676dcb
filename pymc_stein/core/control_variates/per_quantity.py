"""Control variates built for individual quantities, and subtracted before the shared ones."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np

from pymc_stein.core.control_variates.classifiers import AnyLevelSet, ClassifierFitter
from pymc_stein.core.control_variates.families.family import ControlFamily, FittedFamily
from pymc_stein.core.control_variates.families.level_set_controls import (
    LevelSetControls,
    LevelValues,
)
from pymc_stein.core.control_variates.families.single_coordinate import SingleCoordinateControls
from pymc_stein.core.control_variates.features import MAX_CACHED_DIM, Features
from pymc_stein.core.level_sets import CoordinateLevel
from pymc_stein.core.regression.crossfit import RidgeCrossFit, stack_candidates
from pymc_stein.core.stats.plain_mean import QuantityMetadata
from pymc_stein.core.surrogates import SurrogateFitter
from pymc_stein.runtime.slicing import ELEMENTS_PER_CHUNK

# A larger ridge loses variance reduction. A smaller one gives similar shape functions huge slopes
# of opposite signs.
COORDINATE_RIDGE = 1e-4
LEVEL_SET_RIDGE = 1e-5
MAX_CACHED_ELEMENTS = 6e6


@dataclass
class PerQuantityFit:
    """The per-quantity controls of a batch of quantities, and the residuals that they leave.

    Attributes
    ----------
    residuals
        Shape (quantity, draw).
    fitted_families
        The controls subtracted so far.
    threshold_error
        The error from a threshold that is known only to lie between some draws, which the residuals
        do not show, shape (quantity,).
    leverage
        The Mahalanobis distance from zero of the unbounded controls' means, shape (quantity,).
    """

    residuals: np.ndarray
    fitted_families: list[FittedFamily]
    threshold_error: np.ndarray
    leverage: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray) -> "PerQuantityFit":
        """Start from (quantity, draw) ``values``, with no controls subtracted."""
        return cls(values.copy(), [], np.zeros(len(values)), np.zeros(len(values)))

    def subtract_controls(
        self,
        families: Sequence[ControlFamily],
        regression: RidgeCrossFit,
        quantity_indices: np.ndarray,
    ) -> None:
        """Regress some residuals on ``families``, and subtract the best combination of tiers.

        Parameters
        ----------
        families, regression
            The families, and a batch of regressions with one for each.
        quantity_indices
            The quantities to regress on each family, shape (family, quantity).
        """
        values = self.residuals[quantity_indices]
        slopes = regression.fit_slopes(values.mT)
        # The first candidate subtracts nothing.
        candidates = np.empty((1 + slopes.shape[-2], *values.shape))
        candidates[0] = values
        regression.compute_residuals(values, slopes, candidates[1:])
        residuals, weights = stack_candidates(
            candidates.reshape(len(candidates), quantity_indices.size, -1), regression.weights
        )
        self.residuals[quantity_indices.ravel()] = residuals
        # The axes are fold (f), family (b), control (p), candidate (c) and quantity (q).
        tier_weights = weights[1:].reshape(-1, *quantity_indices.shape)
        stacked_slopes = np.einsum("fbpcq,cbq->bfpq", slopes, tier_weights)
        control_means = regression.control_means.swapaxes(0, 1)
        self.fitted_families += map(
            FittedFamily, families, control_means, stacked_slopes, quantity_indices.tolist()
        )


class PerQuantityFitter:
    """Fits each quantity's level-set and single-coordinate controls on the training draws."""

    def __init__(self, features: Features, coordinate_controls: SingleCoordinateControls) -> None:
        self.features = features
        self.coordinate_controls = coordinate_controls
        self.level_set_controls = LevelSetControls(features, coordinate_controls.max_controls)
        self.classifier_fitter = ClassifierFitter(features)
        self.original_indices = features.draws.coordinate_indices.argsort()
        self.elements_per_family = features.sample_count * coordinate_controls.tier_sizes[-1]
        # With few coordinates, every batch of quantities needs the same regressions.
        element_count = features.scaling.dim * self.elements_per_family
        self.is_cache_enabled = element_count <= MAX_CACHED_ELEMENTS
        self.regression_cache: dict[tuple[int, ...], RidgeCrossFit] = {}

    @cached_property
    def search_surrogate_fitter(self) -> SurrogateFitter:
        """A fitter on the draws ``features.search_indices``."""
        return SurrogateFitter(self.features.draws.take_rows(self.features.search_indices).position)

    @cached_property
    def distinct_draw_count(self) -> int:
        return len(np.unique(self.features.draws.x[..., 0]))

    def get_or_fit_regression(self, primary_indices: tuple[int, ...]) -> RidgeCrossFit:
        """Return a batch of regressions, one on each primary coordinate's controls."""
        regression = self.regression_cache.get(primary_indices)
        if regression is None:
            regression = RidgeCrossFit(
                self.coordinate_controls.evaluate_controls(
                    self.features, np.array(primary_indices)
                ),
                self.coordinate_controls.tier_sizes,
                [COORDINATE_RIDGE],
                self.features.weights,
            )
            if self.is_cache_enabled:
                self.regression_cache[primary_indices] = regression
        return regression

    def find_primary_indices(self, values: np.ndarray) -> np.ndarray:
        """Find the primary coordinate of each of the centered (quantity, draw) ``values``."""
        features = self.features
        dim = features.scaling.dim
        primary_indices = np.full(len(values), dim)
        if dim > MAX_CACHED_DIM:
            # A quantity that is monotonic in one coordinate needs no search among thousands.
            subsample = values[:, features.search_indices].T
            matches = self.search_surrogate_fitter.match_coordinates(subsample)
            for quantity, match in enumerate(matches):
                if isinstance(match, CoordinateLevel):
                    index = features.draws.coordinate_indices[match.coordinate_index]
                    primary_indices[quantity] = index
        is_unmatched = primary_indices >= dim
        if is_unmatched.any():
            primary_indices[is_unmatched] = self.coordinate_controls.find_primary_indices(
                features, values[is_unmatched]
            )
        return primary_indices

    def fit_controls(self, values: np.ndarray, metadata: QuantityMetadata) -> PerQuantityFit:
        """Subtract each quantity's level-set controls, then those of its primary coordinate.

        ``values`` are centered, with shape (quantity, draw).
        """
        fit = PerQuantityFit.from_values(values)
        # Neighboring quantities often share a level function, whose gradient may be slow.
        evaluate_level = lru_cache(4)(partial(LevelValues.from_function, features=self.features))
        primary_indices = np.zeros(len(values), int)
        lacks_level_sets = np.array([not level_sets for level_sets in metadata.level_sets])
        if lacks_level_sets.any():
            primary_indices[lacks_level_sets] = self.find_primary_indices(values[lacks_level_sets])

        quantities_by_primary = defaultdict(list)
        # The quantities whose primary coordinate is chosen after their level-set controls.
        deferred_quantities = []
        for quantity, row in enumerate(values):
            level_sets = metadata.level_sets[quantity]
            interaction_count = metadata.interaction_counts[quantity]
            is_binary = has_two_values(row)
            if is_binary and not level_sets:
                level_sets = self.classifier_fitter.fit_level_sets(
                    row, self.original_indices[primary_indices[quantity]], interaction_count > 0
                )
            if not level_sets:
                quantities_by_primary[primary_indices[quantity]].append(quantity)
                continue
            levels = [evaluate_level(level_set.level_function) for level_set in level_sets]
            is_coordinate = isinstance(level_sets[0].level_function, CoordinateLevel)
            if is_coordinate and level_sets[0].threshold is None:
                smooth_indices = levels[0].coordinate_indices
                primary_index = smooth_indices[0] if smooth_indices.size else 0
                quantities_by_primary[primary_index].append(quantity)
                continue
            self.subtract_level_set_controls(fit, quantity, level_sets, levels, interaction_count)
            if rank_uncertainty := level_sets[0].rank_uncertainty:
                jump = np.ptp(row)
                fit.threshold_error[quantity] = rank_uncertainty * jump / self.distinct_draw_count
            if not is_binary:
                deferred_quantities.append(quantity)

        if deferred_quantities:
            deferred_indices = self.coordinate_controls.find_primary_indices(
                self.features, fit.residuals[deferred_quantities]
            )
            for quantity, primary_index in zip(deferred_quantities, deferred_indices, strict=True):
                quantities_by_primary[primary_index].append(quantity)
        self.subtract_coordinate_controls(fit, quantities_by_primary)
        return fit

    def subtract_level_set_controls(
        self,
        fit: PerQuantityFit,
        quantity: int,
        level_sets: Sequence[AnyLevelSet],
        levels: Sequence[LevelValues],
        interaction_count: int,
    ) -> None:
        """Subtract the controls of one quantity's level sets from its residuals in ``fit``."""
        family, controls = self.level_set_controls.build_family(
            level_sets, levels, interaction_count
        )
        regression = RidgeCrossFit(
            controls[None], family.tier_sizes, [LEVEL_SET_RIDGE], self.features.weights
        )
        fit.subtract_controls([family], regression, np.array([[quantity]]))

    def subtract_coordinate_controls(
        self, fit: PerQuantityFit, quantities_by_primary: Mapping[int, list[int]]
    ) -> None:
        """Subtract each primary coordinate's controls from its quantities' residuals in ``fit``."""
        for batch in self.batch_primary_indices(quantities_by_primary):
            quantity_indices = np.array([quantities_by_primary[index] for index in batch])
            regression = self.get_or_fit_regression(batch)
            families = [self.coordinate_controls.build_family(index) for index in batch]
            fit.subtract_controls(families, regression, quantity_indices)
            fit.leverage[quantity_indices] = regression.compute_leverage()[:, None]

    def batch_primary_indices(
        self, quantities_by_primary: Mapping[int, list[int]]
    ) -> Iterator[tuple[int, ...]]:
        """Yield batches of primary coordinates with equal numbers of quantities.

        A batch's controls fit the CPU cache. Where regressions are cached, each is its own batch.
        """
        indices_by_quantity_count = defaultdict(list)
        for primary_index, quantities in quantities_by_primary.items():
            indices_by_quantity_count[len(quantities)].append(primary_index)
        batch_size = 1
        if not self.is_cache_enabled:
            batch_size = max(ELEMENTS_PER_CHUNK // self.elements_per_family, 1)
        for indices in indices_by_quantity_count.values():
            for start in range(0, len(indices), batch_size):
                yield tuple(indices[start : start + batch_size])


def has_two_values(values: np.ndarray) -> bool:
    """Return whether (draw,) ``values`` take at most two distinct values."""
    if len(set(values[:8])) > 2:
        return False
    return bool(((values == values.min()) | (values == values.max())).all())
