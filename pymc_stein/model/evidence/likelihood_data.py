"""Hash the data in a model's likelihood, to check that two evidences are comparable."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pymc as pm
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.graphs.inspect import get_op_name, get_scalar_op_name
from pymc_stein.internals import find_observations

INDEXING_OPS = {"Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1", "Index"}
VIEW_OPS = {"DimShuffle", "Cast", "SpecifyShape", "XTensorFromTensor", "TensorFromXTensor"}
PRODUCT_OPS = {"Mul", "Dot", "XDot"}
LINEAR_OPS = {"Add", "Sub", "Neg", "Sum", "Switch", *VIEW_OPS, *PRODUCT_OPS, *INDEXING_OPS}


def hash_values(arrays: Iterable[np.ndarray]) -> str:
    """Hash the values of ``arrays``, whatever their order, dtype, or split among arrays."""
    # Adding zero turns -0.0 into 0.0.
    flat_arrays = [np.ravel(values).astype("<f4") + 0 for values in arrays]
    pooled = np.sort(np.concatenate([np.empty(0, "<f4"), *flat_arrays]))
    return hashlib.sha256(pooled.tobytes()).hexdigest()


def hash_observations(model: pm.Model) -> str:
    """Hash the values of the observed variables."""
    return hash_values(find_observations(model).values())


def hash_likelihood_data(model: pm.Model) -> str:
    """Hash the observed values, with the data in the Potentials.

    A Potential does not declare its data. Every array in it counts, except predictors. Scalars
    count only if the model has no other data, since they are usually parameters.
    """
    observed = list(find_observations(model).values())
    constants = [
        values for potential in model.potentials for values in find_potential_data(model, potential)
    ]
    arrays = [values for values in constants if values.size > 1]
    if not (observed or arrays):
        return hash_values(constants)
    # One array can occur several times in a graph.
    distinct = {hash_values([values]): values for values in arrays}
    for values in observed:
        distinct.pop(hash_values([values]), None)
    return hash_values([*observed, *distinct.values()])


def find_potential_data(model: pm.Model, potential: Variable) -> list[np.ndarray]:
    """Evaluate the constants and ``pm.Data`` in ``potential`` that are not predictors.

    A predictor only multiplies or indexes parameters, inside a nonlinear function; or it is an
    input of one of the model's distributions.
    """
    nodes = list(toposort([potential], blockers=model.basic_RVs))
    clients: dict[Variable, list[Apply]] = defaultdict(list)
    for node in nodes:
        for variable in node.inputs:
            clients[variable].append(node)
    data = {variable for variable in clients if variable.owner is None}
    for node in nodes:
        if get_node_op_name(node) in VIEW_OPS | INDEXING_OPS and data.issuperset(node.inputs):
            data.update(node.outputs)
    linear_terms = {potential}
    for node in reversed(nodes):
        is_linear = (
            get_node_op_name(node) in LINEAR_OPS or get_op_name(node.op) == "CheckParameterValue"
        )
        if is_linear and linear_terms.intersection(node.outputs):
            linear_terms.update(node.inputs)

    def is_data_use(node: Apply) -> bool:
        if node.outputs[0] in data:
            return False
        is_predictor = get_node_op_name(node) in PRODUCT_OPS | INDEXING_OPS
        return node.outputs[0] in linear_terms or not is_predictor

    predictors = set(ancestors(model.basic_RVs))
    selected = [
        getattr(variable, "values", variable)
        for variable in clients
        if variable in data
        and any(map(is_data_use, clients[variable]))
        and not any(
            getattr(source, "ndim", 0) for source in predictors.intersection(ancestors([variable]))
        )
    ]
    return [
        evaluate_data(variable) for variable in selected if isinstance(variable, TensorVariable)
    ]


def get_node_op_name(node: Apply) -> str:
    """Return the class name of the Op of ``node``, or of its scalar or core Op."""
    return get_scalar_op_name(getattr(node.op, "core_op", node.op))


def evaluate_data(variable: TensorVariable) -> np.ndarray:
    """Evaluate a graph of constants and shared variables."""
    while variable.owner and get_op_name(variable.owner.op) == "DimShuffle":
        variable = variable.owner.inputs[0]
    if hasattr(variable, "data"):
        return np.asarray(variable.data)
    with set_graph_flags():
        return np.asarray(variable.eval(mode=Mode("py", "fast_compile")))
