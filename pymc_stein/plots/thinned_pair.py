"""Pair plot of the thinned draws over all draws."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import xarray_sel_iter
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotMatrix
from arviz_plots.plot_collection import backend_from_object

from pymc_stein.groups.container import Container
from pymc_stein.groups.read import SAMPLE_DIMS, FilterVars, require_draws
from pymc_stein.groups.thinned import get_source_labels
from pymc_stein.plots.common.canvas import AesByVisuals, Canvas, Visuals
from pymc_stein.plots.common.elements import (
    Coords,
    ElementSelection,
    VarNames,
    count_elements,
    get_max_panels,
)
from pymc_stein.plots.common.labels import make_element_labels
from pymc_stein.plots.common.thinned import read_thinned_group, resolve_var_names
from pymc_stein.plots.common.visuals import (
    PLAIN_COLOR,
    STEIN_COLOR,
    fill_under_curve,
)
from pymc_stein.runtime.slicing import subsample_evenly

VISUALS = ("draws", "thinned", "draws_marginal", "thinned_marginal", "xlabel", "ylabel")
MAX_MARKERS = 10_000  # Per panel.
AXIS_LABEL_WIDTH = 16  # In characters.


def plot_thinned_pair(
    idata: Container,
    *,
    var_names: VarNames = None,
    filter_vars: FilterVars = None,
    group: str = "posterior",
    coords: Coords = None,
    plot_collection: PlotMatrix | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: AesByVisuals | None = None,
    visuals: Visuals | None = None,
    **pc_kwargs: Any,
) -> PlotMatrix:
    """Draw a pair plot of the thinned draws over all draws, with marginals on the diagonal.

    Parameters
    ----------
    idata
        The result of sampling, after :func:`stein_thin` has written into it.
    var_names, filter_vars, coords
        The elements to plot, as in ArviZ; by default, the free variables. If they need more panels
        than ``rcParams["plot.max_subplots"]``, the first elements of each variable are shown.
    group
        The group of draws, such as ``"posterior_predictive"``, which must predate the thinning.
    plot_collection, backend, labeller, aes_by_visuals, **pc_kwargs
        As in ArviZ.
    visuals
        Keyword arguments, or ``False``, for ``draws``, ``thinned``, ``draws_marginal``,
        ``thinned_marginal``, ``xlabel``, ``ylabel`` and ``legend``.

    Returns
    -------
    arviz_plots.PlotMatrix
        Its ``data`` has a separate variable for each element, such as ``beta[dose]``.

    Examples
    --------
    >>> _ = pm.stein_thin(idata, model, draws=100)
    >>> plot_thinned_pair(idata).viz["plot"].shape
    (1, 1)
    """
    canvas = Canvas(VISUALS, plot_collection, backend, visuals, aes_by_visuals)
    stored = read_thinned_group(idata, group)
    draws = require_draws(idata, group)
    var_names = resolve_var_names(var_names, group, stored)
    thinned = align_thinned_draws(stored, draws)
    max_elements = np.floor(np.sqrt(get_max_panels()))
    elements = ElementSelection.from_dataset(draws[list(thinned)], var_names, filter_vars, coords)
    elements = elements.limit_count(max_elements)
    draws = elements.displayed

    # Chain and draw labels in coords refer to the original draws, not to the thinned ones.
    coords = coords or {}
    source_masks = [
        get_source_labels(stored, dim).isin(draws[dim].values)
        for dim in SAMPLE_DIMS
        if dim in coords
    ]
    if source_masks:
        thinned = thinned.isel(draw=np.all(source_masks, axis=0))
    element_coords = {dim: value for dim, value in coords.items() if dim not in SAMPLE_DIMS}
    thinned_elements = ElementSelection.from_dataset(
        thinned, var_names, filter_vars, element_coords
    )
    thinned = thinned_elements.limit_count(max_elements).displayed

    labels = make_element_labels(
        elements, labeller, canvas.backend, vertical=True, width=AXIS_LABEL_WIDTH
    )
    if plot_collection is None or not plot_collection.facet_dims:
        draws = split_into_elements(draws)
        thinned = split_into_elements(thinned)
        labels = split_into_elements(labels)
    width = max(4.5, 1.5 * count_elements(draws) + 0.8)
    options = {"facet_dims": ["__variable__"], **pc_kwargs}
    canvas.create_panels(PlotMatrix, draws, (width, width - 0.3), options, sharex="col")

    draw_pairs(canvas, draws, thinned)
    draw_marginals(canvas, draws, thinned)
    canvas.draw_labels("xlabel", labels, method="map_row", index=-1)
    canvas.draw_labels("ylabel", labels, method="map_col", index=0)
    if canvas.owns_collection:
        clear_inner_axes(canvas)
    return canvas.finalize_figure(elements.format_note())


def align_thinned_draws(thinned: xr.Dataset, draws: xr.Dataset) -> xr.Dataset:
    """Give ``thinned`` the dim order and coords of ``draws``, which may have changed since.

    Only the variables that both contain, with the same element shape, are returned.
    """
    thinned_sizes: dict[Hashable, int] = {"chain": 1, "draw": thinned.sizes["draw"]}
    variables = {
        name: thinned[name].variable.transpose(*values.dims)
        for name, values in draws.items()
        if name in thinned
        and values.dims[:2] == SAMPLE_DIMS
        and {**values.sizes, **thinned_sizes} == thinned[name].sizes
    }
    return xr.Dataset(variables, draws[list(variables)].drop_dims(SAMPLE_DIMS).coords)


def split_into_elements(data: xr.Dataset) -> xr.Dataset:
    """Make each element a separate variable, such as ``beta[dose]``.

    The ``PlotMatrix`` of arviz-plots 0.8 cannot pair variables that have different dims.
    """
    make_name = BaseLabeller().make_label_flat
    return xr.Dataset(
        {
            make_name(name, sel, isel): data[name].isel(isel, drop=True)
            for name, sel, isel in xarray_sel_iter(data, skip_dims=set(SAMPLE_DIMS))
        }
    )


def draw_pairs(canvas: Canvas, draws: xr.Dataset, thinned: xr.Dataset) -> None:
    """Draw scatter plots of ``draws`` and ``thinned`` below the diagonal."""
    chain_count = draws.sizes["chain"]
    draw_count = draws.sizes["draw"]
    draw_indices = subsample_evenly(np.arange(draw_count), max(MAX_MARKERS // chain_count, 1))
    canvas.draw_visual(
        "draws",
        draw_scatter,
        draws.isel(draw=draw_indices),
        legend=(f"all {chain_count * draw_count:,} draws", "dot"),
        use_aes=True,
        method="map_lower",
        color=PLAIN_COLOR,
        alpha=0.25,
        size=canvas.backend.get_marker_size(2.5),
        width=0,
    )
    canvas.draw_visual(
        "thinned",
        draw_scatter,
        thinned,
        legend=(f"{thinned.sizes['draw']:,} kept", "dot"),
        method="map_lower",
        color=STEIN_COLOR,
        size=canvas.backend.get_marker_size(3.5 if count_elements(draws) > 3 else 4.5),
        width=0,
    )


def draw_scatter(x: xr.DataArray, y: xr.DataArray, target: Any, **style: Any) -> Any:
    x_values = x.values.ravel().astype(float)
    y_values = y.values.ravel().astype(float)
    return backend_from_object(target).scatter(x_values, y_values, target, **style)


def draw_marginals(canvas: Canvas, draws: xr.Dataset, thinned: xr.Dataset) -> None:
    """Draw histograms of ``draws`` and ``thinned`` on the diagonal, using the same bins."""
    bin_count = int(np.clip(2 * thinned.sizes["draw"] ** 0.5, 8, 40))

    def draw_area(values: xr.DataArray, target: Any, reference: xr.DataArray, **style: Any) -> Any:
        x, y = compute_histogram_outline(values.values, reference.values, bin_count)
        return fill_under_curve(x, y, target, **style)

    def draw_outline(
        values: xr.DataArray, target: Any, reference: xr.DataArray, **style: Any
    ) -> Any:
        x, y = compute_histogram_outline(values.values, reference.values, bin_count)
        return canvas.backend.primitives.line(x, y, target, **style)

    canvas.draw_visual(
        "draws_marginal", draw_area, draws, reference=draws, color=PLAIN_COLOR, alpha=0.4
    )
    canvas.draw_visual(
        "thinned_marginal", draw_outline, thinned, reference=draws, color=STEIN_COLOR, width=1.5
    )


def compute_histogram_outline(
    values: np.ndarray, reference: np.ndarray, bin_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the vertices of a density histogram of ``values``.

    Parameters
    ----------
    values
        The draws to count, of any shape.
    reference
        The draws whose finite range the bins span, of any shape.
    bin_count
        The number of bins. If ``reference`` is integer-valued there may be fewer, so that each bin
        contains the same number of integers.

    Returns
    -------
    x, y : numpy.ndarray
        Each with shape (2 * edge,). The outline starts and ends at zero.
    """
    finite = reference[np.isfinite(reference)].astype(float)
    edges = np.histogram_bin_edges(finite, bin_count)
    if len(finite) and (finite == finite.round()).all():
        bin_width = np.ceil((np.ptp(finite) + 1) / bin_count)
        edges = np.arange(finite.min(), finite.max() + bin_width + 0.5, bin_width) - 0.5
    counts, _ = np.histogram(values.astype(float), edges)
    density = counts / (values.size * np.diff(edges))
    return edges.repeat(2), np.pad(density.repeat(2), 1)


def clear_inner_axes(canvas: Canvas) -> None:
    """Remove the axes above the diagonal, the histograms' y axes and the inner tick labels."""
    primitives = canvas.backend.primitives
    targets = canvas.collection.viz["plot"].values
    for (row, column), target in np.ndenumerate(targets):
        if column > row:
            primitives.remove_axis(target, axis="both")
            continue
        if column == row:
            primitives.ylabel("", target)
            primitives.remove_axis(target, axis="y")
        elif column > 0:
            primitives.set_ticklabel_visibility(target, axis="y", visible=False)
        if row < len(targets) - 1:
            primitives.set_ticklabel_visibility(target, axis="x", visible=False)
