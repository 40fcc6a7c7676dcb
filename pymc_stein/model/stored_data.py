"""Copy a model with the ``pm.Data`` values that are stored in ``idata``."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors

from pymc_stein.graphs.substitute import substitute_variables
from pymc_stein.model.variables import to_model_order

# The attributes of a model whose keys or values are variables of its graph.
VARIABLE_LISTS = ("free_RVs", "observed_RVs", "deterministics", "potentials", "data_vars")
VARIABLE_MAPPINGS = (
    "named_vars",
    "values_to_rvs",
    "rvs_to_values",
    "rvs_to_transforms",
    "rvs_to_initial_values",
    "_dim_lengths",
)


class DataChanges(NamedTuple):
    """The stored values of data and dim lengths, and the stored labels, that the model lacks."""

    values: dict[SharedVariable, np.ndarray]
    coords: dict[str, tuple[Any, ...]]


def find_data_changes(
    model: pm.Model, constant_data: xr.Dataset, observed_data: xr.Dataset, draws: xr.Dataset
) -> DataChanges | None:
    """Compare the model's data with the stored groups.

    Return ``None`` if the log density depends on nothing that differs.
    """
    stored_values = dict(read_stored_data(model, constant_data, observed_data))
    groups = (constant_data, observed_data, draws)
    coords = {}
    for dim, length in model.dim_lengths.items():
        group = next((candidate for candidate in groups if dim in candidate.dims), None)
        if group is None:
            continue
        labels = group.get_index(dim)
        if isinstance(length, SharedVariable):
            stored_values[length] = np.asarray(len(labels), length.dtype)
        if model.coords.get(dim) is not None and not has_same_labels(labels, model.coords[dim]):
            coords[dim] = tuple(labels)
    values = {
        variable: value
        for variable, value in stored_values.items()
        if not np.array_equal(value, variable.get_value(borrow=True), equal_nan=True)
    }
    observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    density_inputs = ancestors([*model.basic_RVs, *model.potentials, *observations])
    return None if values.keys().isdisjoint(density_inputs) else DataChanges(values, coords)


def has_same_labels(stored: pd.Index, labels: Sequence[Any]) -> bool:
    """Return whether the labels are equal up to their order, which `to_model_order` undoes."""
    return len(stored) == len(labels) and bool(stored.isin(pd.Index(labels)).all())


def read_stored_data(
    model: pm.Model, constant_data: xr.Dataset, observed_data: xr.Dataset
) -> Iterator[tuple[SharedVariable, np.ndarray]]:
    """Yield each ``pm.Data`` container with its stored value, in the model's layout."""
    # PyMC stores data that are only observed under the name of the observed variable.
    rvs_by_data = {model.rvs_to_values[rv]: rv for rv in model.observed_RVs}
    for data in model.data_vars:
        if data.name in constant_data:
            stored = to_model_order(model, data, constant_data[data.name])
        elif data in rvs_by_data and rvs_by_data[data].name in observed_data:
            stored = to_model_order(model, rvs_by_data[data], observed_data[rvs_by_data[data].name])
        else:
            continue
        # Older versions of pymc.dims wrap the container in an Op that names its dims.
        container = data.owner.inputs[0] if data.owner else data
        # ArviZ stores a scalar with shape (1,).
        value = stored.values.squeeze() if data.ndim == 0 else stored.values
        is_compatible = value.ndim == data.ndim and value.dtype.kind in "biuf"
        if isinstance(container, SharedVariable) and is_compatible:
            yield container, value.astype(container.dtype, copy=False)


def copy_with_data(model: pm.Model, changes: DataChanges) -> pm.Model:
    """Return a copy of ``model`` with ``changes`` applied, without modifying ``model``.

    ``model.copy()`` rejects initial values, and drops the model's class.
    """
    containers = {
        shared: type(shared)(type=shared.type, value=value.copy(), strict=False, name=shared.name)
        for shared, value in changes.values.items()
    }
    originals = [
        *model.named_vars.values(),
        *model.rvs_to_values.values(),
        *model.dim_lengths.values(),
    ]
    copies: dict[Variable, Variable] = dict(
        zip(originals, substitute_variables(originals, containers), strict=True)
    )
    for original, copy in copies.items():
        # A node that is rebuilt, and not cloned, loses the names of its outputs.
        copy.name = original.name

    def get_copy(item: Any) -> Any:
        return copies.get(item, item) if isinstance(item, Variable) else item

    # The cache holds compiled functions of the original graph.
    state = {name: value for name, value in vars(model).items() if name != "_cache"}
    for name in VARIABLE_LISTS:
        state[name] = list(map(get_copy, state[name]))
    for name in VARIABLE_MAPPINGS:
        mapping: Mapping[Any, Any] = state[name]
        state[name] = {get_copy(key): get_copy(value) for key, value in mapping.items()}
    state["_coords"] = {**model.coords, **changes.coords}
    state["restored_names"] = [str(container.name) for container in containers]
    restored = object.__new__(type(model))
    vars(restored).update(state)
    return restored


def describe_restored_data(model: pm.Model) -> str:
    """Return the report's note for a result of ``copy_with_data``, and otherwise ``""``."""
    names = vars(model).get("restored_names")
    if not names:
        return ""
    return (
        f"The model's data have changed since sampling ({', '.join(map(repr, names))}). The log "
        "density uses the values stored in idata; only fn uses the current ones."
    )
