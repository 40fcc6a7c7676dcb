"""Resolve ``fn`` and ``var_names``, and evaluate those quantities at the draws."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import Variable

from pymc_stein.core.stats.plain_mean import QuantityMetadata
from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.options import EvalOptions
from pymc_stein.groups.container import read_group
from pymc_stein.groups.labels import columns_to_dataset, make_template, stack_columns
from pymc_stein.groups.read import FilterVars, require_finite, select_names
from pymc_stein.groups.stored_results import read_free_names
from pymc_stein.groups.undefined import describe_undefined, fill_undefined, find_undefined
from pymc_stein.model.quantities.fn import QuantityEvaluator, QuantityFunction
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.quantities.metadata import (
    build_metadata,
    build_stored_graphs,
    extrapolate_deterministics,
)
from pymc_stein.pipeline.scored_draws import ScoredDraws
from pymc_stein.runtime.columns import ColumnsView


@dataclass(frozen=True)
class QuantityValues:
    """The requested quantities at each draw. Each element of a quantity is one column.

    Attributes
    ----------
    variables
        By name, arrays with shape (chain, draw, ...).
    graphs, graph_model
        The graphs of the quantities that have one, and the model that they belong to.
    template
        One draw of ``variables``, which labels the results.
    values
        Shape (chain, draw, column).
    metadata
        What is known about each column besides its values.
    is_undefined
        Shape (column,). Columns that are not finite at some draw hold a placeholder.
    """

    variables: dict[str, xr.DataArray]
    graphs: dict[str, Variable]
    graph_model: pm.Model | None
    template: xr.Dataset
    values: ColumnsView
    metadata: QuantityMetadata
    is_undefined: np.ndarray

    def generate_notes(self, mcse: np.ndarray) -> Iterator[str]:
        """Name the quantities that are undefined, or whose (column,) ``mcse`` is infinite."""
        yield from describe_undefined(self.template, self.is_undefined)
        is_infinite = columns_to_dataset(self.template, np.isinf(mcse) & ~self.is_undefined)
        if names := [repr(name) for name, mask in is_infinite.items() if mask.any()]:
            yield f"The draws show no finite variance for {', '.join(names)}: the MCSE is infinite."


@dataclass(frozen=True)
class QuantityRequest:
    """The quantities to estimate. It holds no draws, so that it can be sent to Dask's workers.

    Attributes
    ----------
    functions
        The entries of ``fn``, by name.
    names
        The stored variables to estimate as well.
    constant_data
        That group of ``idata``, which shows what ``pm.set_data`` has changed since sampling.
    """

    model: pm.Model | None
    evaluation: EvalOptions
    functions: Mapping[str, QuantityFunction]
    names: list[str]
    constant_data: xr.Dataset | None = None

    @classmethod
    def from_arguments(
        cls,
        context: PosteriorContext,
        fn: QuantityFunction | Mapping[str, QuantityFunction] | None,
        var_names: str | Sequence[str] | None,
        filter_vars: FilterVars,
    ) -> Self:
        """Resolve a public function's arguments. By default, the free variables come first."""
        functions: dict[str, QuantityFunction] = {}
        if fn is not None:
            functions = dict(fn) if isinstance(fn, Mapping) else {"fn": fn}
        names = []
        if fn is None or var_names is not None:
            names = select_names(context.draws, var_names, filter_vars)
        if var_names is None:
            if context.model is None:
                free_names = read_free_names(context.idata)
            else:
                free_names = [rv.name for rv in context.model.free_RVs]
            names.sort(key=lambda name: name not in free_names)
        if duplicates := functions.keys() & names:
            raise SteinError(
                f"{duplicates.pop()!r} is both a key of fn and in var_names. Rename the key."
            )
        constant_data = read_group(context.idata, "constant_data")
        return cls(context.model, context.evaluation, functions, names, constant_data)

    @classmethod
    def from_names(cls, context: PosteriorContext, names: Sequence[str]) -> Self:
        """Request stored variables alone."""
        return cls(context.model, context.evaluation, {}, list(names))

    @property
    def data_arrays(self) -> dict[str, xr.DataArray]:
        """The entries of ``fn`` whose values the user has already computed."""
        return {
            name: function
            for name, function in self.functions.items()
            if isinstance(function, xr.DataArray)
        }

    def replace_functions(self, values: Mapping[str, xr.DataArray]) -> Self:
        return replace(self, functions={**self.functions, **values})

    def evaluate_quantities(self, scored: ScoredDraws, *, for_means: bool) -> QuantityValues:
        """Evaluate the quantities at the draws. Raise ``SteinError`` if none is defined.

        With ``for_means``, a prediction is replaced by its conditional mean, which has the same
        mean but neither its sd nor its quantiles.
        """
        evaluator = QuantityEvaluator(self.model, scored.draws, self.evaluation, self.constant_data)
        unfilled = self.evaluate_variables(evaluator, for_means)
        is_undefined = find_undefined(unfilled.values())
        if is_undefined.all():
            for name, variable in unfilled.items():
                require_finite(name, variable.values)
        variables = unfilled
        if is_undefined.any():
            variables = {name: fill_undefined(variable) for name, variable in unfilled.items()}
        template = make_template(variables)

        scales = scored.find_position_scales()
        bounds = {}
        if evaluator.quantity_graphs:
            bounds = evaluator.quantity_graphs.compute_extrapolation_bounds(variables, scales)
        graphs = dict(evaluator.graphs)
        # Stored variables were computed from the fitted data, but fn uses the current data.
        uses_current_data = self.functions or scored.metadata.model is None
        model = self.model if uses_current_data else scored.metadata.model
        if model is not None:
            # One mismatch with the stored values discards the bounds of its whole group.
            filled_names = [name for name in self.names if variables[name] is not unfilled[name]]
            finite_names = [name for name in self.names if name not in filled_names]
            for names in filter(None, (finite_names, filled_names)):
                bounds |= extrapolate_deterministics(model.root, scored.draws, names, scales)
            graphs |= build_stored_graphs(model.root, scored.draws, self.names)
        return QuantityValues(
            variables=variables,
            graphs=graphs,
            graph_model=model,
            template=template,
            values=stack_columns(variables.values()),
            metadata=build_metadata(variables, bounds),
            is_undefined=is_undefined,
        )

    def evaluate_columns(self, draws: xr.Dataset) -> tuple[ColumnsView, np.ndarray]:
        """Return the (chain, draw, column) values to average, and the undefined columns' mask."""
        evaluator = QuantityEvaluator(self.model, draws, self.evaluation, self.constant_data)
        variables = self.evaluate_variables(evaluator, for_means=True).values()
        return stack_columns(map(fill_undefined, variables)), find_undefined(variables)

    def evaluate_variables(
        self, evaluator: QuantityEvaluator, for_means: bool
    ) -> dict[str, xr.DataArray]:
        """Return each function and each stored variable, with shape (chain, draw, ...)."""
        stored = {name: evaluator.draws[name] for name in self.names}
        variables = evaluator.evaluate_functions(self.functions, for_means) | stored
        if not sum(values.size for values in variables.values()):
            raise SteinError(
                f"fn holds nothing to estimate: its entries {list(variables)} have no elements. "
                "Give it a quantity, or leave it out."
            )
        return {name: values.rename(name) for name, values in variables.items()}
