"""Match graphs that were built on a copy of the model, as by ``pm.do``, to the model by name."""

from collections.abc import Iterator
from functools import cache
from typing import NoReturn

from pytensor.graph import Variable, ancestors

from pymc_stein.errors import SteinError
from pymc_stein.graphs.substitute import replace_inputs, substitute_variables
from pymc_stein.model.front_ends.reparameterization import get_original_graphs
from pymc_stein.model.quantities.interventions import Interventions
from pymc_stein.model.quantities.new_observations import (
    find_deterministics,
    find_observed_variables,
    is_distribution,
    separate_new_observations,
)
from pymc_stein.model.variables import get_shapes

SIMULATION_HINT = (
    "Or simulate with pm.sample_posterior_predictive, and pass a DataArray of the results."
)


def match_to_model(interventions: Interventions, name: str, graph: Variable) -> Variable:
    """Rebuild ``graph``, the quantity ``name``, on the free variables of the sampled model.

    An external variable is one from a copy of the model. Each observed variable becomes its data,
    or a new observation, which stays random. Raise `SteinError` if ``graph`` uses a free variable
    whose distribution or shape differs from the sampled one.
    """
    model = interventions.model
    model_variables = set(model.named_vars.values())
    original_graphs = get_original_graphs(model)

    def find_external_variables(graphs: list[Variable]) -> Iterator[Variable]:
        """Find the outermost variables that have a name in the model, but do not belong to it."""
        external = {
            variable
            for variable in ancestors(graphs, model_variables)
            if variable.owner and variable.name in model.named_vars
        }
        external -= model_variables
        outermost = ancestors(graphs, external | model_variables)
        return (variable for variable in outermost if variable in external)

    def replace_external_variables(graphs: list[Variable], is_direct: bool) -> list[Variable]:
        replacements = {
            variable: variable.type.filter_variable(match_variable(variable, is_direct))
            for variable in find_external_variables(graphs)
        }
        return substitute_variables(graphs, replacements)

    def raise_changed_distribution(rv: Variable) -> NoReturn:
        cause = interventions.find_cause(rv)
        raise SteinError(
            f"{name!r} uses {rv.name!r}, whose distribution depends on {cause!r}. That "
            "differs from the model that was sampled, so the stored draws of "
            f"{rv.name!r} no longer apply. Write it as a Deterministic of {cause!r} and "
            f"a noise term. {SIMULATION_HINT}"
        )

    @cache
    def match_variable(external: Variable, is_direct: bool) -> Variable:
        """Return the replacement of ``external``. ``is_direct`` is false inside a named one."""
        model_variable = model.named_vars[external.name]
        inputs = replace_external_variables(external.owner.inputs, is_direct=False)
        rebuilt = replace_inputs(external, inputs)
        if not is_distribution(external) or model_variable in model.observed_RVs:
            return rebuilt
        if interventions.has_changed(rebuilt):
            raise_changed_distribution(external)
        shape, sampled_shape = get_shapes(model, [external, model_variable])
        if shape != sampled_shape:
            raise SteinError(
                f"{name!r} uses a variable {external.name!r} of shape {shape}, but the one that "
                f"was sampled has shape {sampled_shape}. Build fn on a copy of the model that was "
                "sampled."
            )
        if is_direct and external.name in original_graphs:
            raise SteinError(
                f"{name!r} uses {external.name!r} from Bambi's PyMC model, where it is the "
                "intercept for centered predictors, and not the one that Bambi reports. For that "
                "one, write fn as a function whose parameters are named after the variables."
            )
        return original_graphs.get(external.name, model_variable)

    (graph,) = replace_external_variables([graph], is_direct=True)
    if interventions.fitted_data:
        # A free variable that is used directly means its stored draws, whatever the data are now.
        roots = [*find_deterministics(model, graph), *find_observed_variables(model, [graph])]
        for rv in set(ancestors(roots)).intersection(model.free_RVs):
            if rv.name in interventions.draws and interventions.has_changed(rv):
                raise_changed_distribution(rv)
    return separate_new_observations(model, graph, interventions.has_changed)
