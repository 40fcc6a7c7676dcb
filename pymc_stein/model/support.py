"""Build the bounds of a discrete variable's support."""

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.random import basic

from pymc_stein.internals import CensoredRV, DiracDeltaRV, DiscreteUniformRV, MixtureRV, TruncatedRV


def build_support_bounds(rv: Variable) -> tuple[TensorVariable, TensorVariable]:
    """Build graphs of the lower and upper bounds of ``rv``, which broadcast against it.

    A bound that does not exist, or is not known, is infinite.
    """
    lower, upper = get_distribution_bounds(rv)
    return to_bound_tensor(lower, pt.min), to_bound_tensor(upper, pt.max)


def to_bound_tensor(bound: Variable | float, reduction: Callable[..., Variable]) -> TensorVariable:
    """Cast ``bound`` to float64, applying ``reduction`` first if it has named dims."""
    if hasattr(getattr(bound, "type", None), "dims"):
        # Named dims can be in any order, so one scalar bound serves every element.
        bound = reduction(bound.values)  # type: ignore[union-attr]
    return pt.cast(bound, "float64")


def get_distribution_bounds(rv: Variable) -> tuple[Variable | float, Variable | float]:
    """Return the lower and upper bounds of ``rv``, in terms of its parameters."""
    op = getattr(rv.owner.op, "core_op", rv.owner.op)
    inputs = rv.owner.inputs
    if isinstance(op, TruncatedRV | CensoredRV):
        base_rv = inputs[0] if isinstance(op, CensoredRV) else get_base_rv(rv)
        lower, upper = build_support_bounds(base_rv)
        return pt.clip(lower, *inputs[-2:]), pt.clip(upper, *inputs[-2:])
    if isinstance(op, MixtureRV):
        component_bounds = [build_support_bounds(component) for component in inputs[2:]]
        return (
            pt.min([lower.min() for lower, _ in component_bounds]),
            pt.max([upper.max() for _, upper in component_bounds]),
        )
    if isinstance(op, basic.BernoulliRV):
        return 0, 1
    if isinstance(op, basic.CategoricalRV):
        probabilities = inputs[-1]
        if isinstance(rv, TensorVariable):
            return 0, probabilities.shape[-1] - 1
        category_dim = rv.owner.op.core_dims[0][0][0]
        return 0, probabilities.sizes[category_dim] - 1
    if isinstance(op, basic.BinomialRV):
        return 0, inputs[-2]
    if isinstance(op, basic.BetaBinomialRV):
        return 0, inputs[-3]
    if isinstance(op, basic.HyperGeometricRV):
        return 0, inputs[-1]
    if isinstance(op, DiscreteUniformRV):
        return inputs[-2], inputs[-1]
    if isinstance(op, DiracDeltaRV):
        return inputs[-1], inputs[-1]
    if isinstance(op, basic.PoissonRV | basic.NegBinomialRV | basic.GeometricRV):
        return 0, np.inf
    return -np.inf, np.inf


def get_base_rv(truncated_rv: Variable) -> Variable:
    """Return the distribution that a ``pm.Truncated`` variable truncates."""
    node = truncated_rv.owner
    return node.op.base_rv_op.make_node(*node.inputs[:-2]).default_output()
