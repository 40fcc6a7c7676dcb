"""Compile graphs of a model's variables, and evaluate them at the draws."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType

from pymc_stein.errors import SteinError, wrap_errors
from pymc_stein.graphs.evaluate.batched import BatchedFunction, RewritePolicy, to_plain_tensors
from pymc_stein.graphs.evaluate.numpy_program import NumpyProgram
from pymc_stein.graphs.evaluate.options import DEFAULT_EVALUATION, EvalOptions
from pymc_stein.graphs.inspect import find_dependents, is_random
from pymc_stein.graphs.smoothness.extrapolation import RayExtrapolator, find_kinked_elements
from pymc_stein.graphs.smoothness.value_and_gradient import evaluate_or_nan
from pymc_stein.internals import replace_vars_in_graphs
from pymc_stein.model.variables import make_symbolic_input, read_values

CHECK_DRAW_COUNT = 3


class ExtrapolationBounds(NamedTuple):
    """How a quantity behaves outside the range of the draws.

    Attributes
    ----------
    unobserved_jump : ndarray of shape (element,)
        The size of a jump that no draw has crossed, or zero.
    is_bounded : ndarray of shape (element,)
        Whether the element stays within finite bounds.
    is_constant : bool
        Whether the quantity depends on none of the draws.
    """

    unobserved_jump: np.ndarray
    is_bounded: np.ndarray
    is_constant: bool


class QuantityGraphs:
    """Named graphs as a function of the draws, using the model's current data.

    Parameters
    ----------
    model : pm.Model or None
    graphs : mapping of str to Variable
    draws : Dataset
        The values of the free variables, and of any other inputs of ``graphs``, by name.
    evaluation : EvalOptions
    extra_inputs : sequence of Variable
        Inputs whose values are not in ``draws``, and are passed to `evaluate_rows`.
    rewrite : RewritePolicy
        Passed to `BatchedFunction`.

    Attributes
    ----------
    inputs : list of TensorVariable
    input_values : list of ndarray of shape (chain × draw, ...)
        The draws of each of the ``inputs``.
    outputs : dict
        Each graph, as a tensor that depends on ``inputs``.
    """

    def __init__(
        self,
        model: pm.Model | None,
        graphs: Mapping[str, Variable],
        draws: xr.Dataset,
        evaluation: EvalOptions = DEFAULT_EVALUATION,
        extra_inputs: Sequence[Variable] = (),
        rewrite: RewritePolicy = "always",
    ) -> None:
        self.rewrite = rewrite
        self.extra_inputs = extra_inputs
        self.evaluation = evaluation
        self.sample_count = draws.sizes["chain"] * draws.sizes["draw"]
        roots = list(graphs.values())
        stored_rvs = [] if model is None else [rv for rv in model.free_RVs if rv.name in draws]
        dependencies = list(ancestors(roots, blockers=stored_rvs))
        used_rvs = [rv for rv in stored_rvs if rv in dependencies]
        external_inputs = find_external_inputs(dependencies, draws)
        self.input_values = read_values(model, used_rvs, draws) if used_rvs else []
        for variable in external_inputs:
            stored = draws[variable.name]
            self.input_values.append(stored.values.reshape(-1, *stored.shape[2:]))

        self.inputs = []
        replacements = {}
        for variable, values in zip(used_rvs + external_inputs, self.input_values, strict=True):
            tensor_input, replacements[variable] = make_symbolic_input(variable, values.shape[1:])
            self.inputs.append(tensor_input)
        if model is not None:
            # Inside a Deterministic, an observed variable means its data, as it did in sampling.
            # Used directly, it means a prediction, which is not a function of a draw.
            directly_used = set(ancestors(roots, blockers=[*stored_rvs, *model.deterministics]))
            for rv in model.observed_RVs:
                if rv not in directly_used:
                    replacements[rv] = model.rvs_to_values[rv]
        outputs = replace_vars_in_graphs(roots, replacements)
        require_deterministic_outputs(outputs)
        outputs = to_plain_tensors(outputs, getattr(model, "check_bounds", True))
        self.outputs = dict(zip(graphs, outputs, strict=True))

    @cached_property
    def function(self) -> BatchedFunction:
        """The compiled graphs. If all are constant, a dummy input gives the number of rows."""
        inputs = self.inputs or [pt.dscalar("row")]
        outputs = list(self.outputs.values())
        return BatchedFunction(
            [*inputs, *self.extra_inputs], outputs, self.evaluation, rewrite=self.rewrite
        )

    def evaluate_rows(self, rows: slice, *extra_values: np.ndarray) -> list[np.ndarray]:
        """Evaluate each graph at the ``rows`` of chain × draw, as (row, ...)."""
        return self.function(*(array[rows] for array in self._get_arguments()), *extra_values)

    def evaluate_draws(self) -> dict[str, np.ndarray]:
        """Evaluate each graph at every draw, as (chain × draw, ...)."""
        with wrap_errors(
            "fn failed at some of the draws",
            "Check that its indices and shapes fit the variables, whatever values they take.",
        ):
            arrays = self.function(*self._get_arguments(), progress="Evaluating fn")
        return dict(zip(self.outputs, arrays, strict=True))

    def compute_extrapolation_bounds(
        self, quantities: Mapping[str, xr.DataArray], scales: Mapping[str, str]
    ) -> dict[str, ExtrapolationBounds]:
        """Evaluate the graphs along rays that leave the draws, to find their bounds and jumps.

        Parameters
        ----------
        quantities : mapping of str to DataArray
            The (chain, draw, ...) values of each graph.
        scales : mapping of str to str
            The scale on which `RayExtrapolator` moves each input, by name.
        """
        varying = find_dependents(toposort(list(self.outputs.values())), self.inputs)
        output_sizes = [quantities[name][0, 0].size for name in self.outputs]
        element_count = sum(output_sizes)
        jumps = np.zeros(element_count)
        bounds = np.full((2, element_count), np.nan)
        has_kink = np.concatenate(
            [
                find_kinked_elements(self.inputs, output, size)
                for output, size in zip(self.outputs.values(), output_sizes, strict=True)
            ]
        )
        if self.inputs and element_count:
            with np.errstate(all="ignore"):
                extrapolator = self._build_extrapolator(element_count, scales)
                # A compiled graph may contain a solver, which must not run at extreme inputs.
                if isinstance(self.function.evaluator, NumpyProgram):
                    bounds = extrapolator.find_bounds()
                if has_kink.any():
                    has_bound = np.isfinite(bounds[0])
                    jumps = np.where(has_kink, extrapolator.estimate_unobserved_jumps(has_bound), 0)

        split_indices = np.cumsum(output_sizes)[:-1]
        bounds_by_name = {}
        for (name, output), output_jumps, (lower, upper) in zip(
            self.outputs.items(),
            np.split(jumps, split_indices),
            np.split(bounds, split_indices, axis=1),
            strict=True,
        ):
            values = quantities[name].values.reshape(self.sample_count, -1)
            bounds_by_name[name] = ExtrapolationBounds(
                unobserved_jump=np.nan_to_num(output_jumps),
                is_bounded=(lower <= values.min(axis=0)) & (values.max(axis=0) <= upper),
                is_constant=output not in varying,
            )
        return bounds_by_name

    def _build_extrapolator(self, element_count: int, scales: Mapping[str, str]) -> RayExtrapolator:
        arrays = [
            values.astype(variable.dtype, copy=False)
            for values, variable in zip(self.input_values, self.inputs, strict=True)
        ]
        return RayExtrapolator(
            lambda *points: evaluate_or_nan(self.function, element_count, *points),
            arrays,
            [scales.get(variable.name) for variable in self.inputs],
        )

    def _get_arguments(self) -> list[np.ndarray]:
        """Return the draws of each input of ``function``, other than ``extra_inputs``."""
        return self.input_values or [np.zeros(self.sample_count)]


def require_deterministic_outputs(outputs: Sequence[Variable]) -> None:
    """Raise `SteinError` if ``outputs`` still depend on a random variable."""
    if not any(isinstance(variable.type, RandomType) for variable in ancestors(outputs)):
        return
    names = [rv.name for rv in filter(is_random, ancestors(outputs)) if rv.name]
    name_clause = f", {names[0]!r}," if names else ""
    raise SteinError(
        f"fn depends on a random variable{name_clause} that is not among this posterior's draws. "
        "Build it from the free variables, Deterministics and data of the model that was "
        "sampled, and pass that model. For the standard deviation or quantiles of a prediction, "
        "pass its DataArray from posterior_predictive."
    )


def select_check_draws(draws: xr.Dataset) -> xr.Dataset:
    """Select a few draws from the second half of the last chain, which is past any warm-up."""
    draw_count = draws.sizes["draw"]
    indices = np.linspace(draw_count // 2, draw_count - 1, CHECK_DRAW_COUNT).astype(int)
    return draws.isel(chain=[-1], draw=np.unique(indices))


def find_external_inputs(variables: Iterable[Variable], draws: xr.Dataset) -> list[Variable]:
    """Select the ``variables`` that are symbolic inputs named after a variable of ``draws``."""
    return [
        variable
        for variable in variables
        if variable.owner is None
        and variable.name in draws
        and not isinstance(variable, Constant | SharedVariable)
    ]
