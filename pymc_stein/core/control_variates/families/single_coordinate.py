"""Control variates along a quantity's primary coordinate, the one that best predicts it.

For a field ``g(u) a``, with ``u`` a coordinate and ``a`` a fixed direction, Stein's identity gives
the control variate ``g′(u) aᵤ + g(u) a · score``. Two directions are used: the coordinate's axis,
and the fitted direction for which ``a · score`` is closest to ``-u`` by least squares. The second
compensates for the coordinate's correlation with the others.
"""

from functools import cached_property

import numpy as np

from pymc_stein.core.control_variates.families.family import ControlFamily
from pymc_stein.core.control_variates.features import Features
from pymc_stein.core.regression.crossfit import RidgeCrossFit

KNOTS = np.array([-1.6, -0.55, 0.55, 1.6])  # More knots resolve finer detail, and overfit.
POWER_COUNT = 4
SHAPE_COUNT = POWER_COUNT + len(KNOTS)
MAX_INTERACTIONS = 6  # Each adds three controls to every quantity.


class SingleCoordinateControls:
    """Builds the family of controls for each primary coordinate.

    Parameters
    ----------
    features
        The training draws. The fitted directions are stored in their ``scaling``.
    score_regression
        The regression on all the scores, or ``None`` if there are too many. Without it, only the
        coordinates' axes are used.
    max_controls
        The maximum size of a tier.

    Attributes
    ----------
    directions
        The directions ``a``, each fold's fitted on the other folds, shape (fold, axis, primary).
    interaction_indices
        The coordinates that shift or rescale each primary coordinate nonlinearly, shape
        (primary, interaction).
    """

    def __init__(
        self, features: Features, score_regression: RidgeCrossFit | None, max_controls: float
    ) -> None:
        self.max_controls = max_controls
        self.directions: np.ndarray | None = None
        self.interaction_indices = np.empty((features.scaling.dim, 0), int)
        if score_regression is None:
            return
        u = features.standardized.position
        self.directions = score_regression.fit_slopes(-u.T)[:, :, 0]
        features.scaling.directions = self.directions
        residuals = features.directional_scores + u
        influence = ((residuals * u) @ u.T) ** 2 + (np.abs(residuals) @ u.T) ** 2
        np.fill_diagonal(influence, -1)
        interaction_count = min(MAX_INTERACTIONS, len(u) - 1)
        self.interaction_indices = np.argsort(-influence, axis=1)[:, :interaction_count]

    def find_primary_indices(self, features: Features, values: np.ndarray) -> np.ndarray:
        """Find the coordinate whose ``u`` and ``u²`` correlate most with each quantity.

        ``values`` are centered, with shape (quantity, draw).
        """
        subsample = values[:, features.search_indices].T.astype(np.float32)
        linear, quadratic = (features.search_powers @ subsample) ** 2
        return (linear + quadratic / 2).argmax(axis=0)

    @cached_property
    def tier_sizes(self) -> list[int]:
        sizes = [1, 2, SHAPE_COUNT]
        if self.directions is not None:
            sizes += [2 * SHAPE_COUNT, 2 * SHAPE_COUNT + 3 * self.interaction_indices.shape[1]]
        return sorted({size for size in sizes if size <= max(self.max_controls, 1)})

    def build_family(self, primary_index: int) -> ControlFamily:
        return ControlFamily(
            lambda features: self.evaluate_controls(features, np.array([primary_index]))[0],
            self.tier_sizes,
        )

    def evaluate_controls(self, features: Features, primary_indices: np.ndarray) -> np.ndarray:
        """Evaluate the controls of several primary coordinates, as (primary, draw, control)."""
        control_count = self.tier_sizes[-1]
        u, jacobian, score = (
            array[:, None] for array in features.get_standardized(primary_indices)
        )
        g, derivative = evaluate_shape_functions(u[:, 0])
        derivative *= jacobian
        if self.directions is None:
            g *= score
            return np.add(g, derivative, out=g)[:, :control_count].mT

        # ``v`` stands for the interacting coordinates.
        interaction_indices = self.interaction_indices[primary_indices]
        v, v_jacobian, v_score = (array[interaction_indices] for array in features.standardized)
        directional_score = features.directional_scores[primary_indices, None]
        # The components of ``a`` along u and then each v, as (primary, axis, draw).
        axes = np.column_stack([primary_indices, interaction_indices])
        components = self.directions[:, axes, primary_indices[:, None]]
        components = np.repeat(np.moveaxis(components, 0, -1), features.fold_sizes, axis=-1)
        directional_controls = derivative * components[:, :1] + g * directional_score
        v_derivative = v_jacobian * components[:, 1:]
        blocks = [
            directional_controls,  # The fields g(u) a.
            derivative + g * score,  # g(u) along the axis of u.
            u * v_score,  # u along the axis of v.
            directional_controls[:, 1:2] * v + u * v_derivative,  # u v a.
            directional_score * v + v_derivative,  # v a.
        ]
        return np.hstack(blocks)[:, :control_count].mT


def evaluate_shape_functions(u: np.ndarray) -> np.ndarray:
    """Evaluate ``g = 1, u, u², u³`` and ``tanh(u − knot)`` at (primary, draw) positions ``u``.

    The result stacks ``g`` and ``g′``, with shape (2, primary, shape function, draw).
    """
    result = np.empty((2, len(u), SHAPE_COUNT, u.shape[1]))
    g, derivative = result
    g[:, 0] = 1
    derivative[:, 0] = 0
    for power in range(1, POWER_COUNT):
        np.multiply(g[:, power - 1], u, out=g[:, power])
        np.multiply(g[:, power - 1], power, out=derivative[:, power])

    # With c = exp(2 knot), tanh(u − knot) = 1 − 2c / (exp(2u) + c): one exponential for all knots.
    tanh = g[:, POWER_COUNT:]
    tanh_derivative = derivative[:, POWER_COUNT:]
    c = np.exp(2 * KNOTS)[:, None]
    np.add(np.exp(2 * u.clip(max=100))[:, None], c, out=tanh)
    np.divide(2 * c, tanh, out=tanh)
    np.subtract(1, tanh, out=tanh)
    np.square(tanh, out=tanh_derivative)
    np.subtract(1, tanh_derivative, out=tanh_derivative)
    return result
