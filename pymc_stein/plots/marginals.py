"""Plot of each marginal density or CDF, over the histogram or ECDF of the draws."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pymc_stein.core.marginals.curves import estimate_curves
from pymc_stein.errors import require_one_of
from pymc_stein.groups.container import Container
from pymc_stein.groups.labels import columns_to_dataset
from pymc_stein.groups.read import FilterVars
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.model.quantities.fn import QuantityFunction
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.marginals import MarginalEstimator
from pymc_stein.pipeline.quantities.request import QuantityRequest
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.plots.common.canvas import AesByVisuals, Canvas, Visuals
from pymc_stein.plots.common.confidence import ConfidenceLevel
from pymc_stein.plots.common.elements import (
    Coords,
    ElementSelection,
    VarNames,
    get_max_panels,
)
from pymc_stein.plots.common.visuals import (
    PLAIN_COLOR,
    STEIN_COLOR,
    fill_under_curve,
)
from pymc_stein.results.datasets import concatenate_values
from pymc_stein.results.report import log_report
from pymc_stein.runtime.progress import show_progress

Kind = Literal["density", "cdf"]
VISUALS = ("draws", "estimate", "band", "title", "xlabel", "ylabel")
PANEL_SIZE = (3.6, 2.2)


class BinnedCurve(NamedTuple):
    """The marginal of one element. The fields are in the order that ``estimate_curves`` returns.

    Attributes
    ----------
    left, right
        The bin edges, with shape (bin,).
    estimate, mcse
        The control variate estimate of the density or CDF and its MCSE, with shape (bin,).
    plain
        The estimate without control variates, with shape (bin,).
    """

    left: np.ndarray
    right: np.ndarray
    estimate: np.ndarray
    mcse: np.ndarray
    plain: np.ndarray

    @classmethod
    def from_data_array(cls, values: xr.DataArray) -> Self:
        """Unpack the fields along ``chain``, omitting the bins along ``draw`` that have a NaN."""
        return cls(*values.dropna("draw").transpose("chain", "draw").values)

    def get_x_values(self, is_cdf: bool) -> np.ndarray:
        """Return the right edges for a CDF, or the bin centers for a density."""
        return self.right if is_cdf else (self.left + self.right) / 2


@show_progress
def plot_marginals(
    idata: Container,
    model: AnyModel = None,
    fn: QuantityFunction | Mapping[str, QuantityFunction] | None = None,
    *,
    var_names: VarNames = None,
    filter_vars: FilterVars = None,
    coords: Coords = None,
    kind: Kind = "density",
    ci_prob: float = 0.95,
    progressbar: bool = True,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: AesByVisuals | None = None,
    visuals: Visuals | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Draw the control variate estimate of each marginal and its error, over the plain estimate.

    Parameters
    ----------
    idata, model, fn, var_names, filter_vars, progressbar
        As in :func:`zvcv`. At most 12 elements are shown, or with ``var_names`` or ``fn``,
        ``rcParams["plot.max_subplots"]``: the first elements of each quantity.
    coords
        The elements to plot, as in ArviZ.
    kind
        The mean ``"density"`` in each bin, or the ``"cdf"`` at each bin's right edge.
    ci_prob
        The pointwise confidence level of the band, which shows the Monte Carlo error.
    plot_collection, backend, labeller, aes_by_visuals, **pc_kwargs
        As in ArviZ.
    visuals
        Keyword arguments, or ``False``, for ``draws``, ``estimate``, ``band``, ``title``,
        ``xlabel``, ``ylabel`` and ``legend``.

    Returns
    -------
    arviz_plots.PlotCollection
        In its ``data``, the dim ``draw`` indexes the bins, and the dim ``chain`` has the labels
        ``left`` and ``right`` (the bin edges), ``estimate``, ``mcse`` and ``plain``.

    Examples
    --------
    >>> density = plot_marginals(idata, model).data["mu"].sel(chain="estimate")
    >>> round(density.max().item(), 1)
    0.4
    """
    canvas = Canvas(VISUALS, plot_collection, backend, visuals, aes_by_visuals)
    confidence = ConfidenceLevel.from_probability(ci_prob)
    require_one_of("kind", kind, Kind)
    is_cdf = kind == "cdf"
    context = PosteriorContext.from_arguments(idata, model)
    request = QuantityRequest.from_arguments(context, fn, var_names, filter_vars)
    marginals = MarginalEstimator(ScoredPosterior.from_context(context), request)
    element_count = sum(values.size for values in marginals.template.values())
    all_indices = columns_to_dataset(marginals.template, np.arange(element_count))
    is_explicit = var_names is not None or fn is not None
    free_names = () if is_explicit else marginals.scored.metadata.free_names
    elements = ElementSelection.from_dataset(all_indices, None, None, coords)
    elements = elements.limit_count(get_max_panels(is_explicit=is_explicit), free_names=free_names)

    indices = concatenate_values(elements.displayed)
    curves = estimate_curves(marginals.build_samples(indices), indices, is_cdf)
    curves[..., marginals.quantities.is_undefined[indices]] = np.nan
    data = build_curve_dataset(elements.displayed, curves)
    log_report(str(marginals.build_report("Marginals of", np.zeros(element_count))))

    canvas.create_element_panels(data, PANEL_SIZE, pc_kwargs, has_chains=False)
    draw_curves(canvas, data, is_cdf, confidence)
    canvas.label_element_panels(elements, labeller, "value", "probability" if is_cdf else "density")
    return canvas.finalize_figure(elements.format_note())


def build_curve_dataset(template: xr.Dataset, curves: np.ndarray) -> xr.Dataset:
    """Label ``curves``, of shape (field, bin, element), with the variables of ``template``.

    The field and bin dims are named "chain" and "draw", which arviz-plots does not facet over.
    """
    fields = [
        xr.concat([columns_to_dataset(template, row) for row in field], "draw", data_vars="all")
        for field in curves
    ]
    data = xr.concat(fields, "chain", data_vars="all")
    return data.assign_coords(chain=list(BinnedCurve._fields), draw=np.arange(curves.shape[1]))


def draw_curves(
    canvas: Canvas, data: xr.Dataset, is_cdf: bool, confidence: ConfidenceLevel
) -> None:
    """Draw the plain estimate, the error band and the estimate, from ``build_curve_dataset``."""
    primitives = canvas.backend.primitives

    def draw_plain(values: xr.DataArray, target: Any, **style: Any) -> Any:
        curve = BinnedCurve.from_data_array(values)
        if is_cdf:
            return fill_under_curve(curve.right, curve.plain, target, **style)
        edges = np.column_stack([curve.left, curve.right]).ravel()
        return fill_under_curve(edges, curve.plain.repeat(2), target, **style)

    def draw_band(values: xr.DataArray, target: Any, **style: Any) -> Any:
        curve = BinnedCurve.from_data_array(values)
        half_width = confidence.critical_value * curve.mcse
        lower = (curve.estimate - half_width).clip(0)
        upper = curve.estimate + half_width
        return primitives.fill_between_y(curve.get_x_values(is_cdf), lower, upper, target, **style)

    def draw_estimate(values: xr.DataArray, target: Any, **style: Any) -> Any:
        curve = BinnedCurve.from_data_array(values)
        return primitives.line(curve.get_x_values(is_cdf), curve.estimate, target, **style)

    band_label = f"{confidence.label} Monte Carlo error"
    canvas.draw_visual(
        "draws", draw_plain, data, legend=("draws", "patch"), color=PLAIN_COLOR, alpha=0.4
    )
    canvas.draw_visual(
        "band", draw_band, data, legend=(band_label, "patch"), color=STEIN_COLOR, alpha=0.3
    )
    canvas.draw_visual(
        "estimate", draw_estimate, data, legend=("ZVCV", "line"), color=STEIN_COLOR, width=1.5
    )
