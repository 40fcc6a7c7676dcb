"""Find the bounds and jumps of a quantity beyond the draws, where no residual can show them.

Control variates can match a quantity at every draw and still miss a jump or a kink further out.
So its graph is evaluated along rays from the center, through some draws, to three times their
distance. High-order differences vanish where it is smooth, and preserve the size of a jump.
"""

from collections.abc import Callable, Sequence

import numpy as np
import scipy
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort

from pymc_stein.graphs.evaluate.indexing import flatten_per_draw
from pymc_stein.graphs.evaluate.numpy_ops import is_supported_op
from pymc_stein.graphs.inspect import find_dependents, get_scalar_op_name, is_continuous
from pymc_stein.runtime.slicing import make_chunk_slices, subsample_evenly

# More rays find jumps that are confined to narrower regions.
RAY_COUNT = 128
# A higher order accepts more strongly curved functions as smooth.
DIFFERENCE_ORDER = 6
# The points of a ray, as multiples of its draw's distance from the center.
NEAR_MULTIPLIERS = np.arange(25) / 8
FAR_MULTIPLIERS = np.array([20.0])
# The outermost point of each finite difference.
DIFFERENCE_MULTIPLIERS = NEAR_MULTIPLIERS[DIFFERENCE_ORDER:]
IS_EXTRAPOLATED = DIFFERENCE_MULTIPLIERS > 1
# The mass beyond each point relative to that just beyond the draws, for an exponential tail.
RELATIVE_TAIL_MASS = np.minimum(float(RAY_COUNT) ** (1.5 - DIFFERENCE_MULTIPLIERS), 1)
# Beyond this many standard deviations, a ray grows exponentially, so as to cover a heavy tail.
LINEAR_WIDTH = 4.0
# An extreme value is a bound if at least this many rays end on it.
MIN_TIES_FOR_BOUND = 3
# Ops that can saturate or have a kink, in addition to discrete and unsupported ones.
KINK_OR_SATURATING_OPS = {
    *("Abs", "Maximum", "Minimum", "Clip", "Max", "Min", "SortOp", "Mod", "IntDiv", "ArcTan2"),
    *("Sign", "Floor", "Ceil", "Trunc", "RoundHalfToEven", "Sigmoid", "Softplus", "Tanh", "ArcTan"),
    *("Erf", "Erfc", "Softmax", "LogSoftmax", "GammaInc", "GammaIncC", "BetaInc", "SplineWrapper"),
}

# Maps one (point, ...) array for each input to an array of shape (point, column).
PointFunction = Callable[..., np.ndarray]


def may_kink_or_saturate(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> bool:
    """Return whether an Op between ``inputs`` and ``outputs`` can jump, kink or saturate."""
    nodes = list(toposort(outputs))
    dependents = find_dependents(nodes, inputs)

    def is_nonsmooth(node: Apply) -> bool:
        variables = dependents.intersection([*node.inputs, *node.outputs])
        if not all(map(is_continuous, variables)):
            return True
        if is_supported_op(node.op):
            return get_scalar_op_name(node.op) in KINK_OR_SATURATING_OPS
        if not hasattr(node.op, "inner_inputs"):
            return True
        return may_kink_or_saturate(node.op.inner_inputs, node.op.inner_outputs)

    return any(is_nonsmooth(node) for node in nodes if node.outputs[0] in dependents)


def find_kinked_elements(inputs: Sequence[Variable], output: Variable, size: int) -> np.ndarray:
    """Flag each of the ``size`` elements of ``output`` that can jump, kink or saturate.

    The parts of a concatenation are examined separately, so that a steep but smooth part is not
    mistaken for a jump.
    """
    node = output.owner
    op_name = node and get_scalar_op_name(node.op)
    if op_name in ("Identity", "ViewOp"):
        return find_kinked_elements(inputs, node.inputs[0], size)
    parts = []
    if op_name in ("MakeVector", "Join"):
        part_ndim = 1 if op_name == "Join" else 0
        parts = [part for part in node.inputs if part.ndim == part_ndim]
    part_sizes = [part.type.shape[0] if part.ndim else 1 for part in parts]
    if None in part_sizes or sum(part_sizes) != size or not size:
        return np.full(size, may_kink_or_saturate(inputs, [output]))
    return np.concatenate(
        [
            find_kinked_elements(inputs, part, part_size)
            for part, part_size in zip(parts, part_sizes, strict=True)
        ]
    )


class InputExtrapolator:
    """Moves the draws of one input away from their center, within their apparent support.

    Parameters
    ----------
    values : ndarray of shape (draw, ...)
        The draws of the input.
    scale : {"plain", "log", None}
        Whether the position is known to be the variable itself or its logarithm. With ``None``, an
        element is moved on the logit scale if its draws are in (0, 1), else on the log scale if
        they are positive.
    """

    def __init__(self, values: np.ndarray, scale: str | None) -> None:
        self.values = values
        is_positive = (values.min(axis=0) > 0) & (scale != "plain")
        is_probability = is_positive & (values.max(axis=0) < 1) & (scale is None)
        self.transform_masks = [is_probability, is_positive]
        sample = self.to_unconstrained(subsample_evenly(values, 4 * RAY_COUNT))
        lower, self.center, upper = np.quantile(sample, [0.16, 0.5, 0.84], axis=0)
        self.width = LINEAR_WIDTH * np.where(upper > lower, upper - lower, 1) / 2

    def to_unconstrained(self, x: np.ndarray) -> np.ndarray:
        return np.select(self.transform_masks, [scipy.special.logit(x), np.log(x)], x)

    def __call__(self, multipliers: np.ndarray, draw_indices: np.ndarray) -> np.ndarray:
        """Compute the points of the rays through ``draw_indices``, as (multiplier × ray, ...).

        In unconstrained space, y = center + width sinh(multiplier asinh((x - center) / width)).
        An integer input keeps its values.
        """
        if self.values.dtype.kind != "f":
            return np.concatenate([self.values[draw_indices]] * len(multipliers))
        x = self.to_unconstrained(self.values[draw_indices])
        distance = np.arcsinh((x - self.center) / self.width)
        y = self.center + self.width * np.sinh(
            np.concatenate(np.multiply.outer(multipliers, distance))
        )
        return np.select(self.transform_masks, [scipy.special.expit(y), np.exp(y)], y)


class RayExtrapolator:
    """Evaluates a function along rays through the extreme draws and some evenly spaced ones.

    Parameters
    ----------
    function : callable
        Maps one (point, ...) array for each input to an array of shape (point, column).
    values : sequence of ndarray of shape (draw, ...)
        The draws of each input.
    scales : sequence of {"plain", "log", None}
        The scale of each input, as in ``InputExtrapolator``.

    Attributes
    ----------
    draw_indices : ndarray of shape (ray,)
        The draw through which each ray passes.
    draw_outputs : ndarray of shape (ray, column)
        The values of ``function`` at those draws.
    """

    def __init__(
        self, function: PointFunction, values: Sequence[np.ndarray], scales: Sequence[str | None]
    ) -> None:
        self.function = function
        self.values = values
        extreme_indices = [
            find_extreme(flatten_per_draw(array), axis=0)
            for array in values
            for find_extreme in (np.argmin, np.argmax)
        ]
        self.draw_indices = np.union1d(
            subsample_evenly(np.unique(np.concatenate(extreme_indices)), RAY_COUNT),
            subsample_evenly(np.arange(len(values[0])), RAY_COUNT),
        )
        self.input_extrapolators = list(map(InputExtrapolator, values, scales))
        self.draw_outputs = function(*(array[self.draw_indices] for array in values))

    def evaluate_rays(self, multipliers: np.ndarray, draw_indices: np.ndarray) -> np.ndarray:
        """Evaluate the function as (multiplier, ray, column), with NaN where it is not finite."""
        outputs = self.function(
            *(extrapolate(multipliers, draw_indices) for extrapolate in self.input_extrapolators)
        )
        shape = (len(multipliers), len(draw_indices), -1)
        return np.where(np.isfinite(outputs), outputs, np.nan).reshape(shape)

    def find_bounds(self) -> np.ndarray:
        """Find each column's minimum and maximum, as (2, column); NaN unless both saturate."""
        (outputs,) = self.evaluate_rays(FAR_MULTIPLIERS, self.draw_indices)
        extremes = np.array([np.fmin.reduce(outputs), np.fmax.reduce(outputs)])
        tolerance = 1e-9 * (extremes[1] - extremes[0])
        tie_counts = (np.abs(outputs - extremes[:, None]) <= tolerance).sum(axis=1)
        return np.where(tie_counts.min(axis=0) >= MIN_TIES_FOR_BOUND, extremes, np.nan)

    def estimate_unobserved_jumps(self, is_bounded: np.ndarray) -> np.ndarray:
        """Estimate the size of a jump that no draw crossed, discounted by its distance.

        ``is_bounded`` and the result have shape (column,).
        """
        column_count = self.draw_outputs.shape[1]
        roughness = np.zeros((len(IS_EXTRAPOLATED), column_count))
        linear_range = NEAR_MULTIPLIERS[-1] * np.ptp(self.draw_outputs, axis=0)
        input_size = sum(array[0].size for array in self.values)
        elements_per_ray = len(NEAR_MULTIPLIERS) * (column_count + input_size)
        for chunk in make_chunk_slices(len(self.draw_indices), elements_per_ray, min_row_count=1):
            outputs = self.evaluate_rays(NEAR_MULTIPLIERS, self.draw_indices[chunk])
            max_increment = np.fmax.reduce(np.abs(np.diff(outputs, axis=0)))
            jumps = np.minimum(np.abs(np.diff(outputs, DIFFERENCE_ORDER, axis=0)), max_increment)
            # Where a column is already far outside the range of its draws, growth is not a jump.
            growth = np.fmax.accumulate(np.abs(outputs - outputs[0]))[DIFFERENCE_ORDER - 1 : -1]
            jumps = np.where(
                is_bounded | (growth <= linear_range),
                jumps,
                linear_range * np.minimum(jumps / growth, 1),
            )
            roughness = np.fmax(roughness, np.fmax.reduce(jumps, axis=1))
        # Subtract the roughness among the draws, which the residuals show, and rounding error.
        rounding = 1e3 * np.spacing(np.abs(self.draw_outputs).max(axis=0))
        excess = roughness[IS_EXTRAPOLATED] - roughness[~IS_EXTRAPOLATED].max(axis=0) - rounding
        discounted = excess * RELATIVE_TAIL_MASS[IS_EXTRAPOLATED, None]
        return np.maximum(discounted.max(axis=0), self.estimate_integer_jumps())

    def estimate_integer_jumps(self) -> np.ndarray:
        """Estimate each column's largest change when an integer goes one beyond its drawn range."""
        max_change = np.zeros(self.draw_outputs.shape[1])
        ray_indices = np.arange(len(self.draw_indices))
        for input_index, array in enumerate(self.values):
            if array.dtype.kind == "f" or not array.size:
                continue
            minimum = flatten_per_draw(array).min(axis=0).astype(int)
            maximum = flatten_per_draw(array).max(axis=0).astype(int)
            # A count cannot go below zero.
            unobserved = np.array([maximum + 1, np.where(minimum == 0, maximum + 1, minimum - 1)])
            # Each pair of rays changes one element, first upward and then downward.
            elements = ray_indices // 2 % len(minimum)
            inputs = [values[self.draw_indices] for values in self.values]
            inputs[input_index] = np.array(inputs[input_index], int, order="C")
            changed_input = flatten_per_draw(inputs[input_index])
            changed_input[ray_indices, elements] = unobserved[ray_indices % 2, elements]
            changes = np.abs(self.function(*inputs) - self.draw_outputs)
            max_change = np.maximum(
                max_change, changes.max(axis=0, initial=0, where=np.isfinite(changes))
            )
        return max_change
