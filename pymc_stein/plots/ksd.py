"""Plot of the largest errors and the kernel Stein discrepancy against the thinned sample size."""

from collections.abc import Sequence
from typing import Any

import xarray as xr
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection

from pymc_stein.core.kernel.base_kernel import Kernel
from pymc_stein.core.kernel.preconditioner import Preconditioner
from pymc_stein.core.thinning.thin import Method, ThinningRequest
from pymc_stein.groups.container import Container
from pymc_stein.groups.read import FilterVars, select_names
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.ksd_curve import compute_ksd_curve, validate_sizes
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.plots.common.canvas import AesByVisuals, Canvas, Visuals
from pymc_stein.plots.common.elements import VarNames
from pymc_stein.plots.common.ticks import compute_log_ticks
from pymc_stein.plots.common.visuals import (
    PLAIN_COLOR,
    STEIN_COLOR,
    draw_line,
    draw_markers,
)
from pymc_stein.results.report import log_report
from pymc_stein.runtime.progress import show_progress

VISUALS = ("thinned", "thinned_marker", "strided", "strided_marker", "xlabel", "ylabel")
AXIS_LABELS = {
    "mean_error": "largest error in a mean (sds)",
    "sd_error": "largest error in an sd (sds)",
    "ksd": "kernel Stein discrepancy",
}
MAX_X_TICKS = 8
MAX_Y_TICKS = 7


@show_progress
def plot_ksd(
    idata: Container,
    model: AnyModel = None,
    draws: Sequence[int] | None = None,
    *,
    method: Method = "balanced",
    kernel: Kernel = "imq",
    preconditioner: Preconditioner = "whiten",
    var_names: VarNames = None,
    filter_vars: FilterVars = None,
    include_warmup: bool = False,
    progressbar: bool = True,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: AesByVisuals | None = None,
    visuals: Visuals | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Draw the largest errors and :func:`ksd` against the number of thinned draws.

    Thinning is repeated for each size. The errors are those that :func:`stein_thin` reports, in
    posterior standard deviations. The horizontal distance to the curve of every k-th draw shows
    how many evenly spaced draws are needed for the same accuracy.

    Parameters
    ----------
    idata
        The result of sampling.
    model
        The model that was sampled; by default, that of the ``with`` block. Not needed after
        :func:`compute_scores`.
    draws
        The numbers of thinned draws; by default 10, 20, 50, 100, 200 and 500, up to the number
        of draws available.
    method, kernel, preconditioner, var_names, filter_vars, include_warmup, progressbar
        As in :func:`stein_thin`.
    plot_collection, backend, labeller, aes_by_visuals, **pc_kwargs
        As in ArviZ.
    visuals
        Keyword arguments, or ``False``, for ``thinned``, ``thinned_marker``, ``strided``,
        ``strided_marker``, ``xlabel``, ``ylabel`` and ``legend``.

    Returns
    -------
    arviz_plots.PlotCollection
        Its ``data`` contains ``mean_error``, ``sd_error`` and ``ksd``, along the dims
        ``selection`` and ``draws``.

    Examples
    --------
    >>> ksd = plot_ksd(idata, model, draws=[20, 100]).data["ksd"]
    >>> bool((ksd.sel(selection="thinned") < ksd.sel(selection="strided")).all())
    True
    """
    canvas = Canvas(VISUALS, plot_collection, backend, visuals, aes_by_visuals)
    context = PosteriorContext.from_arguments(idata, model, include_warmup=include_warmup)
    thinned_counts = validate_sizes(draws, context.sample_count)
    thinning = ThinningRequest.from_arguments(method, thinned_counts[-1], kernel, preconditioner)
    thinning.check_method_arguments("balanced", var_names=var_names)
    names = None if var_names is None else select_names(context.draws, var_names, filter_vars)
    scored = ScoredPosterior.from_context(context)
    curves, screening = compute_ksd_curve(scored, thinning, names, thinned_counts)
    log_report(str(scored.build_report("Thinning of", screening)))

    options = {"cols": ["__variable__"], **pc_kwargs}
    figure_size = (3.5 * len(curves), 3.2)
    canvas.create_panels(PlotCollection.wrap, curves, figure_size, options, spacing=0.8)
    metrics = [name for name in AXIS_LABELS if name in curves and name in canvas.collection.data]
    draw_error_curves(canvas, curves[metrics], method)
    for metric in metrics:
        format_axes(canvas, metric, curves[metric], labeller)
    return canvas.finalize_figure()


def draw_error_curves(canvas: Canvas, curves: xr.Dataset, method: Method) -> None:
    """Draw the strided and thinned curves of variables with dims (selection, draws)."""
    marker_size = canvas.backend.get_marker_size(5)
    for name, label, color in (
        ("strided", "every k-th draw", PLAIN_COLOR),
        ("thinned", f"Stein thinning ({method})", STEIN_COLOR),
    ):
        values = curves.sel(selection=name, drop=True)
        canvas.draw_visual(name, draw_line, values, legend=(label, "line"), color=color, width=1.8)
        canvas.draw_visual(
            f"{name}_marker", draw_markers, values, color=color, size=marker_size, width=0
        )


def format_axes(canvas: Canvas, metric: str, values: xr.DataArray, labeller: Any) -> None:
    """Give the panel of ``metric`` labeled logarithmic axes that span ``values``."""
    target = canvas.collection.get_target(metric, {})
    x_ticks = values["draws"].values
    if len(x_ticks) >= MAX_X_TICKS:
        x_ticks = compute_log_ticks(x_ticks, MAX_X_TICKS)
    canvas.set_log_axis(target, "x", x_ticks)
    canvas.set_log_axis(target, "y", compute_log_ticks(values.values, MAX_Y_TICKS))
    label = (labeller or BaseLabeller()).make_label_flat(metric, {}, {})
    canvas.label_axis("xlabel", "draws kept", target)
    canvas.label_axis("ylabel", AXIS_LABELS.get(label, label), target)
