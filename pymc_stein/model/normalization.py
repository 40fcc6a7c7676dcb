"""Check that each distribution integrates to one as PyMC evaluates it.

The evidence depends on normalizing constants, and no score reveals a missing one.
"""

from collections.abc import Iterator
from functools import cache
from typing import NoReturn

import numpy as np
import pymc as pm
from pytensor.graph import Variable, ancestors
from pytensor.tensor.random.type import RandomType

from pymc_stein import internals
from pymc_stein.errors import SteinError
from pymc_stein.graphs.inspect import get_op_name, is_continuous, is_random

IMPROPER_OPS = {"FlatRV", "HalfFlatRV", "ICARRV"}
POINT_MASS_OPS = {"CensoredRV", "DimCensoredRV", "DiracDeltaRV"}


def require_normalized_likelihood(model: pm.Model) -> None:
    """Raise `SteinError` if PyMC omits the constant of an observed variable's density."""
    for rv in model.observed_RVs:
        for op_name in map(get_rv_op_name, find_component_rvs(model, rv)):
            if op_name in IMPROPER_OPS or is_unnormalized(op_name):
                cause = f"PyMC does not normalize {op_name.removesuffix('RV')}"
                raise_evidence_error(rv, cause, "Use another likelihood.")


def raise_evidence_error(rv: Variable, cause: str, hint: str) -> NoReturn:
    """Raise a `SteinError` that explains why ``rv`` prevents computing the evidence."""
    raise SteinError(f"There is no evidence to compute with {rv.name!r}: {cause}. {hint}")


def find_component_rvs(model: pm.Model, rv: Variable) -> Iterator[Variable]:
    """Yield ``rv`` and the distributions nested in it, such as a mixture's components."""
    other_rvs = set(model.basic_RVs) - {rv}
    for component in ancestors([rv], other_rvs):
        if component in other_rvs or not is_random(component):
            continue
        yield component
        # A CustomDist or a Truncated holds its distributions in an inner graph.
        op = component.owner.op
        if getattr(op, "inline_logprob", False) or isinstance(op, internals.TruncatedRV):
            inner_rvs = find_component_rvs(model, op.inner_outputs[component.index])
            yield from filter(is_distribution, inner_rvs)


def is_distribution(variable: Variable) -> bool:
    """Return whether a random ``variable`` is a draw, and not the state of a generator."""
    return not isinstance(variable.type, RandomType)


def get_rv_op_name(rv: Variable) -> str:
    """Return `get_op_name` of the Op of ``rv``, without any ``pymc.dims`` wrapper."""
    return get_op_name(getattr(rv.owner.op, "core_op", rv.owner.op))


@cache
def is_unnormalized(op_name: str) -> bool:
    """Return whether PyMC's density for ``op_name`` has a missing or wrong constant.

    Some versions of PyMC give the LKJ constant the wrong sign, which one known value detects.
    """
    if "LKJ" not in op_name:
        return op_name == "CARRV"
    prior = pm.LKJCholeskyCov.dist(n=2, eta=1, sd_dist=pm.Exponential.dist(1), compute_corr=False)
    identity_logp = pm.logp(prior, [1.0, 0, 1]).eval(mode="FAST_COMPILE")
    return not np.isclose(identity_logp, -2 - np.log(2))


def has_custom_logp(rv: Variable) -> bool:
    """Return whether the log density of ``rv`` is defined outside PyMC."""
    op = rv.owner.op
    is_derived = getattr(op, "inline_logprob", False)
    is_symbolic = isinstance(op, internals.CustomSymbolicDistRV)
    return (
        isinstance(op, internals.CustomDistRV)
        or (is_symbolic and type(op) in internals.registered_logp.registry)
        or not (is_symbolic or is_derived or get_rv_op_name(rv))
    )


def require_normalized(model: pm.Model, rv: Variable, prior: Variable) -> None:
    """Raise `SteinError` unless ``prior``, the distribution of ``rv``, integrates to one."""
    for component in find_component_rvs(model, prior):
        op_name = get_rv_op_name(component)
        name = op_name.removesuffix("RV").lstrip("_")
        if op_name in IMPROPER_OPS:
            raise_evidence_error(
                rv, f"its prior contains {name}, which is improper", "Give it a proper prior."
            )
        if is_unnormalized(op_name):
            raise_evidence_error(
                rv, f"this version of PyMC does not normalize {name}", "Use another prior."
            )
        if op_name in POINT_MASS_OPS and is_continuous(rv):
            raise_evidence_error(
                rv, "its prior has a point mass", "Write it as a function of a continuous variable."
            )
        if has_custom_logp(component):
            raise_evidence_error(
                rv,
                "its prior has a custom log density, which need not integrate to one",
                "Give pm.CustomDist a dist and no logp, or use one of PyMC's distributions.",
            )
