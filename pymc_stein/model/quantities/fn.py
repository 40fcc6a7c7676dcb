"""Evaluate the argument ``fn`` at each draw, and label the results."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise

from pymc_stein.errors import SteinError, wrap_errors
from pymc_stein.graphs.evaluate.options import DEFAULT_EVALUATION, EvalOptions
from pymc_stein.groups.labels import align_to_draws
from pymc_stein.groups.read import SAMPLE_DIMS, is_from_bambi, list_sampled_names
from pymc_stein.model.quantities.conditionals import Conditionals
from pymc_stein.model.quantities.interventions import Interventions
from pymc_stein.model.quantities.matching import match_to_model
from pymc_stein.model.quantities.predictions import build_predictive_mean
from pymc_stein.model.quantities.quantity_graphs import QuantityGraphs, find_external_inputs
from pymc_stein.model.reordering import restore_sampled_order
from pymc_stein.model.variables import get_dims

QuantityFunction: TypeAlias = Variable | Callable[..., Any] | xr.DataArray


class QuantityEvaluator:
    """Builds the graphs of user-defined quantities, and evaluates them at the draws.

    Parameters
    ----------
    model : pm.Model or None
        A parameter of a function resolves to the model's variable of that name, or else to an
        input for the stored draws of that name.
    draws : Dataset
    evaluation : EvalOptions
    constant_data : Dataset, optional
        That group of ``idata``, which shows what ``pm.set_data`` has changed.

    Attributes
    ----------
    stored_variables : dict
        The symbolic input of each variable that is read from ``draws`` and not from the model.
    graphs : dict
        After `evaluate_functions`, the graph of each quantity that control variates can use.
    quantity_graphs : QuantityGraphs or None
        After `evaluate_functions`, the compiled form of all of the symbolic quantities.
    """

    def __init__(
        self,
        model: pm.Model | None,
        draws: xr.Dataset,
        evaluation: EvalOptions = DEFAULT_EVALUATION,
        constant_data: xr.Dataset | None = None,
    ) -> None:
        self.model = model
        self.draws = draws
        self.evaluation = evaluation
        self.constant_data = constant_data
        self.stored_variables: dict[str, Variable] = {}
        self.quantity_graphs: QuantityGraphs | None = None
        self.graphs: dict[str, Variable] = {}

    def evaluate_functions(
        self, functions: Mapping[str, QuantityFunction], averages_predictions: bool = True
    ) -> dict[str, xr.DataArray]:
        """Evaluate each of the named ``functions``, as a (chain, draw, ...) DataArray.

        If ``averages_predictions`` is true, a function of new observations is replaced with its
        conditional mean given each draw. Otherwise it raises `SteinError`.
        """
        graphs = self.build_graphs(functions)
        self.graphs = graphs
        arrays = self.evaluate_graphs(graphs, averages_predictions) if graphs else {}
        quantities = {}
        for name, function in functions.items():
            if isinstance(function, xr.DataArray):
                quantities[name] = align_to_draws(name, function, self.draws)
            else:
                quantities[name] = self.label_values(name, graphs[name], arrays[name])
        return quantities

    def evaluate_graphs(
        self, graphs: Mapping[str, Variable], averages_predictions: bool
    ) -> dict[str, np.ndarray]:
        """Evaluate each of the ``graphs``, as (chain × draw, ...)."""
        model = None if self.model is None else self.model.root
        if model is not None:
            self.draws = restore_sampled_order(model, self.draws)
        draws = self.draws
        if model is not None and averages_predictions:
            conditionals = Conditionals(model, draws)
            graphs = {
                name: build_predictive_mean(conditionals, name, graph)
                for name, graph in graphs.items()
            }
            draws = conditionals.draws
            # A result of quadrature has no graph for control variates to differentiate.
            integrals = set(conditionals.integrals)
            self.graphs = {
                name: graph
                for name, graph in graphs.items()
                if integrals.isdisjoint(ancestors([graph]))
            }
        self.quantity_graphs = QuantityGraphs(model, graphs, draws, self.evaluation)
        return self.quantity_graphs.evaluate_draws()

    def list_stored_inputs(self, functions: Mapping[str, QuantityFunction]) -> list[str]:
        """List the variables outside the model that ``functions`` read from the draws."""
        graphs = list(self.build_graphs(functions).values())
        return [variable.name for variable in find_external_inputs(ancestors(graphs), self.draws)]

    def build_graphs(self, functions: Mapping[str, QuantityFunction]) -> dict[str, Variable]:
        """Build the graph of each of the ``functions`` that is not a DataArray."""
        return {
            name: self.build_graph(name, function)
            for name, function in functions.items()
            if not isinstance(function, xr.DataArray)
        }

    def build_graph(self, name: str, function: Any) -> Variable:
        """Build the graph of the quantity ``name``, in terms of the sampled model's variables."""
        graph = validate_real_tensor(name, self.trace_function(name, function))
        if self.model is None:
            return graph
        interventions = Interventions(self.model.root, self.draws, self.constant_data)
        return match_to_model(interventions, name, graph)

    def trace_function(self, name: str, function: Any) -> Variable:
        """Call ``function`` on the symbolic variables that its parameters name.

        A graph is returned unchanged. A parameter with a default keeps it, unless it is
        positional-only.
        """
        if isinstance(function, Variable):
            return function
        if not callable(function):
            raise SteinError(
                f"{name!r} is of type {type(function).__name__}, but fn must be a PyTensor "
                "expression, a function of variable names, a DataArray with chain and draw, or "
                "a dict of those. For the mean of a variable, use var_names."
            )
        args = []
        kwargs = {}
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(self.resolve_variable(parameter.name))
            elif parameter.default is parameter.empty:
                kwargs[parameter.name] = self.resolve_variable(parameter.name)
        with wrap_errors(
            f"{name!r} failed on symbolic variables",
            "Write it with pm.math or pytensor.tensor, with indices that fit the variables, or "
            "compute it from idata.posterior and pass the DataArray.",
        ):
            result = function(*args, **kwargs)
            return result if isinstance(result, Variable) else pt.as_tensor(result)

    def resolve_variable(self, name: str) -> Variable:
        """Return the model's variable ``name``, or else a symbolic input for its stored draws."""
        if self.model is not None and name in self.model and not self.is_bambi_prediction(name):
            return self.model[name]
        stored_names = list_sampled_names(self.draws)
        if name not in stored_names:
            valid_names = dict.fromkeys([*stored_names, *getattr(self.model, "named_vars", ())])
            raise SteinError(
                f"fn has a parameter {name!r}, which is not a variable. Name each parameter "
                f"after one of: {', '.join(valid_names)}."
            )
        if name not in self.stored_variables:
            values = self.draws[name]
            self.stored_variables[name] = pt.TensorType(values.dtype.name, values.shape[2:])(name)
        return self.stored_variables[name]

    def is_bambi_prediction(self, name: str) -> bool:
        """Return whether ``name`` is stored by Bambi's predict, which may have used new rows."""
        is_stored = is_from_bambi(self.draws) and name in self.draws
        return is_stored and "__obs__" in self.draws[name].dims

    def label_values(self, name: str, graph: Variable, values: np.ndarray) -> xr.DataArray:
        """Wrap the (chain × draw, ...) ``values`` of ``graph`` in a (chain, draw, ...) DataArray.

        An axis whose dim is unknown, repeated or of another length is called ``{name}_dim_{axis}``.
        """
        dims = []
        coords = {}
        axes = zip(self.infer_dims(graph), values.shape[1:], strict=True)
        for axis, (dim, length) in enumerate(axes):
            labels = getattr(self.model, "coords", {}).get(dim)
            has_model_labels = labels is not None and len(labels) == length
            has_stored_labels = dim in self.draws.coords and self.draws.sizes.get(dim) == length
            if has_stored_labels and not has_model_labels:
                labels = self.draws[dim].values
            if dim is None or dim in dims or (labels is not None and len(labels) != length):
                dim = f"{name}_dim_{axis}"
                labels = None
            dims.append(dim)
            coords[dim] = np.arange(length) if labels is None else pd.Index(labels).to_numpy()
        shape = (self.draws.sizes["chain"], self.draws.sizes["draw"], *values.shape[1:])
        return xr.DataArray(values.reshape(shape), dims=[*SAMPLE_DIMS, *dims], coords=coords)

    def infer_dims(self, graph: Variable) -> list[Any]:
        """Infer the dim of each axis of ``graph``, with ``None`` where it is unknown.

        Dims are propagated through elementwise operations, transpositions and reductions.
        """
        inferred_dims: dict[Variable, list[Any]] = {}

        def look_up_dims(variable: Variable) -> list[Any]:
            unknown_dims = [None] * getattr(variable, "ndim", 0)
            return self.get_named_dims(variable) or inferred_dims.get(variable, unknown_dims)

        for node in toposort([graph]):
            input_dims = [look_up_dims(variable) for variable in node.inputs]
            if isinstance(node.op, Elemwise):
                candidates_by_axis = [set(dims) - {None} for dims in zip(*input_dims, strict=True)]
                inferred_dims[node.outputs[0]] = [
                    candidates.pop() if len(candidates) == 1 else None
                    for candidates in candidates_by_axis
                ]
            elif isinstance(node.op, DimShuffle):
                inferred_dims[node.out] = [
                    None if axis == "x" else input_dims[0][axis] for axis in node.op.new_order
                ]
            elif isinstance(node.op, CAReduce) and node.op.axis is not None:
                inferred_dims[node.out] = [
                    dim for axis, dim in enumerate(input_dims[0]) if axis not in node.op.axis
                ]
        return look_up_dims(graph)

    def get_named_dims(self, variable: Variable) -> list[Any] | None:
        """Return the dims that the type, the draws or the model declare for ``variable``."""
        if hasattr(variable.type, "dims"):
            return list(variable.type.dims)
        if variable in self.stored_variables.values():
            return list(self.draws[variable.name].dims[2:])
        # Match by name, so that a variable from a copy of the model has the same dims.
        model_variable = getattr(self.model, "named_vars", {}).get(variable.name)
        if model_variable is None or model_variable.ndim != getattr(variable, "ndim", None):
            return None
        return get_dims(self.model, model_variable)


def validate_real_tensor(name: str, graph: Variable) -> Variable:
    """Return ``graph``, the quantity ``name``, or raise unless it is a dense real tensor."""
    is_dense = isinstance(graph.type, pt.type.DenseTensorType) or hasattr(graph.type, "dims")
    if not is_dense or np.dtype(graph.dtype).kind not in "biuf":
        raise SteinError(
            f"{name!r} is a {graph.type}, and only a dense tensor of real numbers has a mean here. "
            "Pass the real and imaginary parts of a complex quantity as two entries of fn."
        )
    return graph
