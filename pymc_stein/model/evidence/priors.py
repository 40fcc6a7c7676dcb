"""Represent a free variable's prior and transforms as graphs of its parents' values."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors

from pymc_stein import internals
from pymc_stein.graphs.evaluate.batched import BatchedFunction, to_plain_tensors
from pymc_stein.graphs.inspect import is_random
from pymc_stein.model.front_ends.reparameterization import SamplerSpaceTransform
from pymc_stein.model.normalization import (
    find_component_rvs,
    get_rv_op_name,
    is_distribution,
    raise_evidence_error,
)
from pymc_stein.model.unconstrained import choose_transform
from pymc_stein.model.variables import get_shapes, make_symbolic_input

ELEMENTWISE_TRANSFORMS = {"log", "logodds", "interval", "log_exp_m1"}
TRUNCATION_HINT = (
    "Use a distribution with that support, such as pm.Truncated, and its default transform."
)

# Values of free variables, each as (row, ...).
Values = Mapping[Variable, np.ndarray]


class Prior:
    """The ``distribution`` of the free variable ``rv``, and the chain of its ``transforms``."""

    def __init__(
        self,
        model: pm.Model,
        rv: Variable,
        distribution: Variable,
        transforms: Sequence[internals.Transform],
    ) -> None:
        self.model = model
        self.rv = rv
        self.distribution = distribution
        self.transforms = list(transforms)

    @classmethod
    def from_variable(cls, model: pm.Model, rv: Variable) -> "Prior":
        """Look up the prior of ``rv``, with the transforms of the space that is integrated."""
        distribution = rv
        transform = choose_transform(model, rv)
        if isinstance(transform, SamplerSpaceTransform):
            distribution = transform.sampled_rv
            transform = transform.transform
        return cls(model, rv, distribution, flatten_chain(transform))

    @cached_property
    def parents(self) -> list[Variable]:
        """List the free variables that the distribution's parameters depend on directly."""
        other_rvs = set(self.model.basic_RVs) - {self.rv}
        inputs = set(ancestors([self.distribution], other_rvs)) & other_rvs
        return [rv for rv in self.model.free_RVs if rv in inputs]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return get_shapes(self.model, [self.distribution])[0]

    def build_detached_graph(self) -> tuple[list[Variable], Variable]:
        """Return one input per parent, and the distribution as a graph of those inputs."""
        inputs = []
        replacements = {rv: self.model.rvs_to_values[rv] for rv in self.model.observed_RVs}
        shapes = get_shapes(self.model, self.parents)
        for parent, shape in zip(self.parents, shapes, strict=True):
            tensor_input, replacements[parent] = make_symbolic_input(parent, shape)
            inputs.append(tensor_input)
        return inputs, internals.replace_vars_in_graphs([self.distribution], replacements)[0]

    def compile_function(
        self, build_outputs: Callable[[Variable, Variable], list[Variable]]
    ) -> Callable[[np.ndarray, Values], list[np.ndarray]]:
        """Compile ``build_outputs(distribution, value)`` for rows of values and of parents."""
        inputs, distribution = self.build_detached_graph()
        tensor_input, value = make_symbolic_input(distribution, self.shape)
        function = BatchedFunction([tensor_input, *inputs], build_outputs(distribution, value))
        return lambda rows, values: function(rows, *(values[rv] for rv in self.parents))

    def has_default_transform(self) -> bool:
        """Return whether the first transform is the one that PyMC gives the distribution."""
        first = self.transforms[0]
        distribution = self.distribution
        if not isinstance(distribution, pt.TensorVariable):
            # pymc.dims has its own transform classes, under the same names.
            _, detached = self.build_detached_graph()
            distribution = next(filter(is_random, ancestors(to_plain_tensors([detached]))))
        default = internals.default_transform(distribution.owner.op, distribution)
        return default is not None and get_transform_key(first) == get_transform_key(default)

    def reduce_to_scales(self) -> "Prior":
        """Return ``sd_dist`` for an ``LKJCholeskyCov``, whose transform keeps it positive."""
        is_lkj = "LKJCholeskyCov" in get_rv_op_name(self.distribution)
        if not (is_lkj and len(self.transforms) == 1 and self.has_default_transform()):
            return self
        sd_dist = self.distribution.owner.inputs[-1]
        return Prior(self.model, self.rv, sd_dist, [pm.distributions.transforms.log])

    def may_be_truncated(self) -> bool:
        """Return whether the transforms may exclude part of the distribution's support.

        Raise ``SteinError`` for a transform whose range is not a subset of the same dimension.
        """
        if not self.transforms:
            return False
        has_default = self.has_default_transform()
        added = self.transforms[1:] if has_default else self.transforms
        for transform in self.transforms if added else ():
            name = getattr(transform, "name", type(transform).__name__)
            is_supported = name in ELEMENTWISE_TRANSFORMS or name == "ordered"
            if name == "circular" or (transform in added and not is_supported):
                cause = f"its transform {name!r} may truncate its prior by an unknown fraction"
                raise_evidence_error(self.rv, cause, TRUNCATION_HINT)
        scale_prior = self.reduce_to_scales()
        if scale_prior is not self:
            return scale_prior.may_be_truncated()
        # A default transform fits the outer distribution, and not always those inside it.
        components = filter(is_distribution, find_component_rvs(self.model, self.distribution))
        is_nested = len({component.owner for component in components}) > 1
        return bool(added) or (is_nested and get_rv_op_name(self.distribution) != "TruncatedRV")


def flatten_chain(transform: internals.Transform | None) -> list[internals.Transform]:
    """List the transforms of a possibly nested chain, in the order of ``forward``."""
    if transform is None:
        return []
    if not hasattr(transform, "transform_list"):
        return [transform]
    return [part for link in transform.transform_list for part in flatten_chain(link)]


def get_transform_key(transform: internals.Transform) -> tuple[object, object]:
    """Identify a transform by its name and, for an interval, the code that gives its bounds."""
    bounds_function = getattr(transform, "args_fn", None)
    return getattr(transform, "name", None), getattr(bounds_function, "__code__", None)
