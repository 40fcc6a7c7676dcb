"""Plot of Geweke's z-score against the number of initial draws discarded."""

from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from arviz_plots.visuals import hspan

from pymc_stein.api.geweke import compute_geweke, read_chains
from pymc_stein.core.diagnostics.geweke import compute_window_lengths
from pymc_stein.errors import SteinError
from pymc_stein.groups.container import Container
from pymc_stein.groups.read import SAMPLE_DIMS, FilterVars, list_sampled_names
from pymc_stein.groups.stored_results import read_free_names
from pymc_stein.plots.common.canvas import AesByVisuals, Canvas, Visuals
from pymc_stein.plots.common.confidence import ConfidenceLevel
from pymc_stein.plots.common.elements import Coords, ElementSelection, VarNames, get_max_panels
from pymc_stein.plots.common.visuals import PLAIN_COLOR, STEIN_COLOR, draw_line
from pymc_stein.runtime.slicing import subsample_evenly

VISUALS = ("z", "band", "title", "xlabel", "ylabel")
START_INDEX_COUNT = 21  # The number of points on each line.
PANEL_SIZE = (3.6, 1.9)


def plot_geweke(
    idata: Container,
    *,
    var_names: VarNames = None,
    filter_vars: FilterVars = None,
    group: str = "posterior",
    coords: Coords = None,
    first: float = 0.1,
    last: float = 0.5,
    ci_prob: float = 0.95,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: AesByVisuals | None = None,
    visuals: Visuals | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Draw the z-score of :func:`geweke` as up to the first half of each chain is discarded.

    If a line starts far outside the band, the point where it enters shows how many draws to
    discard.

    Parameters
    ----------
    idata
        The result of sampling.
    var_names, filter_vars, group, coords
        The elements to plot, as in ArviZ. At most 12 are shown, or with ``var_names``,
        ``rcParams["plot.max_subplots"]``: those with the largest ``|z|`` on the full chains.
        Constants are omitted, and free variables come first if a stored result names them.
    first, last
        As in :func:`geweke`: the window lengths, as fractions of the remaining draws.
    ci_prob
        The fraction of z-scores that the band contains if the chains are stationary.
    plot_collection, backend, labeller, aes_by_visuals, **pc_kwargs
        As in ArviZ.
    visuals
        Keyword arguments, or ``False``, for ``z``, ``band``, ``title``, ``xlabel``, ``ylabel``
        and ``legend``.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> plot_geweke(idata).data["mu"].sizes["chain"]
    4
    """
    canvas = Canvas(VISUALS, plot_collection, backend, visuals, aes_by_visuals)
    confidence = ConfidenceLevel.from_probability(ci_prob)
    draws = read_chains(idata, group)
    elements = ElementSelection.from_dataset(
        draws[list_sampled_names(draws)], var_names, filter_vars, coords
    )
    varying = drop_constants(elements.selected)
    draw_count = varying.sizes["draw"]
    max_start = draw_count // 2
    # Raises early if the windows are too short once half of the chain is discarded.
    compute_window_lengths(draw_count - max_start, first, last)
    max_abs_z = abs(compute_geweke(varying, first, last)).max("chain")
    free_names = read_free_names(idata) if var_names is None else []
    max_panels = get_max_panels(is_explicit=var_names is not None)
    elements = ElementSelection(varying, varying).limit_count(max_panels, max_abs_z, free_names)

    starts = subsample_evenly(np.arange(max_start + 1), START_INDEX_COUNT)
    z_scores_by_start = [
        compute_geweke(elements.displayed.isel(draw=slice(start, None)), first, last)
        for start in starts
    ]
    # The new dim is named "draw" because arviz-plots does not facet over sample dims.
    z_scores = xr.concat(z_scores_by_start, "draw", data_vars="all").assign_coords(draw=starts)

    canvas.create_element_panels(z_scores, PANEL_SIZE, pc_kwargs)
    draw_z_scores(canvas, z_scores, confidence)
    canvas.label_element_panels(elements, labeller, "draws discarded", "z")
    return canvas.finalize_figure(elements.format_note(", chosen by largest |z|"))


def drop_constants(draws: xr.Dataset) -> xr.Dataset:
    """Remove the elements that have the same value in every draw.

    If only some elements of a variable vary, they are flattened along a dim ``<name>_element``.
    """
    variables = {}
    for name, values in draws.items():
        is_varying = values.max(SAMPLE_DIMS) > values.min(SAMPLE_DIMS)
        if is_varying.all():
            variables[name] = values
        elif is_varying.any():
            labels_by_dim = [map(str, is_varying.get_index(dim)) for dim in is_varying.dims]
            labels = [", ".join(parts) for parts in product(*labels_by_dim)]
            element_dim = f"{name}_element"
            flattened = xr.DataArray(
                values.values.reshape(*values.shape[:2], -1),
                coords={element_dim: labels},
                dims=[*SAMPLE_DIMS, element_dim],
            )
            variables[name] = flattened[..., is_varying.values.ravel()]
    if not variables:
        raise SteinError(
            f"Every selected element of {', '.join(map(repr, draws))} is constant, so it has no "
            "z-score. Set var_names to a variable that is not constant."
        )
    return xr.Dataset(variables, {dim: draws[dim] for dim in SAMPLE_DIMS})


def draw_z_scores(canvas: Canvas, z_scores: xr.Dataset, confidence: ConfidenceLevel) -> None:
    """Draw a line for each chain of ``z_scores``, and the band expected under stationarity."""
    threshold = confidence.critical_value
    canvas.draw_visual("z", draw_line, z_scores, use_aes=True, color=STEIN_COLOR, width=1.3)
    canvas.draw_visual(
        "band",
        hspan,
        canvas.broadcast_limits(z_scores, -threshold, threshold),
        legend=(f"{confidence.label} if stationary", "patch"),
        color=PLAIN_COLOR,
        alpha=0.25,
    )
    canvas.set_y_limits(
        np.minimum(z_scores.min(SAMPLE_DIMS), -1.5 * threshold),
        np.maximum(z_scores.max(SAMPLE_DIMS), 1.5 * threshold),
    )
    canvas.add_chain_legend({chain: f"chain {chain}" for chain in z_scores["chain"].values}, "line")
