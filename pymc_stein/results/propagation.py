"""Error propagation through a function of estimates, by the delta method."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xarray as xr

from pymc_stein.core.stats.mcse import propagate_mcse
from pymc_stein.errors import SteinError
from pymc_stein.groups.labels import make_template
from pymc_stein.groups.read import SAMPLE_DIMS
from pymc_stein.model.quantities.fn import QuantityEvaluator
from pymc_stein.results.datasets import concatenate_values
from pymc_stein.runtime.slicing import make_chunk_slices

# The finite-difference offsets in MCSEs, which span the plausible range of the true value.
DIFFERENCE_STEPS = np.array([-4.0, -2, 2, 4])
# The number of random directions, which detect interactions that no single axis shows.
JOINT_PROBE_COUNT = 8
# Relative to the linear change. Above it, a symmetric interval would be misleading.
MAX_NONLINEARITY = 0.25
MAX_JACOBIAN_ELEMENTS = 2e7

# Maps estimates of shape (point, input) to function values of shape (point, output).
FlatFunction: TypeAlias = Callable[[np.ndarray], np.ndarray]


class PropagatedEstimate(NamedTuple):
    """The value of a function at some estimates, and its error.

    Attributes
    ----------
    value, mcse
        Each with shape (output,).
    batch_errors
        With shape (output, batch), so that a further function can be applied.
    """

    value: np.ndarray
    mcse: np.ndarray
    batch_errors: np.ndarray


class LinearFit(NamedTuple):
    """Least-squares lines through a function's values along several directions.

    Attributes
    ----------
    slopes
        The change per unit step, with shape (direction, output). Zero where it is not finite.
    nonlinearity
        The largest absolute residual divided by the largest step, with shape (direction, output).
        Infinite where it is undefined.
    """

    slopes: np.ndarray
    nonlinearity: np.ndarray


def propagate_errors(
    functions: Mapping[str, Callable[..., Any]],
    mean: xr.Dataset,
    mcse: xr.Dataset,
    batch_errors: np.ndarray | None,
) -> tuple[xr.Dataset, PropagatedEstimate]:
    """Evaluate ``functions`` at ``mean``, and propagate ``mcse`` with a numerical Jacobian.

    Parameters
    ----------
    functions
        Functions by name, whose parameters are named after variables of ``mean``.
    mean, mcse
        The estimates and their standard errors.
    batch_errors
        With shape (element, batch). They determine how the errors are correlated. If ``None``,
        the absolute errors are summed.

    Returns
    -------
    template : xarray.Dataset
        The variables, dims and coords of the outputs.
    estimate : PropagatedEstimate
        Its MCSE is infinite for an output that is strongly nonlinear near ``mean``, or that
        depends on an estimate with no finite MCSE.
    """
    if not functions or not all(map(callable, functions.values())):
        raise SteinError(
            "apply takes a function whose parameters are named after the quantities, or a dict of "
            f"such functions, but got {functions!r}."
        )
    template, input_names, evaluate_function = compile_functions(functions, mean)
    variable_sizes = [values.size for values in mean.values()]
    is_input = np.repeat([name in input_names for name in mean], variable_sizes)
    center = concatenate_values(mean)[is_input]
    input_mcse = concatenate_values(mcse)[is_input]
    input_count = len(center)
    batch_errors = np.zeros((input_count, 1)) if batch_errors is None else batch_errors[is_input]

    (value,) = evaluate_function(center + np.zeros((1, input_count)))
    if not np.isfinite(value).all():
        raise SteinError(
            f"fn is NaN or infinite at the estimates, for {np.sum(~np.isfinite(value))} of "
            f"{len(value)} outputs. Change fn so that it is finite there."
        )
    if input_count * max(input_count, len(value)) > MAX_JACOBIAN_ELEMENTS:
        raise SteinError(
            f"fn maps {input_count:,} estimates to {len(value):,} values, which exceeds the limit "
            f"of {MAX_JACOBIAN_ELEMENTS:,.0f} Jacobian elements. Estimate fewer quantities."
        )
    is_infinite = ~np.isfinite(input_mcse)
    step_sizes = np.fmax(np.where(is_infinite, 1e-3, input_mcse), 1e-8 * np.abs(center) + 1e-100)

    def fit_directions(directions: np.ndarray) -> LinearFit:
        """Fit a line along each row of ``directions``, of shape (direction, input)."""
        with np.errstate(all="ignore"):
            points = (center + step * directions * step_sizes for step in DIFFERENCE_STEPS)
            return fit_lines(np.array([evaluate_function(batch) - value for batch in points]))

    slopes = np.empty((input_count, len(value)))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (JOINT_PROBE_COUNT, input_count))
    nonlinearity = fit_directions(signs).nonlinearity.max(axis=0)
    for chunk in make_chunk_slices(input_count, input_count):
        axis_fit = fit_directions(np.eye(chunk.stop - chunk.start, input_count, chunk.start))
        slopes[chunk] = axis_fit.slopes
        nonlinearity = np.maximum(nonlinearity, axis_fit.nonlinearity.max(axis=0))

    max_nonlinearity = MAX_NONLINEARITY * np.abs(slopes).sum(axis=0) + 1e-13 * np.abs(value)
    has_infinite_mcse = (nonlinearity > max_nonlinearity) | slopes[is_infinite].any(axis=0)
    jacobian = slopes.T / step_sizes
    linear_mcse = propagate_mcse(jacobian, np.where(is_infinite, 0, input_mcse), batch_errors)
    output_mcse = np.hypot(linear_mcse, nonlinearity / DIFFERENCE_STEPS[-1])
    output_mcse[has_infinite_mcse] = np.inf
    return template, PropagatedEstimate(value, output_mcse, jacobian @ batch_errors)


def compile_functions(
    functions: Mapping[str, Callable[..., Any]], mean: xr.Dataset
) -> tuple[xr.Dataset, list[Hashable], FlatFunction]:
    """Compile functions of the variables of ``mean`` into one function of flat arrays.

    Returns
    -------
    template : xarray.Dataset
        The variables, dims and coords of the outputs.
    input_names : list
        The variables that the functions use, in the order of ``mean``.
    evaluate_function : callable
        Maps the elements of those variables, with shape (point, input), to (point, output).
    """
    evaluator = QuantityEvaluator(None, mean.expand_dims(dict.fromkeys(SAMPLE_DIMS, 1)))
    template = make_template(evaluator.evaluate_functions(functions))
    graphs = evaluator.quantity_graphs
    assert graphs is not None
    argument_names = [variable.name for variable in graphs.inputs]
    input_names = [name for name in mean if name in argument_names]
    split_indices = np.cumsum([mean[name].size for name in input_names])[:-1]

    def evaluate_function(points: np.ndarray) -> np.ndarray:
        point_count = len(points)
        if input_names:
            columns = dict(zip(input_names, np.split(points, split_indices, axis=1), strict=True))
            arguments = [
                columns[name].reshape(point_count, *mean[name].shape) for name in argument_names
            ]
        else:
            # A constant function takes a dummy argument, which gives the batch size.
            arguments = [np.zeros(point_count)]
        outputs = graphs.function(*arguments)
        return np.hstack([output.reshape(point_count, -1) for output in outputs], dtype=float)

    return template, input_names, evaluate_function


def fit_lines(changes: np.ndarray) -> LinearFit:
    """Regress ``changes``, of shape (step, direction, output), on ``DIFFERENCE_STEPS``.

    The lines pass through the origin: ``slope = Σ step · change / Σ step²``.
    """
    slopes = np.tensordot(DIFFERENCE_STEPS, changes, 1) / (DIFFERENCE_STEPS @ DIFFERENCE_STEPS)
    max_residuals = np.abs(changes - np.multiply.outer(DIFFERENCE_STEPS, slopes)).max(axis=0)
    return LinearFit(
        slopes=np.nan_to_num(slopes, posinf=0, neginf=0),
        nonlinearity=np.nan_to_num(max_residuals / DIFFERENCE_STEPS[-1], nan=np.inf),
    )
