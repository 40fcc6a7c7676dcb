"""Choose a transform for each variable, and map draws to positions in the unconstrained space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pytensor.graph import Variable

from pymc_stein import internals
from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.batched import BatchedFunction
from pymc_stein.graphs.inspect import is_continuous
from pymc_stein.graphs.smoothness.value_and_gradient import split_position
from pymc_stein.model.variables import make_symbolic_input

# A draw on a bound is shifted toward the mean by these fractions of its distance, in turn.
BOUND_OFFSETS = (1e-14, 1e-10, 1e-6)


def choose_transform(model: pm.Model, rv: Variable) -> internals.Transform | None:
    """Return the transform of ``rv``, chosen so that the density vanishes at infinity.

    It is the model's transform, with two exceptions. A continuous variable without one gets PyMC's
    default, which removes its hard boundary. A circular transform becomes an interval transform.
    """
    transform = model.rvs_to_transforms[rv]
    if transform is None and is_continuous(rv):
        transform = internals.default_transform(rv.owner.op, rv)
    if isinstance(transform, internals.CircularTransform):
        return internals.Interval(-np.pi, np.pi)
    return transform


def is_periodic(transform: internals.Transform | None) -> bool:
    """Return whether positions wrap around, so that the density does not vanish at their bounds."""
    components = getattr(transform, "transform_list", [transform])
    return any(getattr(component, "name", None) == "circular" for component in components)


@dataclass(frozen=True)
class Positions:
    """Draws in the unconstrained space.

    Attributes
    ----------
    x : ndarray of shape (draw, coordinate)
        The flattened positions of all variables, concatenated.
    shapes : list of tuple
        The shape of each variable's position.
    on_bound_by_variable : list of ndarray of shape (draw,)
        For each variable, a mask of the draws that were shifted off a bound of its support.
    """

    x: np.ndarray
    shapes: list[tuple[int, ...]]
    on_bound_by_variable: list[np.ndarray]


class UnconstrainedSpace:
    """The map from the values of a model's free variables to their positions.

    Parameters
    ----------
    model : pm.Model
    variables : sequence of Variable
        The sampled free variables, in the order of the coordinates.
    values : sequence of ndarray of shape (draw, ...)
        The draws of each variable. Only their shapes are used.

    Attributes
    ----------
    transforms : dict
        The transform of each variable, or ``None``.
    position_variables : list of Variable
        The graph of each variable's position.
    """

    def __init__(
        self, model: pm.Model, variables: Sequence[Variable], values: Sequence[np.ndarray]
    ) -> None:
        self.model = model
        self.variables = list(variables)
        self.transforms = {rv: choose_transform(model, rv) for rv in variables}
        inputs = []
        replacements = {}
        for rv, array in zip(variables, values, strict=True):
            tensor_input, replacements[rv] = make_symbolic_input(rv, array.shape[1:])
            inputs.append(tensor_input)
        self.position_variables = []
        for rv, transform in self.transforms.items():
            position = replacements[rv]
            if transform is not None:
                position = transform.forward(position, *rv.owner.inputs)
            self.position_variables.append(position)
        # Bounds can depend on other variables, including observed ones.
        replacements |= {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        outputs = internals.replace_vars_in_graphs(self.position_variables, replacements)
        self._forward_function = BatchedFunction(inputs, outputs, rewrite="never")

    def compute_positions(
        self, values: Sequence[np.ndarray], offsets: Sequence[float] = BOUND_OFFSETS
    ) -> Positions:
        """Map draws to the unconstrained space.

        Parameters
        ----------
        values : sequence of ndarray of shape (draw, ...)
            The draws of each variable.
        offsets : sequence of float
            Rounding can put a draw on a bound, where its position is infinite. Such a draw is
            shifted toward the mean by each of these fractions until its position is finite.

        Raises
        ------
        SteinError
            If a position is still not finite after the last offset.
        """
        first_positions = self._forward_function(*(array[:1] for array in values))
        shapes = [position.shape[1:] for position in first_positions]
        x = np.empty((len(values[0]), sum(map(math.prod, shapes))))
        position_views = self._forward_function(*values, out=split_position(x, shapes))
        on_bound_masks = [find_nonfinite_rows(view) for view in position_views]
        nonfinite_masks = on_bound_masks
        values = list(values)
        for offset in offsets:
            if not np.any(nonfinite_masks):
                break
            for index, mask in enumerate(nonfinite_masks):
                if mask.any():
                    shifted = values[index].astype(float)
                    values[index] = shifted
                    shifted[mask] += offset * (shifted.mean(axis=0) - shifted[mask])
            self._forward_function(*values, out=position_views)
            nonfinite_masks = [find_nonfinite_rows(view) for view in position_views]
        for rv, mask in zip(self.variables, nonfinite_masks, strict=True):
            if mask.any():
                raise SteinError(
                    f"{mask.sum()} draws of {rv.name!r} lie outside its support in this model. "
                    "Pass the model that was sampled, and draws on the variable's constrained "
                    "scale."
                )
        return Positions(x, shapes, on_bound_masks)


def find_nonfinite_rows(array: np.ndarray) -> np.ndarray:
    """Return a (draw,) mask of the draws of a (draw, ...) ``array`` with a NaN or an infinity."""
    return ~np.isfinite(array).reshape(len(array), -1).all(axis=1)
