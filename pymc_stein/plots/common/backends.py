"""Backend features that arviz-plots lacks: text escaping, log axes and figure-level legends."""

import html
import re
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from arviz_plots import PlotCollection

from pymc_stein.errors import SteinError

LegendSymbol = Literal["dot", "line", "patch"]
DOTS_PER_INCH = 100
# Thousands of vector markers per panel make a PDF too slow to open.
MAX_VECTOR_MARKERS = 1000


class LegendEntry(NamedTuple):
    """One item of a legend. ``color`` may be an ArviZ alias, such as ``"C0"``."""

    label: str
    symbol: LegendSymbol
    color: Any
    alpha: float = 1.0


class PlotBackend:
    """Adapter for the backend ``"none"``, which only records what is drawn, and the base class.

    Attributes
    ----------
    name
        The backend's name in arviz-plots.
    line_break
        The string that separates the lines of a label.
    text_style
        Keyword arguments that match the size of text in a panel to that of the tick labels.
    """

    name = "none"
    line_break = "\n"
    text_style: ClassVar[dict[str, Any]] = {}

    @property
    def primitives(self) -> ModuleType:
        """The arviz-plots module with this backend's drawing functions."""
        return import_module(f"arviz_plots.backend.{self.name}")

    def escape_text(self, text: str) -> str:
        """Escape the characters that the plotting library would interpret as markup."""
        return text

    def make_figure_kwargs(self, width: float, height: float, spacing: float) -> dict[str, Any]:
        """Make the ``figure_kwargs`` for a figure size and a spacing between panels.

        All three lengths are in inches, at the default font size.
        """
        return {"figsize": (width * DOTS_PER_INCH, height * DOTS_PER_INCH), "figsize_units": "dots"}

    def get_marker_size(self, diameter: float) -> float:
        """Convert a marker diameter in points to the backend's ``size`` argument."""
        return diameter**2

    def set_log_scale(self, target: Any, axis: str) -> None:
        """Make the ``"x"`` or ``"y"`` axis of the panel ``target`` logarithmic."""
        target.append({"function": f"{axis}scale", "scale": "log"})

    def finalize_figure(
        self, collection: PlotCollection, width_ratios: Sequence[float] | None
    ) -> None:
        """Adjust the layout and styling of a figure that this package created."""

    def add_legend(
        self, collection: PlotCollection, entries: Sequence[LegendEntry], note: str
    ) -> Any:
        """Add a legend below the figure, with ``note`` as its title, and return it.

        The legend of arviz-plots shows only lines, and only for dims mapped to an aesthetic.
        """
        return {"entries": list(entries), "note": note}

    def resolve_color(self, color: Any) -> Any:
        """Resolve ArviZ's color aliases, such as ``"C0"`` and ``"B2"``."""
        return self.primitives.core.expand_aesthetic_aliases(lambda color: color)(color=color)


class MatplotlibBackend(PlotBackend):
    """Adapter for Matplotlib."""

    name = "matplotlib"

    def escape_text(self, text: str) -> str:
        return text.replace("$", r"\$")

    def make_figure_kwargs(self, width: float, height: float, spacing: float) -> dict[str, Any]:
        scale = self.get_font_scale()
        figsize = (width * scale, height * scale)
        return {"figsize": figsize, "figsize_units": "inches", "layout": "constrained"}

    def get_marker_size(self, diameter: float) -> float:
        return (diameter * self.get_font_scale()) ** 2

    def get_font_scale(self) -> float:
        """Return the label font size relative to 10 points. ArviZ's styles set it to 1.5."""
        from matplotlib import font_manager, rcParams

        font = font_manager.FontProperties(size=rcParams["axes.labelsize"])
        return font.get_size_in_points() / 10

    def set_log_scale(self, target: Any, axis: str) -> None:
        target.set(**{f"{axis}scale": "log"})
        getattr(target, f"{axis}axis").minorticks_off()

    def finalize_figure(
        self, collection: PlotCollection, width_ratios: Sequence[float] | None
    ) -> None:
        figure = collection.get_viz("figure")
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
            if axes.get_xscale() == "linear" and len(axes.get_xticks()) > 6:
                axes.locator_params(axis="x", nbins=5)
            for markers in axes.collections:
                markers.set_rasterized(len(markers.get_offsets()) > MAX_VECTOR_MARKERS)
        figure.align_labels()

    def add_legend(
        self, collection: PlotCollection, entries: Sequence[LegendEntry], note: str
    ) -> Any:
        from matplotlib.lines import Line2D

        symbol_styles: dict[str, dict[str, Any]] = {
            "dot": {"marker": "o", "linestyle": "none", "markeredgewidth": 0},
            "line": {"linewidth": 2},
            "patch": {"linewidth": 8, "solid_capstyle": "butt"},
        }
        handles = [
            Line2D([], [], color=self.resolve_color(color), alpha=alpha, **symbol_styles[symbol])
            for _, symbol, color, alpha in entries
        ]
        figure = collection.get_viz("figure")
        labels = [entry.label for entry in entries]
        # Use the largest number of columns that fits the figure's width.
        for column_count in range(max(len(entries), 1), 0, -1):
            legend = figure.legend(
                handles, labels, title=note, loc="outside lower center", ncols=column_count
            )
            legend.set_frame_on(False)
            if column_count == 1 or legend.get_window_extent().width < figure.bbox.width:
                break
            legend.remove()
        return legend


class PlotlyBackend(PlotBackend):
    """Adapter for Plotly."""

    name = "plotly"
    line_break = "<br>"

    def escape_text(self, text: str) -> str:
        return html.escape(text, quote=False).replace("$", "&#36;")

    def make_figure_kwargs(self, width: float, height: float, spacing: float) -> dict[str, Any]:
        relative_spacing = {"plot_hspace": spacing / width, "vertical_spacing": spacing / height}
        return super().make_figure_kwargs(width, height + 0.4, spacing) | relative_spacing

    def get_marker_size(self, diameter: float) -> float:
        return (1.4 * diameter) ** 2

    def set_log_scale(self, target: Any, axis: str) -> None:
        getattr(target, f"update_{axis}axes")(type="log")

    def finalize_figure(
        self, collection: PlotCollection, width_ratios: Sequence[float] | None
    ) -> None:
        figure = collection.get_viz("figure")
        figure.update_layout(margin={"l": 20, "r": 20, "t": 40, "b": 20})
        figure.update_xaxes(automargin=True, zeroline=False)
        figure.update_yaxes(automargin=True, zeroline=False)

    def add_legend(
        self, collection: PlotCollection, entries: Sequence[LegendEntry], note: str
    ) -> Any:
        figure = collection.get_viz("figure")
        for label, symbol, color, alpha in entries:
            figure.add_scatter(
                x=[None],
                y=[None],
                name=label,
                mode="markers" if symbol == "dot" else "lines",
                marker_color=self.resolve_color(color),
                line_width=10 if symbol == "patch" else 2,
                opacity=alpha,
            )
        layout = {"orientation": "h", "x": 0.5, "xanchor": "center", "y": 0, "yref": "container"}
        title = {"text": note, "side": "top center"}
        figure.update_layout(
            showlegend=True, legend={**layout, "title": title, "traceorder": "normal"}
        )
        return figure.layout.legend


class BokehBackend(PlotBackend):
    """Adapter for Bokeh."""

    name = "bokeh"
    text_style: ClassVar[dict[str, Any]] = {"size": "11px"}

    def escape_text(self, text: str) -> str:
        # Bokeh has no escape sequence for TeX delimiters, so a zero-width space splits them.
        return re.sub(r"\$(?=\$)|\\(?=[(\[])", "\\g<0>\u200b", text)

    def get_marker_size(self, diameter: float) -> float:
        return 1.4 * diameter

    def set_log_scale(self, target: Any, axis: str) -> None:
        from bokeh.models import LogScale

        setattr(target, f"{axis}_scale", LogScale())

    def finalize_figure(
        self, collection: PlotCollection, width_ratios: Sequence[float] | None
    ) -> None:
        cells = collection.get_viz("figure").children
        widths = [panel.width for panel, row, _ in cells if row == 0]
        # arviz-plots assigns each ratio to the wrong column, and lets labels shrink a panel.
        if width_ratios:
            widths = list(sum(widths) * np.divide(width_ratios, sum(width_ratios)))
        for panel, _, column in cells:
            panel.update(
                frame_width=int(0.85 * widths[column]), frame_height=int(0.8 * panel.height)
            )
            if not panel.renderers:
                # Bokeh logs a warning for each panel without a renderer.
                panel.scatter([], [])
            panel.update(outline_line_color=None)
            panel.grid.visible = False
            panel.axis.axis_label_text_font_style = "normal"
            panel.axis.minor_tick_line_color = None
            panel.xaxis.ticker.desired_num_ticks = 3 + panel.frame_width // 200

    def add_legend(
        self, collection: PlotCollection, entries: Sequence[LegendEntry], note: str
    ) -> Any:
        from bokeh.layouts import column
        from bokeh.models import Div

        # Use a Div, because a Bokeh Legend belongs to one panel and would shrink it.
        glyphs = {"dot": "●", "line": "━", "patch": "█"}
        items = []
        for label, symbol, color, alpha in entries:
            style = f"color:{self.resolve_color(color)};opacity:{alpha}"
            escaped_label = html.escape(label).replace(" ", "&nbsp;")
            items.append(f'<span style="{style}">{glyphs[symbol]}</span>&nbsp;{escaped_label}')
        text = f"<center>{html.escape(note)}<br>{' &emsp; '.join(items)}</center>"
        legend = Div(text=text, disable_math=True, align="center")
        collection.viz["figure"] = np.array(column(collection.get_viz("figure"), legend))
        return legend


BACKENDS = {
    backend.name: backend
    for backend in (PlotBackend(), MatplotlibBackend(), PlotlyBackend(), BokehBackend())
}


def find_backend(name: str) -> PlotBackend:
    """Return the adapter for a backend, or raise if it is unknown or not installed."""
    if name not in BACKENDS:
        raise SteinError(f"backend={name!r} is unknown. Use one of {', '.join(BACKENDS)}.")
    try:
        _ = BACKENDS[name].primitives
    except ImportError as error:
        raise SteinError(
            f"backend={name!r} needs {error.name}, which cannot be imported. Install "
            f"'arviz-plots[{name}]', or use another backend."
        ) from error
    return BACKENDS[name]
