"""Derive each quantity's metadata from its dtype and its graph."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import Variable

from pymc_stein.core.stats.plain_mean import QuantityMetadata, is_event
from pymc_stein.graphs.smoothness.extrapolation import may_kink_or_saturate
from pymc_stein.model.model_validation import matches_stored_values
from pymc_stein.model.quantities.quantity_graphs import ExtrapolationBounds, QuantityGraphs
from pymc_stein.model.reordering import restore_sampled_order
from pymc_stein.model.variables import to_model_order

logger = logging.getLogger("pymc_stein")

DETERMINISTIC_TOLERANCE = 1e-3


def build_metadata(
    variables: Mapping[str, xr.DataArray], bounds: Mapping[str, ExtrapolationBounds]
) -> QuantityMetadata:
    """Build the metadata of each element of the (chain, draw, ...) ``variables``.

    ``bounds`` has an entry for each variable whose graph was probed beyond the draws.
    """
    records = []
    for name, variable in variables.items():
        element_count = variable[0, 0].size
        variable_bounds = bounds.get(name)
        has_graph = variable_bounds is not None
        # The variable is tested as a whole, since a correlation matrix's diagonal is no event.
        values = variable.values.reshape(*variable.shape[:2], -1)
        is_indicator = bool(element_count and is_event(values, None, has_graph))
        if variable_bounds is not None and variable_bounds.is_constant:
            is_indicator = False
        record = QuantityMetadata.from_events(np.full(element_count, is_indicator))
        if variable_bounds is not None:
            record = replace(record, is_bounded=variable_bounds.is_bounded)
            if not is_indicator:
                record = replace(record, unobserved_jump=variable_bounds.unobserved_jump)
        records.append(record)
    return QuantityMetadata.concatenate_records(records)


def extrapolate_deterministics(
    model: pm.Model, draws: xr.Dataset, names: Collection[str], scales: Mapping[str, str]
) -> dict[str, ExtrapolationBounds]:
    """Probe the stored Deterministics ``names`` beyond the draws, if they may kink or saturate.

    Return nothing unless ``model`` still gives their stored values. ``scales`` maps free variables
    to "plain" or "log".
    """
    free_rvs = [rv for rv in model.free_RVs if rv.name in draws]
    graphs = {
        variable.name: variable
        for variable in model.deterministics
        if variable.name in names and may_kink_or_saturate(free_rvs, [variable])
    }
    if not graphs:
        return {}
    try:
        ordered_draws = restore_sampled_order(model, draws)
        quantity_graphs = QuantityGraphs(model, graphs, ordered_draws)
        last_inputs = [values[-1:] for values in quantity_graphs.input_values]
        last_outputs = quantity_graphs.function(*last_inputs)
        stored = {name: to_model_order(model, graphs[name], ordered_draws[name]) for name in graphs}
        for (name, graph), output in zip(graphs.items(), last_outputs, strict=True):
            last_stored = stored[name][-1:, -1:]
            if not matches_stored_values(
                model, graph, last_stored, output, DETERMINISTIC_TOLERANCE
            ):
                return {}
        bounds = quantity_graphs.compute_extrapolation_bounds(stored, scales)
        return {name: reorder_bounds(bounds[name], stored[name], draws[name]) for name in bounds}
    except (AssertionError, IndexError, ValueError) as error:
        # The model's data may have changed since sampling, or the draws may lack a variable.
        logger.debug("The graphs of %s failed, so they are not used: %r", list(graphs), error)
        return {}


def build_stored_graphs(
    model: pm.Model, draws: xr.Dataset, names: Collection[str]
) -> dict[str, Variable]:
    """Return the graphs of the stored variables ``names``, with elements in the stored order."""
    graphs = {}
    for variable in model.unobserved_RVs:
        if variable.name not in names:
            continue
        stored = draws[variable.name]
        order = compute_stored_order(to_model_order(model, variable, stored[:1, :1]), stored)
        if (np.diff(order) < 0).any():
            # A variable of pymc.dims holds its plain tensor in `values`.
            graphs[variable.name] = getattr(variable, "values", variable).ravel()[order]
        else:
            graphs[variable.name] = variable
    return graphs


def compute_stored_order(source: xr.DataArray, target: xr.DataArray) -> np.ndarray:
    """Return the flat index in ``source`` of each element of ``target``, another layout of it."""
    first_draw = source[0, 0]
    has_same_layout = first_draw.dims == target.dims[2:] and all(
        first_draw.get_index(dim).equals(target.get_index(dim)) for dim in first_draw.dims
    )
    if has_same_layout:
        return np.arange(first_draw.size)
    indices = first_draw.copy(data=np.arange(first_draw.size).reshape(first_draw.shape))
    return indices.reindex_like(target[0, 0]).transpose(*target.dims[2:]).values.ravel()


def reorder_bounds(
    bounds: ExtrapolationBounds, source: xr.DataArray, target: xr.DataArray
) -> ExtrapolationBounds:
    """Permute ``bounds`` from the element order of ``source`` to that of ``target``."""
    order = compute_stored_order(source, target)
    return bounds._replace(
        unobserved_jump=bounds.unobserved_jump[order], is_bounded=bounds.is_bounded[order]
    )
