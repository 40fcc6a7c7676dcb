"""Polynomial families of control variates, which all quantities share."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np

from pymc_stein.core.control_variates.families.family import ControlFamily
from pymc_stein.core.control_variates.features import Features, FeatureScaling
from pymc_stein.core.operator.polynomials import (
    count_terms,
    evaluate_polynomial_controls,
    list_terms_up_to,
)

MAX_ORDER = 5  # Higher orders are dominated by a few extreme draws.

# Maps features to the controls that one tier adds, shape (control, draw).
TierFunction = Callable[[Features], np.ndarray]


def build_polynomial_family(scaling: FeatureScaling, order: int) -> ControlFamily:
    """Build all polynomials up to ``order`` in the whitened light-tailed coordinates.

    Each degree adds a tier.
    """
    dim = len(scaling.light_tailed_indices)
    terms = list_terms_up_to(dim, order)
    tier_sizes = [count_terms(dim, degree) for degree in range(1, order + 1)]
    return ControlFamily(
        lambda features: evaluate_polynomial_controls(*features.whiten_draws(), terms), tier_sizes
    )


def find_max_order(scaling: FeatureScaling, max_controls: float) -> int:
    """Return the highest order with a finite variance and at most ``max_controls`` terms, or 0."""
    dim = len(scaling.light_tailed_indices)
    if not dim:
        return 0
    orders = [
        order
        for order in range(1, MAX_ORDER + 1)
        if count_terms(dim, order) <= max_controls and order <= scaling.max_safe_order
    ]
    return max(orders, default=0)


def build_field_family(scaling: FeatureScaling, max_controls: float) -> ControlFamily:
    """Build the controls ``∂ⱼP + P scoreⱼ`` of monomial fields ``P(u)`` along single axes ``j``.

    Unlike the gradients of polynomials, these fields can scale one variable by another, as funnels
    and non-centered models require. The first tier, the scores, is always included. Each further
    tier is included if it fits within ``max_controls``.
    """
    dim = scaling.dim
    # All ordered pairs of distinct coordinates, if there are few enough.
    i, j = np.nonzero(~np.eye(dim, dtype=bool)) if dim**2 <= max_controls else np.empty((2, 0), int)

    def get_scores(features: Features) -> np.ndarray:
        return features.standardized.score

    def evaluate_same_axis(features: Features, power: int) -> np.ndarray:
        """``P = uⱼ ** power``."""
        u, jacobian, score = features.standardized
        return u ** (power - 1) * (power * jacobian + u * score)

    def evaluate_conditional(features: Features) -> np.ndarray:
        """``P`` is an indicator of a conditioned coordinate."""
        score = features.standardized.score
        return (features.compute_indicators()[:, None] * score).reshape(-1, score.shape[1])

    def evaluate_cross_axis(features: Features, power: int) -> np.ndarray:
        """``P = uᵢ ** power``."""
        u, _, score = features.standardized
        return (u**power)[i] * score[j]

    def evaluate_higher_powers(features: Features) -> np.ndarray:
        """``P = uⱼ²`` and ``uⱼ³``."""
        return np.vstack([evaluate_same_axis(features, 2), evaluate_same_axis(features, 3)])

    def evaluate_quadratic_pairs(features: Features) -> np.ndarray:
        """``P = uᵢ²`` and ``uᵢ uⱼ``."""
        products = features.standardized.position[i] * evaluate_same_axis(features, 1)[j]
        return np.vstack([evaluate_cross_axis(features, 2), products])

    optional_tiers: list[tuple[int, TierFunction]] = [
        (dim, partial(evaluate_same_axis, power=1)),
        (dim * len(scaling.cut_points), evaluate_conditional),
        (len(i), partial(evaluate_cross_axis, power=1)),
        (2 * dim, evaluate_higher_powers),
        (2 * len(i), evaluate_quadratic_pairs),
    ]
    control_counts = [dim]
    tiers: list[TierFunction] = [get_scores]
    for control_count, tier in optional_tiers:
        if 0 < control_count <= max_controls - sum(control_counts):
            control_counts.append(control_count)
            tiers.append(tier)
    return ControlFamily(
        lambda features: np.vstack([tier(features) for tier in tiers]).T,
        list(accumulate(control_counts)),
    )
