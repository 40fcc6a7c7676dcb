"""Differentiate each element of a quantity with respect to the position."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors

from pymc_stein.graphs.evaluate.batched import to_plain_tensors
from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.graphs.smoothness.discontinuities import DiscontinuityFinder
from pymc_stein.graphs.smoothness.value_and_gradient import ValueAndGradient, flatten_outputs
from pymc_stein.internals import rewrite_pregrad
from pymc_stein.model.quantities.positions import InputShapes

# An element index that selects a random linear combination of all of the elements.
RANDOM_PROJECTION_INDEX = -1


class ElementGradient(NamedTuple):
    """One element of a quantity, evaluated at many positions.

    Attributes
    ----------
    inputs : ndarray of shape (draw, input)
        The coordinates that the quantity uses, and a last column with the element's index.
    values : ndarray of shape (draw,)
    gradient : ndarray of shape (draw, input)
    """

    inputs: np.ndarray
    values: np.ndarray
    gradient: np.ndarray


class QuantityGradients:
    """The value and gradient of any element of a quantity, from one compiled function.

    Parameters
    ----------
    graph : Variable
        The quantity, as a function of the inputs in ``shapes``.
    shapes : InputShapes
    element_sds : ndarray of shape (element,)
        The posterior standard deviation of each element, which scales the random projection.

    Attributes
    ----------
    coordinate_indices : ndarray of int
        The coordinates of the variables that the quantity depends on.
    projection_weights : ndarray of shape (element,)
        The linear combination that ``RANDOM_PROJECTION_INDEX`` selects.
    """

    def __init__(self, graph: Variable, shapes: InputShapes, element_sds: np.ndarray) -> None:
        with set_graph_flags():
            elements = rewrite_pregrad(to_plain_tensors([graph])[0].ravel().astype("float64"))
        offsets = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes.values())])
        dependencies = set(ancestors([elements]))
        indices_by_input = {
            variable: np.arange(offsets[index], offsets[index + 1])
            for index, variable in enumerate(shapes)
            if variable in dependencies
        }
        self.coordinate_indices = np.concatenate(list(indices_by_input.values()))

        element_count = len(element_sds)
        directions = np.random.default_rng(0).normal(size=element_count)
        self.projection_weights = directions / np.where(element_sds, element_sds, 1)
        element_index = pt.lscalar("element")
        one_hot = pt.eq(np.arange(element_count), element_index)
        weights = pt.where(element_index < 0, self.projection_weights, one_hot)
        inputs = [*indices_by_input, element_index]
        input_shapes = [*(shapes[variable] for variable in indices_by_input), ()]
        self.value_and_gradient = ValueAndGradient(
            inputs, input_shapes, [elements @ weights], pt.zeros(()), []
        )

    def evaluate_element(self, position: np.ndarray, element_index: int) -> ElementGradient:
        """Evaluate one element at the (draw, coordinate) ``position``."""
        inputs = np.column_stack(
            [position[:, self.coordinate_indices], np.full(len(position), element_index)]
        )
        values, _, *gradients = self.value_and_gradient.function(
            *self.value_and_gradient.split_inputs(inputs)
        )
        return ElementGradient(inputs, values, flatten_outputs(gradients))

    def is_valid(self, position: np.ndarray, expected_values: np.ndarray) -> bool:
        """Return whether control variates can use the gradients.

        At the (draw, coordinate) ``position``, a random projection of the elements must match that
        of the (draw, element) ``expected_values``, have no discontinuity near the draws, and have
        a finite gradient that agrees with its values.
        """
        inputs, values, gradient = self.evaluate_element(position, RANDOM_PROJECTION_INDEX)
        if not np.allclose(values, expected_values @ self.projection_weights, rtol=1e-5, atol=1e-3):
            return False
        function = self.value_and_gradient
        continuous_inputs = {
            variable for variable in function.inputs if variable.dtype.startswith("float")
        }
        if not continuous_inputs or not continuous_inputs.issubset(function.gradients):
            return False
        if not np.isfinite(gradient).all():
            return False
        with np.errstate(all="ignore"):
            finder = DiscontinuityFinder(function, continuous_inputs, inputs, values, gradient)
            # The values are not a log density, so a low one does not mark a negligible region.
            finder.min_logp = -np.inf
            return not (finder.find_discontinuous() or finder.find_wrong_gradients())


@dataclass(frozen=True)
class ElementLevel:
    """The element ``index`` of a quantity, as a level function for control variates."""

    gradients: QuantityGradients
    index: int

    def __call__(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Evaluate at the (draw, coordinate) ``position``.

        Returns
        -------
        values : ndarray of shape (draw,)
        coordinate_indices : ndarray of shape (active,)
            The coordinates along which the gradient is nonzero at some draw.
        gradient : ndarray of shape (active, draw)
        """
        _, values, gradient = self.gradients.evaluate_element(position, self.index)
        active_indices = np.flatnonzero(gradient.any(axis=0))
        # An overflow at an extreme draw is far from any threshold, where the controls vanish.
        gradient = np.nan_to_num(gradient.T[active_indices], copy=False, posinf=0, neginf=0)
        return values, self.gradients.coordinate_indices[active_indices], gradient
