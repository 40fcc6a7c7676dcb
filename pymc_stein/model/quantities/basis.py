"""Convert the argument ``basis`` to functions of the unconstrained position."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import Variable, ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType

from pymc_stein.errors import SteinError
from pymc_stein.internals import replace_vars_in_graphs
from pymc_stein.model.quantities.fn import QuantityEvaluator, QuantityFunction
from pymc_stein.model.quantities.positions import to_position_graphs

BasisExpressions: TypeAlias = (
    QuantityFunction | Sequence[QuantityFunction] | Mapping[str, QuantityFunction]
)


class BasisFunctions:
    """The user's trial functions, which the Stein operator turns into control variates.

    Attributes
    ----------
    graphs : list of Variable
        Each function, in terms of the inputs in ``shapes``.
    shapes : InputShapes
        The position input of each variable that the functions depend on, and its shape.
    names : list of str
        The names of those variables.
    """

    def __init__(self, model: pm.Model | None, draws: xr.Dataset, basis: BasisExpressions) -> None:
        if model is None:
            raise SteinError(
                "basis is differentiated through the model's transforms. Pass the model."
            )
        functions = list(basis.values()) if isinstance(basis, Mapping) else basis
        if not isinstance(functions, list | tuple):
            functions = [functions]
        if not functions or any(isinstance(function, xr.DataArray) for function in functions):
            raise SteinError(
                "basis must hold PyTensor expressions, or functions of variable names: values "
                "alone cannot be differentiated."
            )
        graphs = [
            QuantityEvaluator(model, draws).build_graph("basis", function) for function in functions
        ]
        self.graphs, shapes = to_position_graphs(model.root, draws, graphs)
        dependencies = set(ancestors(self.graphs))
        if any(isinstance(variable.type, RandomType) for variable in dependencies):
            raise SteinError(
                "basis depends on a random variable that was not sampled. Build it from the "
                "free variables, Deterministics and data of this model."
            )
        self.shapes = {
            variable: shape for variable, shape in shapes.items() if variable in dependencies
        }
        self.names = [variable.name for variable in self.shapes]

    def __call__(self, position: TensorVariable) -> list[Variable]:
        """Build the functions at ``position``, a vector of the coordinates of ``names``."""
        replacements = {}
        start = 0
        for variable, shape in self.shapes.items():
            stop = start + np.prod(shape, dtype=int)
            value = pt.reshape(position[start:stop], shape).astype(variable.dtype)
            replacements[variable] = variable.type.filter_variable(value)
            start = stop
        return replace_vars_in_graphs(self.graphs, replacements)
