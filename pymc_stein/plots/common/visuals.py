"""Default colors, and drawing functions for ``PlotCollection.map``."""

from typing import Any

import numpy as np
import xarray as xr
from arviz_plots.plot_collection import backend_from_object

# ArviZ's color aliases, which follow the user's style.
STEIN_COLOR = "C0"
PLAIN_COLOR = "B3"


def draw_line(values: xr.DataArray, target: Any, **style: Any) -> Any:
    """Draw one-dimensional ``values`` as a line against their coordinate."""
    (dim,) = values.dims
    return backend_from_object(target).line(values[dim].values, values.values, target, **style)


def draw_markers(values: xr.DataArray, target: Any, **style: Any) -> Any:
    """Draw one-dimensional ``values`` as markers against their coordinate, skipping NaNs."""
    (dim,) = values.dims
    values = values.dropna(dim)
    return backend_from_object(target).scatter(values[dim].values, values.values, target, **style)


def fill_under_curve(x: np.ndarray, y: np.ndarray, target: Any, **style: Any) -> Any:
    """Fill the area between zero and the curve ``(x, y)``."""
    return backend_from_object(target).fill_between_y(x, np.zeros_like(y), y, target, **style)
