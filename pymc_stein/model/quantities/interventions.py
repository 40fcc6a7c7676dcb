"""Find the random variables whose distributions differ from those that were fitted."""

import logging
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType

from pymc_stein.errors import SteinError
from pymc_stein.graphs.inspect import find_dependents
from pymc_stein.graphs.substitute import substitute_variables, wrap_like
from pymc_stein.model.quantities.new_observations import (
    find_observed_variables,
    get_data,
    is_distribution,
    make_identity_replacements,
)
from pymc_stein.model.quantities.quantity_graphs import QuantityGraphs, select_check_draws
from pymc_stein.model.stored_data import read_stored_data

logger = logging.getLogger(__name__)


class Interventions:
    """Compare a variable's parameters with the fitted model's, by their values at a few draws.

    ``constant_data`` is that group of ``idata``, which shows what ``pm.set_data`` has changed.
    """

    def __init__(
        self, model: pm.Model, draws: xr.Dataset, constant_data: xr.Dataset | None
    ) -> None:
        self.model = model
        self.draws = draws
        self.fitted_data = find_fitted_data(model, constant_data)

    def has_changed(self, rv: Variable) -> bool:
        """Return whether ``rv``, a graph of the model's free variables, has a new distribution."""
        observed = find_observed_variables(self.model, rv.owner.inputs)
        return any(map(self.has_changed_parameters, [*observed, rv]))

    def has_changed_parameters(self, rv: Variable) -> bool:
        """Return whether the parameters of ``rv`` differ from the fitted ones, given the data."""
        fitted = self.model[rv.name]
        if not is_distribution(fitted) or (rv is fitted and not self.fitted_data):
            return False
        actual = self.list_parameters(rv)
        # A different prior with constant parameters is not an intervention on a parent.
        if not any(map(self.depends_on_named_variable, actual)):
            return False
        expected = self.list_parameters(fitted)
        if len(actual) != len(expected):
            return True
        pairs = [
            pair
            for pair in zip(actual, expected, strict=True)
            if any(map(self.depends_on_named_variable, pair))
        ]
        observed = find_observed_variables(self.model, [*actual, *expected])
        data = {variable: get_data(self.model, variable) for variable in observed}
        free_rvs = make_identity_replacements(self.model)
        actual = substitute_variables([first for first, _ in pairs], data | free_rvs)
        expected = substitute_variables([second for _, second in pairs], data | free_rvs)
        expected = substitute_variables(expected, self.fitted_data | free_rvs)
        if equal_computations(actual, expected):
            return False
        graphs = {str(index): graph for index, graph in enumerate([*actual, *expected])}
        try:
            draws = select_check_draws(self.draws)
            parameter_graphs = QuantityGraphs(self.model, graphs, draws, rewrite="auto")
            values = parameter_graphs.evaluate_draws()
        except SteinError as error:
            logger.debug("The parameters of %r cannot be compared: %s", rv.name, error)
            return True
        arrays = list(values.values())
        return not all(map(are_close, arrays[: len(pairs)], arrays[len(pairs) :]))

    def list_parameters(self, rv: Variable) -> list[Variable]:
        """Return the inputs of ``rv``, with those of each unnamed distribution among them."""
        parameters = []
        for variable in rv.owner.inputs:
            if is_distribution(variable) and variable.name not in self.model.named_vars:
                parameters += self.list_parameters(variable)
            elif not isinstance(variable.type, RandomType):
                parameters.append(variable)
        return parameters

    def depends_on_named_variable(self, parameter: Variable) -> bool:
        """Return whether the value of ``parameter`` depends on a named variable."""
        named = [
            variable
            for variable in ancestors([parameter])
            if variable.name in self.model.named_vars
        ]
        return parameter in find_dependents(toposort([parameter], blockers=named), named)

    def find_cause(self, rv: Variable) -> str:
        """Return the name of the ancestor of ``rv`` that was most likely intervened on."""
        parents = [variable for variable in ancestors(rv.owner.inputs) if variable.name is not None]
        for parent in parents:
            if parent in self.fitted_data:
                return parent.name
            if parent.name.startswith("do_") and parent.name not in self.model.named_vars:
                return parent.name.removeprefix("do_")
        named = [variable for variable in parents if variable.name in self.model.named_vars]
        fixed = [
            variable
            for variable in named
            if variable.owner is None and not has_same_data(variable, self.model[variable.name])
        ]
        return next((variable.name for variable in [*fixed, *named]), "another prior")


def find_fitted_data(model: pm.Model, constant_data: xr.Dataset | None) -> dict[Variable, Variable]:
    """Map each ``pm.Data`` whose value differs from that in ``constant_data`` to the latter."""
    if constant_data is None:
        return {}
    return {
        variable: wrap_like(pt.constant(values), variable)
        for variable, values in read_stored_data(model, constant_data, xr.Dataset())
        if not np.array_equal(values, variable.get_value(borrow=True), equal_nan=True)
    }


def has_same_data(first: Variable, second: Variable) -> bool:
    """Return whether two variables are both data, and equal."""
    values: list[Any] = [
        variable.get_value()
        if isinstance(variable, SharedVariable)
        else getattr(variable, "data", None)
        for variable in (first, second)
    ]
    return second.owner is None and np.array_equal(values[0], values[1])


def are_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two arrays broadcast together and are equal up to rounding."""
    lengths = zip(first.shape, second.shape, strict=False)
    if first.ndim != second.ndim or not all(a == b or 1 in (a, b) for a, b in lengths):
        return False
    tolerance = 1000 * np.finfo(np.float32 if first.dtype == np.float32 else float).eps
    scale = np.abs(second[np.isfinite(second)].astype(float)).max(initial=0)
    return bool(np.allclose(first, second, rtol=0, atol=tolerance * scale, equal_nan=True))
