"""Panel creation and drawing, controlled by the ArviZ keyword arguments of every plot."""

from collections.abc import Callable, Collection, Mapping, Sequence
from math import ceil
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from arviz_base import rcParams
from arviz_plots import PlotCollection
from arviz_plots.plot_collection import process_facet_dims

from pymc_stein.errors import SteinError
from pymc_stein.groups.read import SAMPLE_DIMS
from pymc_stein.plots.common.backends import LegendEntry, LegendSymbol, find_backend
from pymc_stein.plots.common.elements import ElementSelection
from pymc_stein.plots.common.labels import make_element_labels
from pymc_stein.plots.common.ticks import format_tick
from pymc_stein.results.datasets import concatenate_values

Visuals: TypeAlias = Mapping[str, Mapping[str, Any] | bool]
AesByVisuals: TypeAlias = Mapping[str, Sequence[str]]

LEGEND_HEIGHT = 0.7  # In inches.
MIN_FIGURE_WIDTH = 7  # In inches, for a figure with one panel per element.
MAX_LEGEND_CHAINS = 10


class Canvas:
    """A ``PlotCollection``, together with the user's options for its visuals.

    Parameters
    ----------
    visual_names
        The names of the plot's visuals, other than ``"legend"``.
    collection
        The user's ``plot_collection``. If ``None``, :meth:`create_panels` creates one.
    backend, visuals, aes_by_visuals
        The plot's arguments of the same names.

    Attributes
    ----------
    owns_collection
        Whether this canvas creates the collection. The user's own keeps its layout and y limits.
    legend_entries
        The entries collected so far, which :meth:`finalize_figure` draws.
    """

    def __init__(
        self,
        visual_names: Collection[str],
        collection: PlotCollection | None,
        backend: str | None,
        visuals: Visuals | None,
        aes_by_visuals: AesByVisuals | None,
    ) -> None:
        self.visuals = dict(visuals or {})
        self.aes_by_visuals = dict(aes_by_visuals or {})
        valid_names = [*visual_names, "legend"]
        unknown_names = sorted({*self.visuals, *self.aes_by_visuals}.difference(valid_names))
        if unknown_names:
            raise SteinError(
                f"This plot has no visual {unknown_names[0]!r}. The valid keys of visuals and "
                f"aes_by_visuals are: {', '.join(valid_names)}."
            )
        self.owns_collection = collection is None
        if collection is not None:
            if backend not in (None, collection.backend):
                raise SteinError(
                    f"backend={backend!r}, but plot_collection uses the backend "
                    f"{collection.backend!r}. Omit backend."
                )
            self.collection = collection
            backend = collection.backend
        self.backend = find_backend(backend or rcParams["plot.backend"])
        self.legend_entries: list[LegendEntry] = []

    def create_panels(
        self,
        constructor: Callable[..., PlotCollection],
        data: xr.Dataset,
        figure_size: tuple[float, float],
        pc_kwargs: Mapping[str, Any],
        spacing: float = 0.2,
        **figure_kwargs: Any,
    ) -> None:
        """Create the collection, unless the user passed one.

        Parameters
        ----------
        constructor
            ``PlotCollection.wrap``, ``PlotCollection.grid`` or ``PlotMatrix``.
        data
            The dataset to facet.
        figure_size
            The width and height in inches, excluding the legend.
        pc_kwargs
            Keyword arguments for ``constructor``.
        spacing
            The distance between panels, in inches.
        **figure_kwargs
            Defaults, which ``pc_kwargs["figure_kwargs"]`` overrides.
        """
        if not self.owns_collection:
            return
        width, height = figure_size
        overrides = pc_kwargs.get("figure_kwargs", {})
        figure_kwargs |= self.backend.make_figure_kwargs(width, height + LEGEND_HEIGHT, spacing)
        if "figsize" in overrides:
            del figure_kwargs["figsize_units"]
        figure_kwargs |= overrides
        self.width_ratios = figure_kwargs.get("width_ratios")
        options = {**pc_kwargs, "figure_kwargs": figure_kwargs}
        self.collection = constructor(data, backend=self.backend.name, **options)

    def create_element_panels(
        self,
        data: xr.Dataset,
        panel_size: tuple[float, float],
        pc_kwargs: Mapping[str, Any],
        has_chains: bool = True,
    ) -> None:
        """Create one panel for each element of ``data``.

        Parameters
        ----------
        data
            Variables with dims (chain, draw, ...).
        panel_size
            The width and height of each panel, in inches.
        pc_kwargs
            Keyword arguments for ``PlotCollection.wrap``.
        has_chains
            Whether to overlay the chains, each in its own color, on a shared x axis.
        """
        element_facets = ["__variable__", *(dim for dim in data.dims if dim not in SAMPLE_DIMS)]
        options = {"cols": element_facets, **pc_kwargs}
        chain_aes = {"color": ["chain"], "overlay": ["chain"]} if has_chains else {}
        options["aes"] = chain_aes | pc_kwargs.get("aes", {})
        if self.owns_collection:
            facets = options["cols"]
        else:
            facets = ["__variable__", *self.collection.facet_dims]
        missing_facets = [dim for dim in element_facets if dim not in facets]
        if missing_facets:
            raise SteinError(
                "This plot needs a panel for each element, but is not faceted by "
                f"{missing_facets[0]!r}. Add that dim to cols."
            )

        panel_count = int(process_facet_dims(data, options["cols"])[0])
        column_count = min(options.get("col_wrap") or choose_column_count(panel_count), panel_count)
        options["col_wrap"] = column_count
        panel_width, panel_height = panel_size
        width = max(panel_width * column_count, MIN_FIGURE_WIDTH)
        height = panel_height * ceil(panel_count / column_count) + 0.4
        self.create_panels(
            PlotCollection.wrap, data, (width, height), options, spacing=0.55, sharex=has_chains
        )
        if has_chains and "overlay" not in self.collection.aes_set:
            overlay = self.collection.generate_aes_dt({"overlay": ["chain"]}, data)["overlay"]
            self.collection.update_aes_from_dataset("overlay", overlay.dataset)

    def resolve_style(self, name: str, **defaults: Any) -> dict[str, Any] | None:
        """Merge ``visuals[name]`` into ``defaults``, or return ``None`` if it is disabled."""
        overrides = self.visuals.get(name, True)
        if overrides is False:
            return None
        if overrides is True:
            return defaults
        return defaults | dict(overrides)

    def draw_visual(
        self,
        name: str,
        draw_function: Callable[..., Any],
        data: xr.Dataset,
        *,
        legend: tuple[str, LegendSymbol] | None = None,
        use_aes: bool = False,
        method: str = "map",
        **defaults: Any,
    ) -> None:
        """Draw a visual on every panel, unless the user disabled it.

        Parameters
        ----------
        name
            The visual's key in ``visuals`` and in the collection's ``viz``.
        draw_function
            Called as ``draw_function(values, target, **style)`` for each subset of ``data``.
        data
            The values to draw.
        legend
            The label and symbol of a legend entry, which is added if the visual has one color.
        use_aes
            Whether the visual follows all of the collection's aesthetic mappings by default.
        method
            The name of the collection's method that iterates over the panels.
        **defaults
            Keyword arguments for ``method``, which ``visuals[name]`` overrides.
        """
        available_aes = self.collection.aes_set
        active_aes = set(self.aes_by_visuals.get(name, available_aes if use_aes else ()))
        if use_aes:
            active_aes.add("overlay")
        active_aes &= available_aes
        defaults = {key: value for key, value in defaults.items() if key not in active_aes}
        style = self.resolve_style(name, **defaults)
        if style is None:
            return
        map_panels = getattr(self.collection, method)
        map_panels(draw_function, name, data=data, ignore_aes=available_aes - active_aes, **style)
        if legend and "color" in style:
            label, symbol = legend
            alpha = style.get("alpha", 1.0) if symbol == "patch" else 1.0
            self.legend_entries.append(LegendEntry(label, symbol, style["color"], alpha))

    def draw_labels(self, name: str, labels: xr.Dataset, **options: Any) -> None:
        """Set the ``"title"``, ``"xlabel"`` or ``"ylabel"`` of each panel from ``labels``."""

        def draw_label(label: xr.DataArray, target: Any, **style: Any) -> Any:
            return getattr(self.backend.primitives, name)(label.item(), target, **style)

        if "chain" in self.collection.facet_dims:
            chains = self.collection.data["chain"]
            suffixes = [self.backend.escape_text(f", chain {chain}") for chain in chains.values]
            labels = labels + chains.copy(data=np.array(suffixes, dtype=object))
        self.draw_visual(name, draw_label, labels, **options)

    def label_axis(self, name: str, text: str, target: Any) -> None:
        """Set the ``"xlabel"`` or ``"ylabel"`` of one panel, unless the user disabled it."""
        style = self.resolve_style(name, text=text)
        if style is not None:
            getattr(self.backend.primitives, name)(style.pop("text"), target, **style)

    def get_panels(self) -> dict[tuple[int, int], Any]:
        """Return the panels, keyed by (row, column)."""

        def flatten_node(key: str) -> np.ndarray:
            node = self.collection.viz[key]
            if isinstance(node, xr.DataTree):
                return concatenate_values(node.dataset)
            return node.values.ravel()

        indices = zip(flatten_node("row_index"), flatten_node("col_index"), strict=True)
        return dict(zip(indices, flatten_node("plot"), strict=True))

    def label_element_panels(
        self, elements: ElementSelection, labeller: Any, xlabel: str, ylabel: str = ""
    ) -> None:
        """Title each panel with its element, and label the bottom and left axes of the grid."""
        self.draw_labels("title", make_element_labels(elements, labeller, self.backend))
        panels = self.get_panels()
        for (row, column), target in panels.items():
            if (row + 1, column) not in panels:
                self.label_axis("xlabel", xlabel, target)
                self.backend.primitives.set_ticklabel_visibility(target, axis="x", visible=True)
            if ylabel and column == 0:
                self.label_axis("ylabel", ylabel, target)

    def add_chain_legend(self, labels: Mapping[Any, str], symbol: LegendSymbol) -> None:
        """Prepend a legend entry for each chain in ``labels``, if color is mapped to chains."""
        if "color" not in self.collection.aes_set or len(labels) > MAX_LEGEND_CHAINS:
            return
        colors = self.collection.aes["color"].get("mapping")
        if colors is not None and colors.dims == ("chain",):
            self.legend_entries[:0] = [
                LegendEntry(self.backend.escape_text(label), symbol, colors.sel(chain=chain).item())
                for chain, label in labels.items()
            ]

    def broadcast_limits(self, draws: xr.Dataset, lower: float, upper: float) -> xr.Dataset:
        """Repeat the limits of an ``hspan`` or ``vspan`` for every panel of ``draws``."""
        unfaceted_dims = set(SAMPLE_DIMS) - self.collection.facet_dims
        template = draws.isel(dict.fromkeys(unfaceted_dims, 0), drop=True)
        return xr.zeros_like(template) + xr.DataArray([lower, upper], dims="__limit__")

    def set_y_limits(self, lower: Any, upper: Any) -> None:
        """Set the y limits, plus a 5% margin, from two Datasets with one value per element."""
        if not self.owns_collection:
            return

        def set_panel_limits(panel_limits: xr.DataArray, target: Any) -> None:
            if np.isfinite(panel_limits).all():
                self.backend.primitives.ylim(tuple(panel_limits.values.tolist()), target)

        margin = (upper - lower).where(upper > lower, 1) / 20
        limits = xr.concat([lower - margin, upper + margin], "__limit__", data_vars="all")
        if "chain" in self.collection.facet_dims:
            limits = limits.expand_dims(chain=self.collection.data["chain"].values)
        self.collection.map(
            set_panel_limits, data=limits, ignore_aes=self.collection.aes_set, store_artist=False
        )

    def set_log_axis(self, target: Any, axis: str, ticks: np.ndarray, suffix: str = "") -> None:
        """Make the ``"x"`` or ``"y"`` axis logarithmic, with ``suffix`` after each tick label."""
        self.backend.set_log_scale(target, axis)
        labels = [format_tick(tick) + suffix for tick in ticks]
        getattr(self.backend.primitives, f"{axis}ticks")(ticks.tolist(), labels, target)

    def finalize_figure(self, note: str = "") -> PlotCollection:
        """Adjust the layout, draw the legend with the title ``note``, and return the collection."""
        if self.owns_collection:
            self.backend.finalize_figure(self.collection, self.width_ratios)
        if self.resolve_style("legend") is not None and (self.legend_entries or note):
            legend = np.empty((), dtype=object)
            legend[()] = self.backend.add_legend(self.collection, self.legend_entries, note)
            self.collection.viz["legend/key"] = xr.DataArray(legend)
        return self.collection


def choose_column_count(panel_count: int) -> int:
    if panel_count < 4:
        return 1
    return 2 if panel_count < 9 else 3
