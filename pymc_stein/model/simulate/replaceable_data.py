"""Make a view of a model whose observed values can be replaced."""

from collections.abc import Iterator
from contextlib import contextmanager

import pymc as pm
import pytensor
import pytensor.scalar as ps
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.shape import Shape

from pymc_stein.internals import find_observations


@contextmanager
def make_data_replaceable(model: pm.Model) -> Iterator[tuple[pm.Model, list[SharedVariable]]]:
    """Make a shallow copy of ``model`` whose observed values are shared variables.

    The copy shares the model's random and value variables, so references to them stay valid, and so
    do initial values, which ``model.copy()`` rejects. An observed ``pm.Data`` is reused, so that a
    step method that reads it sees the new values. Its value is restored on exit.

    Yields
    ------
    model_view : pm.Model
    data_variables : list of SharedVariable
        The data of each of ``model_view.observed_RVs``.
    """
    model_view = object.__new__(type(model))
    # A frozen model caches graphs that contain the old data.
    vars(model_view).update({key: value for key, value in vars(model).items() if key != "_cache"})
    model_view.rvs_to_values = dict(model.rvs_to_values)
    model_view.values_to_rvs = dict(model.values_to_rvs)
    model_view.observed_RVs = list(dict.fromkeys(model.observed_RVs))
    observations = find_observations(model)
    data_variables = []
    for rv in model_view.observed_RVs:
        data_variable = find_data_variable(model, rv)
        if data_variable is None:
            data = observations.get(rv.name)
            if data is None:
                data = model.rvs_to_values[rv].eval()
            data_variable = pytensor.shared(data.astype(rv.dtype), rv.name, shape=data.shape)
            value = data_variable
            if not isinstance(rv, TensorVariable):
                from pytensor.xtensor import as_xtensor

                value = as_xtensor(data_variable, dims=rv.dims)
            model_view.rvs_to_values[rv] = value
            model_view.values_to_rvs[value] = rv
        data_variables.append(data_variable)
    original_values = [variable.get_value(borrow=True) for variable in data_variables]
    try:
        yield model_view, data_variables
    finally:
        for variable, original_value in zip(data_variables, original_values, strict=True):
            variable.set_value(original_value, borrow=True)


def find_data_variable(model: pm.Model, rv: Variable) -> SharedVariable | None:
    """Return the ``pm.Data`` that ``rv`` observes, if the rest of the model uses only its shape."""
    data = model.rvs_to_values[rv]
    if data.owner and isinstance(getattr(data.owner.op, "scalar_op", None), ps.Cast):
        data = data.owner.inputs[0]
    if not isinstance(data, SharedVariable) or data.type.numpy_dtype.kind != rv.dtype[0]:
        return None
    other_data = [model.rvs_to_values[other] for other in model.observed_RVs if other is not rv]
    graphs = [*model.basic_RVs, *other_data]
    shapes = [
        variable
        for variable in ancestors(graphs)
        if variable.owner and isinstance(variable.owner.op, Shape)
    ]
    return None if data in ancestors(graphs, blockers=shapes) else data
