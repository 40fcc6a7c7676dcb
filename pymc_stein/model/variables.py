"""Match a model's variables to the stored draws."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile.mode import Mode
from pytensor.graph import Variable, ancestors
from pytensor.tensor import TensorVariable

from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.batched import to_plain_tensors
from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.groups.read import SAMPLE_DIMS, is_from_bambi, require_finite
from pymc_stein.internals import replace_vars_in_graphs

BAMBI_HINT = " With Bambi, pass the bambi.Model itself, and not the PyMC model inside it."


def require_model(model: pm.Model | None) -> pm.Model:
    """Return the root of a possibly nested ``model``, or raise `SteinError` if it is ``None``."""
    if model is None:
        raise SteinError(
            "There is no model to compute scores from, and idata holds none that match these "
            "draws. Pass the model, or call this inside its `with` block."
        )
    return model.root


def get_library_hint(draws: xr.Dataset) -> str:
    """Return advice to append to an error message, for the library that produced ``draws``."""
    return BAMBI_HINT if is_from_bambi(draws) else ""


def get_sampled_variables(model: pm.Model, draws: xr.Dataset) -> list[Variable]:
    """Return the free variables of ``model`` that are in ``draws``.

    A missing variable raises `SteinError`, unless nothing stored or observed depends on it, in
    which case it integrates to one. ``gp.conditional`` adds such variables after sampling.
    """
    stored_rvs = [rv for rv in model.free_RVs if rv.name in draws]
    if not stored_rvs:
        raise SteinError(
            f"None of the model's free variables ({', '.join(rv.name for rv in model.free_RVs)}) "
            f"is among the draws ({', '.join(map(str, draws.data_vars))}). Pass the model that "
            "was sampled."
        )
    required = set(ancestors([*stored_rvs, *model.observed_RVs, *model.potentials]))
    for rv in model.free_RVs:
        if rv in required and rv.name not in draws:
            raise SteinError(
                f"{rv.name!r} is a free variable of the model but is not in idata.posterior, so "
                "the score cannot be computed. Pass the model that was sampled, or sample again "
                f"without leaving it out of var_names.{get_library_hint(draws)}"
            )
    return stored_rvs


def make_symbolic_input(
    variable: Variable, shape: Sequence[int]
) -> tuple[TensorVariable, Variable]:
    """Make a symbolic input of static ``shape`` that can replace ``variable`` in a graph.

    Returns
    -------
    tensor_input : TensorVariable
        The input to compile a function with.
    replacement : Variable
        The same input, wrapped with the named dims of ``variable`` if it has any.
    """
    # A static length of 1 broadcasts, so it is used only if the variable declares that length.
    static_shape = [
        None if length == 1 and declared_length is None else length
        for length, declared_length in zip(shape, variable.type.shape, strict=True)
    ]
    tensor_input = pt.TensorType(variable.dtype, static_shape)(variable.name)
    if isinstance(variable, TensorVariable):
        return tensor_input, tensor_input
    from pytensor.xtensor import as_xtensor

    return tensor_input, as_xtensor(tensor_input, dims=variable.dims)


def get_dims(model: pm.Model, variable: Variable) -> list[str]:
    """Return the dims under which PyMC stores ``variable``, with default names where needed."""
    declared_dims = model.named_vars_to_dims.get(variable.name) or ()
    padding = [None] * (variable.ndim - len(declared_dims))
    dims = [*declared_dims, *padding]
    return [dim or f"{variable.name}_dim_{axis}" for axis, dim in enumerate(dims)]


def get_shapes(model: pm.Model, variables: Sequence[Variable]) -> list[tuple[int, ...]]:
    """Return the shape of each of the ``variables``, evaluating those that are not static."""
    if all(None not in variable.type.shape for variable in variables):
        return [variable.type.shape for variable in variables]
    shape_graphs = to_plain_tensors(
        [pt.as_tensor(getattr(variable, "values", variable).shape) for variable in variables]
    )
    observations = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    mode = Mode("py", "fast_compile").including("ShapeOpt")
    with set_graph_flags():
        outputs = replace_vars_in_graphs(shape_graphs, observations)
        evaluate_shapes = pytensor.function([], outputs, mode=mode)
    return [tuple(map(int, shape)) for shape in evaluate_shapes()]


def read_values(
    model: pm.Model, variables: Sequence[Variable], draws: xr.Dataset
) -> list[np.ndarray]:
    """Read each variable's draws as (chain × draw, ...), with its axes in the model's order.

    Raise `SteinError` if the draws have the wrong shape, are not finite, or are not integers for a
    discrete variable.
    """
    arrays = []
    for variable, shape in zip(variables, get_shapes(model, variables), strict=True):
        values = to_model_order(model, variable, draws[variable.name]).values
        if values.shape[2:] != shape:
            raise SteinError(
                f"{variable.name!r} has shape {shape} in the model but {values.shape[2:]} in the "
                "draws. Pass the model that was sampled, with the data that it had then, and "
                "draws that still have every element."
            )
        require_finite(variable.name, values)
        if not variable.dtype.startswith("float") and (values != np.round(values)).any():
            raise SteinError(
                f"{variable.name!r} is discrete in the model, but its draws are not integers. "
                "Pass the model that was sampled."
            )
        arrays.append(values.reshape(values.shape[0] * values.shape[1], *shape))
    return arrays


def match_model_dims(
    model: pm.Model, variable: Variable, values: xr.DataArray
) -> dict[Hashable, str]:
    """Map each dim of the stored ``values`` to the model's dim, in the model's order.

    Dims are matched by name, and renamed ones by their order. The result is empty if they cannot
    be matched.
    """
    model_dims = get_dims(model, variable)
    stored_dims = [dim for dim in values.dims if dim not in SAMPLE_DIMS]
    renamed_dims = (dim for dim in stored_dims if dim not in model_dims)
    matched_dims = [dim if dim in values.dims else next(renamed_dims, None) for dim in model_dims]
    if set(matched_dims) != set(stored_dims):
        return {}
    return dict(zip(matched_dims, model_dims, strict=True))


def to_model_order(model: pm.Model, variable: Variable, values: xr.DataArray) -> xr.DataArray:
    """Transpose and reindex the stored ``values`` of ``variable`` to the model's layout.

    A dim is reindexed only if its labels are a permutation of the model's coords.
    """
    dims = match_model_dims(model, variable, values)
    for stored_dim, model_dim in dims.items():
        coords = model.coords.get(model_dim)
        if coords is None:
            continue
        stored_labels = values.get_index(stored_dim)
        model_labels = pd.Index(coords)
        is_permutation = (
            len(stored_labels) == len(model_labels)
            and stored_labels.is_unique
            and stored_labels.isin(model_labels).all()
        )
        if is_permutation and not stored_labels.equals(model_labels):
            values = values.isel({stored_dim: stored_labels.get_indexer(model_labels)})
    return values.transpose(..., *dims)
