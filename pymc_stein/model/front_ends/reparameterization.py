"""Express a posterior in variables that are affine functions of the sampled ones."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors

from pymc_stein.graphs.substitute import substitute_variables
from pymc_stein.internals import Transform
from pymc_stein.model.variables import get_shapes


class AffineMap(NamedTuple):
    """A change of variable: the stored variable ``name`` is ``shift + scale × sampled``."""

    name: str
    shift: Variable
    scale: Variable


class SamplerSpaceTransform(Transform):
    """Maps a stored variable to the sampler's position, so that scores and logp match its own.

    ``sampled_rv`` is the variable that was sampled, and ``transform`` is its transform. The last
    two ``inputs`` of each method are the shift and the scale of the `AffineMap`.
    """

    name = "sampled"

    def __init__(self, sampled_rv: Variable, transform: Transform | None) -> None:
        self.sampled_rv = sampled_rv
        self.parameters = sampled_rv.owner.inputs
        self.transform = transform

    def forward(self, value: Variable, *inputs: Variable) -> Variable:
        shift, scale = inputs[-2:]
        sampled = (value - shift) / scale
        return self.transform.forward(sampled, *self.parameters) if self.transform else sampled

    def backward(self, value: Variable, *inputs: Variable) -> Variable:
        shift, scale = inputs[-2:]
        sampled = self.transform.backward(value, *self.parameters) if self.transform else value
        return shift + scale * sampled

    def log_jac_det(self, value: Variable, *inputs: Variable) -> Variable:
        scale = inputs[-1]
        log_jacobian = self.transform.log_jac_det(value, *self.parameters) if self.transform else 0
        return pt.log(scale) + pt.zeros_like(value) + log_jacobian


class ReparameterizedModel(pm.Model):
    """A copy of a model in which affine functions of some free variables replace them.

    Attributes
    ----------
    original_graphs : dict
        For each name that now refers to a different variable, the graph of the original variable.
    """

    original_graphs: dict[str, Variable]

    @classmethod
    def from_model(cls, model: pm.Model, affine_maps: Mapping[Variable, AffineMap]) -> Self:
        """Copy ``model``, applying ``affine_maps`` to free variables with constant parameters."""
        new_model = cls(model=None, coords=model.coords, check_bounds=model.check_bounds)
        new_model.original_graphs = {}
        named_variables = dict.fromkeys(model.named_vars.values())
        copies: dict[Variable, Variable] = {}

        def copy_graph(graph: Variable) -> Variable:
            """Rebuild ``graph`` on ``new_model``, first registering the variables that it uses."""
            for parent in list(ancestors([graph], blockers=named_variables)):
                if parent in named_variables and parent not in copies:
                    copies[parent] = register_copy(parent)
            return substitute_variables([graph], copies)[0]

        def register_copy(original: Variable) -> Variable:
            """Register a named variable in ``new_model``, and return the graph that replaces it."""
            dims = model.named_vars_to_dims.get(original.name)
            if original in affine_maps:
                affine_map = affine_maps[original]
                shift = copy_graph(affine_map.shift)
                scale = copy_graph(affine_map.scale)
                stored_rv = new_model.register_affine(
                    affine_map.name, original, model.rvs_to_transforms[original], shift, scale, dims
                )
                sampled = original.type.filter_variable((stored_rv - shift) / scale)
                if affine_map.name == original.name:
                    return new_model.original_graphs.setdefault(original.name, sampled)
                return pm.Deterministic(original.name, sampled, new_model, dims)
            if original.owner is None:
                new_model.register_data_var(original, dims)
                return original
            inputs = list(map(copy_graph, original.owner.inputs))
            # Copying the inputs of a group effect registers it as a free variable.
            if original.name in new_model.named_vars:
                return new_model[original.name]
            graph = original.owner.clone_with_new_inputs(inputs).outputs[original.index]
            if original in model.observed_RVs:
                data = model.rvs_to_values[original]
                return new_model.register_rv(graph, original.name, observed=data, dims=dims)
            if original in model.free_RVs:
                transform = model.rvs_to_transforms[original]
                return new_model.register_rv(
                    graph, original.name, dims=dims, default_transform=transform
                )
            if original in model.potentials:
                return pm.Potential(original.name, graph, new_model, dims)
            return pm.Deterministic(original.name, graph, new_model, dims)

        for variable in named_variables:
            copy_graph(variable)
        return new_model

    def register_affine(
        self,
        name: str,
        sampled_rv: Variable,
        transform: Transform | None,
        shift: Variable,
        scale: Variable,
        dims: tuple[str, ...] | None,
    ) -> Variable:
        """Register and return the free variable ``name = shift + scale × sampled_rv``.

        ``transform`` is that of ``sampled_rv``.
        """

        def build_logp(value: Variable, shift: Variable, scale: Variable) -> Variable:
            return pm.logp(sampled_rv, (value - shift) / scale) - pt.log(scale)

        (shape,) = get_shapes(self, [sampled_rv])
        rv = pm.CustomDist.dist(shift, scale, logp=build_logp, shape=shape, class_name="Affine")
        return self.register_rv(
            rv, name, dims=dims, default_transform=SamplerSpaceTransform(sampled_rv, transform)
        )


def get_original_graphs(model: pm.Model) -> dict[str, Variable]:
    """Return `ReparameterizedModel.original_graphs`, or an empty dict for any other model."""
    return model.original_graphs if isinstance(model, ReparameterizedModel) else {}
