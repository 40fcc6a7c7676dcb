"""Forest plot of the plain and ZVCV estimates, their intervals and the variance reduction."""

import json
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pymc_stein.errors import SteinError
from pymc_stein.groups.container import Container
from pymc_stein.groups.fingerprints import read_current_group
from pymc_stein.groups.names import decode_names
from pymc_stein.groups.read import FilterVars, require_draws
from pymc_stein.pipeline.reporting import read_report
from pymc_stein.plots.common.canvas import AesByVisuals, Canvas, Visuals
from pymc_stein.plots.common.confidence import ConfidenceLevel
from pymc_stein.plots.common.elements import Coords, ElementSelection, VarNames
from pymc_stein.plots.common.labels import make_element_labels
from pymc_stein.plots.common.ticks import compute_log_ticks
from pymc_stein.plots.common.visuals import PLAIN_COLOR, STEIN_COLOR
from pymc_stein.results.datasets import concatenate_values
from pymc_stein.results.estimate import STATISTICS, Estimate, format_with_mcse
from pymc_stein.results.report import log_report

VISUALS = (
    "plain",
    "plain_interval",
    "zvcv",
    "zvcv_interval",
    "reduction",
    "reduction_bar",
    "no_gain",
    "value",
    "xlabel",
)
DEFAULT_MAX_ROWS = 30
MAX_ROWS = 200
ROW_MARGIN = 0.6  # In rows.
ROW_OFFSET = 0.16  # In rows. Separates the plain interval from the ZVCV interval.
COLUMNS = ("value", "estimate", "reduction")
ROW_HEIGHT = 0.28  # In inches.
CHARACTER_WIDTH = 0.085  # In inches.
ROW_LABEL_WIDTH = 70  # In characters.


def plot_zvcv(
    idata: Container | Estimate,
    *,
    var_names: VarNames = None,
    filter_vars: FilterVars = None,
    coords: Coords = None,
    ci_prob: float = 0.95,
    standardize: bool = True,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: AesByVisuals | None = None,
    visuals: Visuals | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Draw the plain and ZVCV estimates with their intervals, and the variance reduction.

    Each element has a row. The first 30 are shown, or with ``var_names``, the first 200.

    Parameters
    ----------
    idata
        The result of sampling, after :func:`zvcv` has written into it; or an :class:`Estimate`.
    var_names, filter_vars, coords
        The quantities to plot, as in ArviZ; by default, all that were estimated, with the
        free variables before the other variables.
    ci_prob
        The confidence level of the intervals, which show Monte Carlo error, not posterior
        uncertainty.
    standardize
        Center each row on its ZVCV estimate and divide by the MCSE of the plain mean, so that
        quantities of any scale can share an axis. With ``False``, use the original units.
    plot_collection, backend, labeller, aes_by_visuals, **pc_kwargs
        As in ArviZ.
    visuals
        Keyword arguments, or ``False``, for ``plain``, ``plain_interval``, ``zvcv``,
        ``zvcv_interval``, ``reduction``, ``reduction_bar``, ``no_gain``, ``value``, ``xlabel``
        and ``legend``.

    Returns
    -------
    arviz_plots.PlotCollection
        Its panels lie along the dim ``column``: ``value``, ``estimate`` and ``reduction``.

    Examples
    --------
    >>> _ = pm.zvcv(idata, model, fn={"cosine": lambda mu: pm.math.cos(mu)}, var_names="mu")
    >>> plot_zvcv(idata).data["row"].values.tolist()
    ['cosine', 'mu']
    """
    canvas = Canvas(VISUALS, plot_collection, backend, visuals, aes_by_visuals)
    confidence = ConfidenceLevel.from_probability(ci_prob)
    stored = read_estimate_dataset(idata)
    selections = {
        name: ElementSelection.from_dataset(
            decode_names(stored.sel(statistic=name, drop=True)), var_names, filter_vars, coords
        )
        for name in STATISTICS
    }
    max_rows = DEFAULT_MAX_ROWS if var_names is None else MAX_ROWS
    statistics = {
        name: concatenate_values(elements.displayed)[:max_rows]
        for name, elements in selections.items()
    }
    all_labels = concatenate_values(
        make_element_labels(selections["mean"], labeller, canvas.backend, width=ROW_LABEL_WIDTH)
    )
    labels = all_labels[:max_rows]
    formatted_estimates = list(
        map(format_with_mcse, statistics["mean"], statistics["mcse"], statistics["plain_mcse"])
    )
    create_column_panels(canvas, statistics, labels, formatted_estimates, pc_kwargs)

    forest = ForestPlot(canvas, len(labels))
    forest.label_rows(labels.tolist(), formatted_estimates)
    forest.draw_estimates(statistics, confidence, standardize)
    forest.draw_variance_reduction(statistics["variance_reduction"])
    note = f"{confidence.label} intervals of Monte Carlo error"
    if len(all_labels) > max_rows:
        note += f"; the first {max_rows} of {len(all_labels):,} elements"
    return canvas.finalize_figure(note)


def read_estimate_dataset(idata: Container | Estimate) -> xr.Dataset:
    """Read the estimates in the format of ``Estimate.to_dataset``, and log their report."""
    if isinstance(idata, Estimate):
        log_report(str(idata.report))
        return idata.to_dataset()
    stored = read_current_group(idata, "zvcv", require_draws(idata))
    if stored is None:
        raise SteinError(
            "idata has no complete zvcv group that matches its posterior: pm.zvcv did not store "
            "one, or idata was sliced or modified afterward. Call pm.zvcv, or pass its result."
        )
    log_report(read_report(idata, "zvcv"))
    # Zarr does not preserve the variable order: fn first, and then the free variables.
    return stored[json.loads(stored.attrs["group_variables"])]


def create_column_panels(
    canvas: Canvas,
    statistics: Mapping[str, np.ndarray],
    labels: np.ndarray,
    formatted_estimates: list[str],
    pc_kwargs: Mapping[str, Any],
) -> None:
    """Create a panel for each of ``COLUMNS``, in a figure large enough for the text.

    ``labels``, ``formatted_estimates`` and each of the ``statistics`` have one entry per row.
    """
    table = xr.DataArray(
        np.array(list(statistics.values())),
        coords={"statistic": list(statistics), "row": labels},
        dims=["statistic", "row"],
    )
    data = table.expand_dims(column=list(COLUMNS)).to_dataset(name="zvcv")
    lines_by_row = [label.split(canvas.backend.line_break) for label in labels]
    label_width = estimate_text_width(chain.from_iterable(lines_by_row))
    row_height = ROW_HEIGHT * max(0.7 * max(map(len, lines_by_row)), 1)
    column_widths = [max(estimate_text_width(formatted_estimates), 1.4), 3.4, 2.3]
    figure_size = (label_width + sum(column_widths), 0.9 + row_height * max(len(labels), 3))
    options = {"cols": ["column"], **pc_kwargs}
    canvas.create_panels(
        PlotCollection.grid, data, figure_size, options, sharey=True, width_ratios=column_widths
    )


def estimate_text_width(lines: Iterable[str]) -> float:
    """Estimate the width of the longest line in inches, including padding."""
    return 0.3 + CHARACTER_WIDTH * max(map(len, lines))


class ForestPlot:
    """Draws one row per element, from top to bottom, in the panels named by ``COLUMNS``.

    In its methods, ``name`` is the name of a visual and ``offset`` is a vertical shift in rows.

    Attributes
    ----------
    y
        The y coordinate of each row, with shape (row,).
    y_limits
        The lower and upper limits of the y axis.
    """

    def __init__(self, canvas: Canvas, row_count: int) -> None:
        self.canvas = canvas
        self.primitives = canvas.backend.primitives
        self.y = -np.arange(row_count, dtype=float)
        self.y_limits = (self.y[-1] - ROW_MARGIN, ROW_MARGIN)

    def get_target(self, column: str) -> Any:
        return self.canvas.collection.get_target("zvcv", {"column": column})

    def draw_primitive(
        self, name: str, column: str, primitive: Any, *arrays: Any, **options: Any
    ) -> None:
        """Call ``primitive(*arrays, target, **style)`` once, on the panel ``column``."""

        def draw_arrays(_: xr.DataArray, target: Any, **style: Any) -> Any:
            return primitive(*arrays, target, **style)

        # Mapping over a scalar gives one call for all rows.
        placeholder = xr.Dataset({"zvcv": 0})
        self.canvas.draw_visual(
            name, draw_arrays, placeholder, coords={"column": column}, **options
        )

    def draw_markers(
        self, name: str, column: str, x: np.ndarray, color: str, offset: float = 0, **options: Any
    ) -> None:
        """Draw a marker in each row, at ``x`` of shape (row,)."""
        size = self.canvas.backend.get_marker_size(5)
        style = {"color": color, "size": size, "width": 0, **options}
        self.draw_primitive(name, column, self.primitives.scatter, x, self.y + offset, **style)

    def draw_segments(
        self,
        name: str,
        column: str,
        start: np.ndarray,
        end: np.ndarray,
        color: str,
        offset: float = 0,
    ) -> None:
        """Draw a horizontal segment in each row, from ``start`` to ``end`` of shape (row,)."""
        # All the segments form one line, with NaNs as separators.
        x = np.column_stack([start, end, np.full_like(start, np.nan)]).ravel()
        x = np.where(np.isfinite(x), x, np.nan)
        y = (self.y + offset).repeat(3)
        self.draw_primitive(name, column, self.primitives.line, x, y, color=color, width=1.8)

    def label_rows(self, labels: list[str], formatted_estimates: list[str]) -> None:
        """Write each row's label and estimate in the first panel, and set up the y axes."""

        def draw_text(target: Any, **style: Any) -> None:
            for y, text in zip(self.y, formatted_estimates, strict=True):
                self.primitives.text(0, y, text, target, **style)

        text_style = self.canvas.backend.text_style
        self.draw_primitive("value", "value", draw_text, color="B1", **text_style)
        value_target = self.get_target("value")
        self.primitives.yticks(self.y.tolist(), labels, value_target)
        self.primitives.xlim((-1, 1), value_target)
        self.primitives.xticks([], [], value_target)
        self.canvas.label_axis("xlabel", "ZVCV ± MCSE", value_target)
        for column in COLUMNS:
            target = self.get_target(column)
            self.primitives.ylim(self.y_limits, target)
            if column != "value":
                self.primitives.set_ticklabel_visibility(target, axis="y", visible=False)

    def draw_estimates(
        self, statistics: Mapping[str, np.ndarray], confidence: ConfidenceLevel, standardize: bool
    ) -> None:
        """Draw both estimates and their intervals, from ``STATISTICS`` of shape (row,)."""
        mean = statistics["mean"]
        plain_mcse = statistics["plain_mcse"]
        if standardize:
            center = mean
            scale = np.where((plain_mcse > 0) & (plain_mcse < np.inf), plain_mcse, 1)
            xlabel = "distance from ZVCV, in plain MCSEs"
        else:
            center = np.zeros_like(mean)
            scale = np.ones_like(mean)
            xlabel = "estimate"
        for name, label, color, offset, value, mcse in (
            ("plain", "plain mean", PLAIN_COLOR, ROW_OFFSET, statistics["plain_mean"], plain_mcse),
            ("zvcv", "ZVCV", STEIN_COLOR, -ROW_OFFSET, mean, statistics["mcse"]),
        ):
            x = (value - center) / scale
            half_width = confidence.critical_value * mcse / scale
            self.draw_segments(
                f"{name}_interval", "estimate", x - half_width, x + half_width, color, offset
            )
            self.draw_markers(name, "estimate", x, color, offset, legend=(label, "dot"))
        self.canvas.label_axis("xlabel", xlabel, self.get_target("estimate"))

    def draw_variance_reduction(self, reduction: np.ndarray) -> None:
        """Draw bars from 1 to ``reduction``, of shape (row,), on a logarithmic axis.

        The infinite reduction of an exact estimate is clipped to the end of the axis.
        """
        finite = reduction[np.isfinite(reduction) & (reduction > 0)]
        x_limits = np.array([finite.min(initial=1), finite.max(initial=10)])
        x = np.clip(reduction, *x_limits)
        self.draw_segments("reduction_bar", "reduction", np.ones_like(x), x, STEIN_COLOR)
        self.draw_markers("reduction", "reduction", x, STEIN_COLOR)
        y = np.array(self.y_limits)
        self.draw_primitive(
            "no_gain", "reduction", self.primitives.line, np.ones(2), y, color="B2", width=0.8
        )
        target = self.get_target("reduction")
        self.canvas.set_log_axis(target, "x", compute_log_ticks(x_limits, 4), "×")
        self.canvas.label_axis("xlabel", "variance reduction", target)
