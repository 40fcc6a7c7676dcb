"""Trace plot that marks the thinned draws and the burn-in."""

from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from arviz_plots.visuals import vspan

from pymc_stein.api.burn_in import burn_in, count_burn_in_without_scores
from pymc_stein.errors import SteinError
from pymc_stein.groups import read
from pymc_stein.groups.container import Container
from pymc_stein.groups.fingerprints import get_fingerprinted_names
from pymc_stein.groups.labels import to_column_array
from pymc_stein.groups.stored_results import read_scores
from pymc_stein.groups.thinned import get_source_indices, get_source_labels
from pymc_stein.model.front_ends.model_lookup import AnyModel, find_model
from pymc_stein.plots.common.canvas import AesByVisuals, Canvas, Visuals
from pymc_stein.plots.common.elements import Coords, ElementSelection, VarNames, get_max_panels
from pymc_stein.plots.common.thinned import read_thinned_group, resolve_var_names
from pymc_stein.plots.common.visuals import (
    PLAIN_COLOR,
    STEIN_COLOR,
    draw_line,
    draw_markers,
)
from pymc_stein.runtime.slicing import subsample_evenly

VISUALS = ("trace", "thinned", "burn_in", "title", "xlabel")
MAX_VERTICES = 5000  # Per line.
PANEL_SIZE = (4.0, 1.9)


def plot_thinned_trace(
    idata: Container,
    model: AnyModel = None,
    *,
    var_names: VarNames = None,
    filter_vars: read.FilterVars = None,
    group: str = "posterior",
    coords: Coords = None,
    include_warmup: bool = False,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: AesByVisuals | None = None,
    visuals: Visuals | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Draw each chain, with a marker on each thinned draw and the burn-in shaded.

    Parameters
    ----------
    idata
        The result of sampling, after :func:`stein_thin` has written into it.
    model
        For :func:`burn_in`; by default, that of the ``with`` block. With no model and no stored
        scores, burn-in is estimated from the free variables alone, and the legend says so.
    var_names, filter_vars, group, coords
        The elements to plot, as in ArviZ; by default, the free variables. At most 12 are shown,
        or with ``var_names``, ``rcParams["plot.max_subplots"]``: the first of each variable.
    include_warmup
        Show the warm-up, with negative draw labels. It is always shown if it contains a thinned
        draw.
    plot_collection, backend, labeller, aes_by_visuals, **pc_kwargs
        As in ArviZ.
    visuals
        Keyword arguments, or ``False``, for ``trace``, ``thinned``, ``burn_in``, ``title``,
        ``xlabel`` and ``legend``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> _ = pm.stein_thin(idata, model, draws=100)
    >>> plot_thinned_trace(idata, model).viz["thinned"]["mu"].shape
    (4,)
    """
    # By default, only the markers are colored by chain.
    aes_by_visuals = {"trace": (), **(aes_by_visuals or {})}
    canvas = Canvas(VISUALS, plot_collection, backend, visuals, aes_by_visuals)
    model = find_model(model, idata)
    thinned = read_thinned_group(idata, "posterior")
    posterior, warmup_count = read.read_posterior(
        idata, include_warmup or has_thinned_warmup(idata, thinned)
    )
    selection_counts = count_selections(thinned, posterior)
    if group == "posterior":
        draws = posterior
    else:
        draws = read_matching_draws(idata, group, posterior, warmup_count)
    max_panels = get_max_panels(is_explicit=var_names is not None)
    var_names = resolve_var_names(var_names, group, thinned)
    elements = ElementSelection.from_dataset(
        draws[read.list_sampled_names(draws)], var_names, filter_vars, coords
    )
    elements = elements.limit_count(max_panels)

    if model is None and read_scores(idata, posterior, warmup_count) is None:
        free_values = to_column_array(posterior[name] for name in get_fingerprinted_names(thinned))
        burn_in_count = count_burn_in_without_scores(free_values)
        burn_in_label = f"burn-in ({burn_in_count:,} draws, judged without the model)"
    else:
        burn_in_count = burn_in(idata, model, include_warmup=warmup_count > 0)
        burn_in_label = f"burn-in ({burn_in_count:,} draws)"

    traces = elements.displayed.astype(float)
    selection_counts = selection_counts.sel({dim: traces[dim] for dim in read.SAMPLE_DIMS})
    draw_indices = posterior.get_index("draw").get_indexer(traces["draw"].values)
    # The x axis needs numeric draw labels.
    if traces["draw"].dtype.kind not in "iuf":
        traces = traces.assign_coords(draw=draw_indices)
        selection_counts = selection_counts.assign_coords(draw=draw_indices)

    canvas.create_element_panels(traces, PANEL_SIZE, pc_kwargs)
    draw_traces(canvas, traces, selection_counts)
    is_burn_in = draw_indices < burn_in_count
    if is_burn_in.any():
        draw_burn_in(canvas, traces, is_burn_in, burn_in_label)
    canvas.label_element_panels(elements, labeller, "draw")
    return canvas.finalize_figure(elements.format_note())


def has_thinned_warmup(idata: Container, thinned: xr.Dataset) -> bool:
    """Check whether any thinned draw comes from the warm-up, whose draw labels are negative."""
    labels = get_source_labels(thinned, "draw").values
    has_negative_labels = labels.dtype.kind == "i" and labels.min() < 0
    return has_negative_labels and get_source_indices(thinned, read.require_draws(idata)) is None


def count_selections(thinned: xr.Dataset, posterior: xr.Dataset) -> xr.DataArray:
    """Count how often thinning selected each draw of ``posterior``, with dims (chain, draw)."""
    indices = get_source_indices(thinned, posterior)
    name = get_fingerprinted_names(thinned)[0]
    if indices is None or not np.array_equal(
        np.sort(posterior[name].isel(indices), axis=None), np.sort(thinned[name], axis=None)
    ):
        raise SteinError(
            "The chain and draw labels of idata.posterior do not identify the thinned draws of "
            f"{name!r}: they contain duplicates, or changed after thinning. Make the labels "
            "unique, and thin again."
        )
    counts = np.zeros([posterior.sizes[dim] for dim in read.SAMPLE_DIMS], int)
    np.add.at(counts, (indices["chain"].values, indices["draw"].values), 1)
    coords = {dim: posterior[dim].values for dim in read.SAMPLE_DIMS}
    return xr.DataArray(counts, coords, read.SAMPLE_DIMS)


def read_matching_draws(
    idata: Container, group: str, posterior: xr.Dataset, warmup_count: int
) -> xr.Dataset:
    """Read the draws of ``group`` that have the chain and draw labels of ``posterior``.

    ``warmup_count`` is the number of warm-up draws at the start of each chain of ``posterior``.
    """
    draws = read.require_draws(idata, group)
    warmup_draws = read.read_draws(idata, f"warmup_{group}") if warmup_count else None
    if warmup_draws is not None:
        draws = read.prepend_warmup(read.relabel_warmup(warmup_draws), draws)
    matching_draws = read.select_matching_draws(draws, posterior)
    if matching_draws is None:
        raise SteinError(
            f"group={group!r} lacks some of the chains or draws that were thinned. Choose a group "
            "that contains all of them."
        )
    return matching_draws


def draw_traces(canvas: Canvas, traces: xr.Dataset, selection_counts: xr.DataArray) -> None:
    """Draw each chain, and mark the draws whose (chain, draw) ``selection_counts`` are positive."""
    vertex_indices = subsample_evenly(np.arange(traces.sizes["draw"]), MAX_VERTICES)
    canvas.draw_visual(
        "trace",
        draw_line,
        traces.isel(draw=vertex_indices),
        use_aes=True,
        color=PLAIN_COLOR,
        alpha=0.45,
        width=0.5,
    )
    canvas.draw_visual(
        "thinned",
        draw_markers,
        traces.where(selection_counts > 0),
        use_aes=True,
        color=STEIN_COLOR,
        size=canvas.backend.get_marker_size(4.5),
        edgecolor="B2",
        width=0.3,
    )
    counts_by_chain = selection_counts.sum("draw").to_series()
    labels = {chain: f"chain {chain} ({count} kept)" for chain, count in counts_by_chain.items()}
    canvas.add_chain_legend(labels, "dot")


def draw_burn_in(canvas: Canvas, traces: xr.Dataset, is_burn_in: np.ndarray, label: str) -> None:
    """Shade the draws where ``is_burn_in``, of shape (draw,), is true, and limit the y axis."""
    draw_labels = traces["draw"].values[is_burn_in]
    span = canvas.broadcast_limits(traces, draw_labels[0] - 0.5, draw_labels[-1] + 0.5)
    canvas.draw_visual("burn_in", vspan, span, legend=(label, "patch"), color="B2", alpha=0.2)
    # Without limits, a distant initial point would compress the rest of the trace.
    post_burn_in = traces if is_burn_in.all() else traces.isel(draw=~is_burn_in)
    lower = post_burn_in.min(read.SAMPLE_DIMS)
    upper = post_burn_in.max(read.SAMPLE_DIMS)
    margin = upper - lower
    canvas.set_y_limits(
        np.maximum(traces.min(read.SAMPLE_DIMS), lower - margin),
        np.minimum(traces.max(read.SAMPLE_DIMS), upper + margin),
    )
