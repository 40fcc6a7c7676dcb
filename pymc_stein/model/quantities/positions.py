"""Convert graphs of a model's variables to graphs of the unconstrained position."""

from collections.abc import Sequence

import pymc as pm
import xarray as xr
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from pymc_stein.internals import replace_rvs_by_values, replace_vars_in_graphs
from pymc_stein.model.density import make_position_inputs
from pymc_stein.model.reordering import restore_sampled_order
from pymc_stein.model.unconstrained import UnconstrainedSpace
from pymc_stein.model.variables import get_sampled_variables, read_values

# The symbolic input of each variable's position, and its shape, in the order of the coordinates.
InputShapes = dict[TensorVariable, tuple[int, ...]]


def to_position_graphs(
    model: pm.Model, draws: xr.Dataset, graphs: Sequence[Variable]
) -> tuple[list[Variable], InputShapes]:
    """Return ``graphs`` in terms of one position input per sampled variable, and those inputs."""
    variables = get_sampled_variables(model, draws)
    values = read_values(model, variables, restore_sampled_order(model, draws))
    space = UnconstrainedSpace(model, variables, values)
    shapes = space.compute_positions(values).shapes
    inputs, replacements, logp_kwargs = make_position_inputs(space, shapes)
    graphs = replace_vars_in_graphs(replace_rvs_by_values(graphs, **logp_kwargs), replacements)
    return list(graphs), dict(zip(inputs, shapes, strict=True))
