"""Evaluate the unsummed terms of the log density on the variables' constrained scale."""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import Variable, ancestors
from pytensor.tensor.random.type import RandomType

from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.batched import BatchedFunction, to_plain_tensors
from pymc_stein.graphs.evaluate.options import DEFAULT_EVALUATION, EvalOptions
from pymc_stein.internals import replace_vars_in_graphs, transformed_conditional_logp
from pymc_stein.model.support import build_support_bounds
from pymc_stein.model.variables import get_sampled_variables, make_symbolic_input, read_values


class LogpTerms:
    """The elementwise log density of ``model`` at ``draws``, without transforms.

    An entry is one element of one term. The terms are left unsummed, because two elements of a
    variable that share no entry are conditionally independent.

    Attributes
    ----------
    variables : list of Variable
        The sampled free variables.
    values : dict
        The draws of each variable, as (chain × draw, ...).
    inputs : dict
        The symbolic input of each variable.
    replacements : dict
        Maps each observed variable to its data, and each free one to its input with named dims.
    terms : list of TensorVariable
        The log density of each observed variable, free variable and Potential.
    """

    def __init__(
        self, model: pm.Model, draws: xr.Dataset, evaluation: EvalOptions = DEFAULT_EVALUATION
    ) -> None:
        self.evaluation = evaluation
        self.variables = get_sampled_variables(model, draws)
        arrays = read_values(model, self.variables, draws)
        self.values = dict(zip(self.variables, arrays, strict=True))
        rvs_to_values = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        self.replacements = dict(rvs_to_values)
        self.inputs = {}
        value_replacements = {}
        for rv, array in self.values.items():
            value = rv.type(rv.name)
            rvs_to_values[rv] = value
            self.inputs[rv], self.replacements[rv] = make_symbolic_input(rv, array.shape[1:])
            value_replacements[value] = self.replacements[rv]
        logps = transformed_conditional_logp(
            list(rvs_to_values), rvs_to_values=rvs_to_values, rvs_to_transforms={}
        )
        logps = replace_vars_in_graphs(logps, value_replacements)
        potentials = self._substitute_inputs(model.potentials)
        self.terms = to_plain_tensors([*logps, *potentials], model.check_bounds)

    def compute_logp(self) -> np.ndarray:
        """Compute the total log density, as (chain × draw,)."""
        function = BatchedFunction(list(self.inputs.values()), [term.sum() for term in self.terms])
        return np.sum(function(*self.values.values()), axis=0)

    def compute_support(self, rv: Variable) -> list[np.ndarray]:
        """Compute the lower and upper bounds of ``rv``, each as (chain × draw, element)."""
        bounds = self._substitute_inputs(list(build_support_bounds(rv)))
        shape = self.values[rv].shape[1:]
        outputs = [pt.broadcast_to(bound, shape).ravel() for bound in bounds]
        return BatchedFunction(list(self.inputs.values()), outputs)(*self.values.values())

    def compile_entries(self, rv: Variable) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """Compile the entries of the terms that depend on ``rv``.

        Returns
        -------
        callable
            Takes (row,) draw indices and (row, element) values of ``rv``, and returns the entries
            as (row, entry). The other variables take their values at those draws.
        """
        terms = [term for term in self.terms if self.inputs[rv] in ancestors([term])]
        dependencies = set(ancestors(terms))
        if any(isinstance(variable.type, RandomType) for variable in dependencies):
            raise SteinError(
                f"The log density is random, as with pm.Minibatch or pm.Simulator, so {rv.name!r} "
                "has no exact conditional. Pass a model with a likelihood on the full data."
            )
        other_rvs = [
            other
            for other in self.variables
            if other is not rv and self.inputs[other] in dependencies
        ]
        inputs = [self.inputs[variable] for variable in (rv, *other_rvs)]
        function = BatchedFunction(inputs, terms, self.evaluation)

        def evaluate_entries(draw_indices: np.ndarray, flat_values: np.ndarray) -> np.ndarray:
            row_count = len(draw_indices)
            values = flat_values.reshape(row_count, *self.values[rv].shape[1:])
            outputs = function(values, *(self.values[other][draw_indices] for other in other_rvs))
            return np.concatenate([output.reshape(row_count, -1) for output in outputs], axis=1)

        return evaluate_entries

    def _substitute_inputs(self, graphs: list[Variable]) -> list[Variable]:
        """Replace the random variables in ``graphs`` with their symbolic inputs or their data."""
        return replace_vars_in_graphs(graphs, self.replacements) if graphs else []
