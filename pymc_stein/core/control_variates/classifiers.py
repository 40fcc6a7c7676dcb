"""Level sets for an indicator that has no graph, from classifiers fitted to its draws.

A classifier's boundary encloses its training events more tightly than it does new ones. A control
variate with a jump on that boundary then biases the probability of the rarer outcome downward.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_stein.core.control_variates.features import Features
from pymc_stein.core.level_sets import LevelFunction, LevelSet
from pymc_stein.core.regression.crossfit import FOLD_COUNT
from pymc_stein.core.surrogates import MAX_TRAINING_ERRORS, SurrogateFitter

# The limit on a classifier's held-out errors, relative to those of a constant prediction. A weaker
# classifier reduces the variance no more than the primary coordinate's controls do. It also biases
# the probability down by about one draw, partly because its interactions are chosen on all draws.
MAX_RELATIVE_ERROR = 0.5


@dataclass(frozen=True, eq=False)
class CrossFittedLevel:
    """One level function for each half of the folds, fitted on the other half.

    Each is shifted by its level set's threshold and divided by its entry in ``scales``.
    """

    level_sets: tuple[LevelSet, ...]
    scales: tuple[float, ...]

    def evaluate(self, features: Features) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return what a ``LevelFunction`` does, using for each draw the fit that excluded it."""
        position = features.draws.position
        results = [level_set.level_function(position) for level_set in self.level_sets]
        indices = np.unique(np.concatenate([half_indices for _, half_indices, _ in results]))
        values = np.empty(features.sample_count)
        gradient = np.zeros((len(indices), features.sample_count))
        for fold, rows in enumerate(features.fold_slices):
            half = 2 * fold // FOLD_COUNT
            half_values, half_indices, half_gradient = results[half]
            scale = self.scales[half]
            values[rows] = (half_values[rows] - self.level_sets[half].threshold) / scale
            gradient[indices.searchsorted(half_indices), rows] = half_gradient[:, rows] / scale
        return values, indices, gradient


@dataclass(frozen=True)
class CrossFittedLevelSet:
    """A jump at zero. It has no rank uncertainty: the residuals show its misclassifications."""

    level_function: CrossFittedLevel
    threshold: float = 0.0
    rank_uncertainty: float = 0.0


AnyLevelFunction = LevelFunction | CrossFittedLevel
AnyLevelSet = LevelSet | CrossFittedLevelSet


class ClassifierFitter:
    """Fits classifiers on the draws of ``features``, and on each half of them."""

    def __init__(self, features: Features) -> None:
        self.features = features
        midpoint = features.fold_slices[FOLD_COUNT // 2].start
        self.training_rows = [slice(midpoint, None), slice(midpoint)]

    @cached_property
    def full_fitter(self) -> SurrogateFitter:
        return SurrogateFitter(self.features.draws.position)

    @cached_property
    def half_fitters(self) -> list[SurrogateFitter]:
        return [SurrogateFitter(self.features.draws.position[rows]) for rows in self.training_rows]

    def fit_level_sets(
        self, values: np.ndarray, primary_index: int, allows_classifier: bool
    ) -> tuple[AnyLevelSet, ...]:
        """Fit a level set that separates the two distinct values in (draw,) ``values``.

        The coordinate ``primary_index`` is used if it separates them, and otherwise a classifier
        if ``allows_classifier``. The tuple holds one level set, or none.
        """
        position = self.features.draws.position
        events = values == values.max()
        in_sample = self.full_fitter.fit_level_set(values, primary_index, allows_classifier)
        if not in_sample:
            return ()
        is_above = in_sample[0].level_function(position)[0] > in_sample[0].threshold
        if np.count_nonzero(is_above != events) <= MAX_TRAINING_ERRORS:
            return in_sample

        level_sets = tuple(
            level_set
            for fitter, rows in zip(self.half_fitters, self.training_rows, strict=True)
            for level_set in fitter.fit_level_set(values[rows], primary_index, True)
        )
        if len(level_sets) < 2:
            return ()
        scales = tuple(level_set.level_function(position)[0].std() for level_set in level_sets)
        if not all(scales):
            return ()
        level_function = CrossFittedLevel(level_sets, scales)
        error_count = np.count_nonzero((level_function.evaluate(self.features)[0] > 0) != events)
        if error_count >= MAX_RELATIVE_ERROR * min(events.sum(), (~events).sum()):
            return ()
        return (CrossFittedLevelSet(level_function),)
