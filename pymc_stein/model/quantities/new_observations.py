"""Decide which observed variables in a quantity are new observations, and which are data.

An observed variable is a new observation if it is used directly, or if its distribution has changed
since sampling. So is each observed ancestor of a new observation, as in PyMC's forward simulation.
Any other observed variable is inside a Deterministic, and means its data.
"""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import toposort

from pymc_stein.graphs.inspect import get_op_name, is_random
from pymc_stein.graphs.substitute import replace_inputs, substitute_variables
from pymc_stein.internals import PartialObservedRV
from pymc_stein.model.variables import get_shapes

LAYOUT_OPS = {"Transpose", "DimShuffle", "XTensorFromTensor"}


def separate_new_observations(
    model: pm.Model, graph: Variable, has_changed: Callable[[Variable], bool]
) -> Variable:
    """Return ``graph`` with a named copy of the random variable for each new observation.

    ``has_changed`` says whether an observed variable's distribution differs from the fitted one.
    """
    graph = join_imputed_variables(model, graph)
    observed = find_observed_variables(model, [graph])
    if not observed:
        return graph
    boundaries = find_deterministics(model, graph)
    outermost = set(ancestors([graph], [*boundaries, *observed, *model.free_RVs]))
    deterministics = [variable for variable in boundaries if variable in outermost]
    direct = [rv for rv in observed if rv in outermost]
    changed = list(filter(has_changed, find_observed_variables(model, deterministics)))
    parameters = [parameter for rv in direct for parameter in rv.owner.inputs]
    # By name, so that both arms of a contrast simulate the same variables.
    mediator_names = {rv.name for rv in find_observed_variables(model, [*changed, *parameters])}
    free_rvs = make_identity_replacements(model)
    copies: dict[Variable, Variable] = {}
    for rv in observed:
        if rv in direct or rv.name in mediator_names:
            copies[rv] = copy_distribution(rv, copies | free_rvs)
    replacements = {rv: copies[rv] for rv in direct}
    for variable in deterministics:
        inner_rvs = find_observed_variables(model, [variable])
        has_mediator = any(rv.name in mediator_names for rv in inner_rvs)
        if has_mediator or variable not in model.deterministics:
            inner_replacements = {
                rv: copies[rv] if rv.name in mediator_names else get_data(model, rv)
                for rv in inner_rvs
            }
            inner_replacements |= free_rvs
            (replacements[variable],) = substitute_variables([variable], inner_replacements)
    return substitute_variables([graph], replacements | free_rvs)[0]


def is_distribution(variable: Variable) -> bool:
    """Return whether ``variable`` is a random variable, or one that ``pymc.dims`` transposed."""
    node = variable.owner
    if node is not None and get_op_name(node.op) in LAYOUT_OPS:
        return is_distribution(node.inputs[0]) and node.inputs[0].name in (None, variable.name)
    return is_random(variable)


def make_identity_replacements(model: pm.Model) -> dict[Variable, Variable]:
    """Return replacements that stop a substitution at the free variables."""
    return {rv: rv for rv in model.free_RVs}


def get_data(model: pm.Model, rv: Variable) -> Variable:
    """Return the data of the observed variable that has the name of ``rv``."""
    return rv.type.filter_variable(model.rvs_to_values[model[rv.name]].astype(rv.dtype))


def find_observed_variables(model: pm.Model, graphs: list[Variable]) -> list[Variable]:
    """Return the random variables in ``graphs`` with observed names, in topological order."""
    names = {rv.name for rv in model.observed_RVs} | get_imputed_names(model)
    outputs = (
        variable for node in toposort(graphs, blockers=model.free_RVs) for variable in node.outputs
    )
    return [
        variable for variable in outputs if variable.name in names and is_distribution(variable)
    ]


def find_new_observations(model: pm.Model, graph: Variable) -> list[Variable]:
    """Return the copies that `separate_new_observations` made, in topological order."""
    return [
        variable
        for variable in find_observed_variables(model, [graph])
        if variable not in model.observed_RVs
    ]


def find_deterministics(model: pm.Model, graph: Variable) -> list[Variable]:
    """Return the Deterministics in ``graph``, including those from copies of ``model``."""
    names = {variable.name for variable in model.deterministics}
    variables = ancestors([graph], model.free_RVs)
    return [
        variable
        for variable in variables
        if variable.name in names and variable.owner and not is_distribution(variable)
    ]


def copy_distribution(rv: Variable, copies: dict[Variable, Variable]) -> Variable:
    """Return a named copy of ``rv`` whose parameters use ``copies``."""
    return replace_inputs(rv, substitute_variables(rv.owner.inputs, copies))


def get_imputed_names(model: pm.Model) -> set[str]:
    """Return the names of the variables that PyMC split because their data hold NaN."""
    observed_names = {rv.name for rv in model.observed_RVs}
    return {
        variable.name
        for variable in model.deterministics
        if f"{variable.name}_observed" in observed_names
        and f"{variable.name}_unobserved" in model.named_vars
    }


def join_imputed_variables(model: pm.Model, graph: Variable) -> Variable:
    """Replace each directly used imputed variable in ``graph`` with its original distribution."""
    names = get_imputed_names(model)
    if not names:
        return graph
    deterministics = find_deterministics(model, graph)
    outermost = set(ancestors([graph], [*deterministics, *model.basic_RVs]))
    replacements = {
        variable: join_parts(model, variable)
        for variable in deterministics
        if variable.name in names and variable in outermost
    }
    # Those inside other Deterministics keep their data.
    unchanged = {variable: variable for variable in deterministics}
    return substitute_variables([graph], unchanged | replacements)[0]


def join_parts(model: pm.Model, joined: Variable) -> Variable:
    """Build the distribution that PyMC split into the two parts of the imputed ``joined``."""
    named = {variable.name: variable for variable in ancestors([joined], model.free_RVs)}
    observed = named.get(f"{joined.name}_observed")
    if observed is None:
        return joined
    unobserved = named[f"{joined.name}_unobserved"]
    op = observed.owner.op
    if isinstance(op, PartialObservedRV):
        rv = copy_distribution(observed.owner.inputs[0], {})
        rv.name = joined.name
        return rv
    parts = [observed, unobserved]
    shapes = get_shapes(model, parts)
    labels = {}
    first_index = 0
    for part, shape in zip(parts, shapes, strict=True):
        rows = first_index + np.indices(shape)[0]
        labels[part] = pt.as_tensor(rows.astype(part.dtype))
        first_index += shape[0]
    # For each element of the whole, its row in the two parts' concatenation.
    rows = substitute_variables([joined], labels)[0].astype("int64")
    first_support_element = (0,) * op.ndim_supp
    rows = rows[(..., *first_support_element)]
    parameters = []
    for index, core_ndim in enumerate(op.ndims_params):
        part_parameters = []
        for part, shape in zip(parts, shapes, strict=True):
            parameter = op.dist_params(part.owner)[index]
            core_shape = tuple(parameter.shape)[parameter.ndim - core_ndim :]
            part_parameters.append(pt.broadcast_to(parameter, (shape[0], *core_shape)))
        parameters.append(pt.concatenate(part_parameters)[rows])
    rv = op.make_node(observed.owner.inputs[0], None, *parameters).default_output()
    rv.name = joined.name
    return rv
