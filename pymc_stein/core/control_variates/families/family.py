"""Records for a family of control variates, before and after fitting."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_stein.core.control_variates.features import Features


@dataclass(frozen=True)
class ControlFamily:
    """A set of control variates, in nested tiers.

    Attributes
    ----------
    evaluate
        Maps the features of some draws to their controls, shape (draw, control).
    tier_sizes
        The number of leading controls in each tier, in increasing order.
    source_folds
        For each control that was built from a draw, that draw's fold; -1 for other controls.
        ``None`` if there are no such controls.
    """

    evaluate: Callable[[Features], np.ndarray]
    tier_sizes: list[int]
    source_folds: np.ndarray | None = None


def concatenate_families(first: ControlFamily, second: ControlFamily) -> ControlFamily:
    """Prepend all of ``first``, which must have no source folds, to each tier of ``second``.

    ``first`` alone is also a tier, unless ``second`` has source folds.
    """
    first_size = first.tier_sizes[-1]
    tier_sizes = [first_size + size for size in second.tier_sizes]
    source_folds = None
    if second.source_folds is None:
        tier_sizes.insert(0, first_size)
    else:
        source_folds = np.append(np.full(first_size, -1), second.source_folds)
    return ControlFamily(
        lambda features: np.hstack([first.evaluate(features), second.evaluate(features)]),
        tier_sizes,
        source_folds,
    )


@dataclass(frozen=True)
class FittedFamily:
    """A family with the slopes by which its controls are subtracted from some quantities.

    Attributes
    ----------
    family
        The controls.
    control_means
        Their means over each fold's training draws, shape (fold, control).
    slopes
        Shape (fold, control, quantity).
    quantity_indices
        The quantities to which the last axis of ``slopes`` refers.
    """

    family: ControlFamily
    control_means: np.ndarray
    slopes: np.ndarray
    quantity_indices: list[int] | slice

    @property
    def fold_offsets(self) -> np.ndarray:
        """What each fold's slopes would subtract from the mean of all draws, (fold, quantity)."""
        return self.control_means.mean(axis=0) @ self.slopes
