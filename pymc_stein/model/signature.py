"""Summarize everything that a model's log density depends on, to detect later changes."""

import hashlib
import logging
import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Op, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType

from pymc_stein.errors import SteinError, wrap_errors
from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.graphs.inspect import get_op_name, is_random
from pymc_stein.internals import registered_logcdf, registered_logp
from pymc_stein.model.normalization import has_custom_logp

logger = logging.getLogger("pymc_stein")


class ModelFingerprint(NamedTuple):
    """SHA-256 digests of the density's ``graph`` with its constants, and of its shared ``data``."""

    graph: str
    data: str


class SharedValueSnapshot:
    """The value of a shared variable, compared by both array identity and contents.

    Identity matters because an evaluator keeps the array that it was built with, even after
    ``set_value`` replaces it. Contents matter because users modify arrays in place.
    """

    def __init__(self, variable: SharedVariable) -> None:
        self.variable = variable
        self.array = variable.get_value(borrow=True)
        self.digest = hash_value(self.array)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, SharedValueSnapshot)
            and self.variable is other.variable
            and self.array is other.array
            and self.digest == other.digest
        )


class SerializedNode(NamedTuple):
    """An Op, and the indices of its inputs among the variables of its graph."""

    op: Op
    input_indices: list[int]


def compute_model_signature(model: pm.Model) -> list[Any]:
    """Compute a value that compares equal to a later one only if the density is unchanged.

    The signature refers to the model's own objects, so it is valid only within one process.
    """
    graphs = list_density_graphs(model, model.free_RVs)
    traced_graphs = trace_user_functions(model, model.free_RVs, graphs)
    if traced_graphs is None:
        # A function that cannot be traced may have changed, so this equals no other signature.
        return [object()]
    transforms = {rv: model.rvs_to_transforms[rv] for rv in model.free_RVs}
    dims = {rv.name: model.named_vars_to_dims.get(rv.name) for rv in model.basic_RVs}
    tokens = serialize_graphs(graphs + traced_graphs)
    return [graphs, transforms, dims, dict(model.coords), model.check_bounds, *tokens]


def fingerprint_model(model: pm.Model, variables: Sequence[Variable]) -> ModelFingerprint | None:
    """Hash the density of the free ``variables``, identically for every build of the same model.

    Return ``None`` if a custom density or transform cannot be traced.
    """
    graphs = list_density_graphs(model, variables)
    traced_graphs = trace_user_functions(model, variables, graphs)
    if traced_graphs is None:
        return None
    transform_names = [
        [type(transform).__name__ for transform in list_transforms(model, rv)] for rv in variables
    ]
    graph_tokens: list[Any] = [[rv.name for rv in variables], transform_names, model.check_bounds]
    data_tokens = []
    for token in serialize_graphs(graphs + traced_graphs):
        if isinstance(token, SharedValueSnapshot):
            graph_tokens.append(token.variable.name)
            data_tokens.append(token.digest)
        elif isinstance(token, SerializedNode):
            properties = [getattr(token.op, name) for name in getattr(token.op, "__props__", ())]
            graph_tokens.append((str(token.op), properties, token.input_indices))
        else:
            graph_tokens.append(token)
    return ModelFingerprint(graph=hash_tokens(graph_tokens), data=hash_tokens(data_tokens))


def hash_tokens(tokens: list[Any]) -> str:
    """Return the SHA-256 hex digest of ``repr(tokens)``."""
    return hashlib.sha256(repr(tokens).encode()).hexdigest()


def list_density_graphs(model: pm.Model, variables: Sequence[Variable]) -> list[Variable]:
    """List the free ``variables``, the observed ones, their data, and the Potentials."""
    observed_rvs = list(dict.fromkeys(model.observed_RVs))
    observations = [model.rvs_to_values[rv] for rv in observed_rvs]
    return [*variables, *observed_rvs, *observations, *model.potentials]


def trace_user_functions(
    model: pm.Model, variables: Sequence[Variable], graphs: Sequence[Variable]
) -> list[Variable] | None:
    """Return the graphs of custom densities and transforms, or ``None`` if one of them raises."""
    try:
        with (
            set_graph_flags(),
            wrap_errors("A custom density or transform cannot be traced alone", ""),
        ):
            return [*trace_custom_densities(graphs), *trace_custom_transforms(model, variables)]
    except SteinError as error:
        logger.debug("The model has no signature: %s", error)
        return None


def list_transforms(model: pm.Model, rv: Variable) -> list[Any]:
    """List the transforms that are chained on ``rv``."""
    transform = model.rvs_to_transforms[rv]
    return getattr(transform, "transform_list", [transform] if transform else [])


def trace_custom_densities(graphs: Sequence[Variable]) -> Iterator[Variable]:
    """Yield the logp and logcdf graphs that the custom distributions in ``graphs`` return now.

    Those are Python functions that can read any state, so only calling them reveals a change.
    """
    default_logp = registered_logp.registry[object]
    for node in toposort(graphs):
        yield from trace_custom_densities(getattr(node.op, "inner_outputs", ()))
        if registered_logp.dispatch(type(node.op)) is default_logp:
            continue
        rv = node.outputs[-1]
        if is_random(rv) and has_custom_logp(rv):
            value = node.default_output().type()
            yield registered_logp(node.op, [value], *node.inputs)
            with suppress(NotImplementedError):
                yield registered_logcdf(node.op, value, *node.inputs)


def trace_custom_transforms(model: pm.Model, variables: Sequence[Variable]) -> Iterator[Variable]:
    """Yield the inverse and the log-Jacobian of each transform that may run user code."""
    for rv in variables:
        transform = model.rvs_to_transforms[rv]
        value = model.rvs_to_values[rv]
        components = list_transforms(model, rv)
        if any(not get_op_name(part) or hasattr(part, "args_fn") for part in components):
            yield transform.backward(value, *rv.owner.inputs)
            yield transform.log_jac_det(value, *rv.owner.inputs)


def serialize_graphs(graphs: Sequence[Variable]) -> Iterator[Any]:
    """Yield comparable tokens for ``graphs``: the nodes, the output indices, then the leaves."""
    variable_indices: dict[Variable, int] = {}
    for node in toposort(graphs):
        for variable in (*node.inputs, *node.outputs):
            variable_indices.setdefault(variable, len(variable_indices))
        yield SerializedNode(node.op, [variable_indices[variable] for variable in node.inputs])
        yield from serialize_graphs(getattr(node.op, "inner_outputs", ()))
    for output in graphs:
        yield variable_indices.setdefault(output, len(variable_indices))
    for variable in variable_indices:
        if isinstance(variable, Constant):
            yield hash_value(variable.data)
        elif isinstance(variable, SharedVariable) and not isinstance(variable.type, RandomType):
            yield SharedValueSnapshot(variable)


def hash_value(value: Any) -> tuple[Any, ...]:
    """Return a comparable key: a numeric array's dtype, shape and digest, or else a pickle."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.dtype, value.shape, hashlib.sha256(value.ravel().view(np.uint8)).digest()
    return (pickle.dumps(value),)
