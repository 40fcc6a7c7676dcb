"""Conversion of a dataset to a flat array."""

import numpy as np
import xarray as xr


def concatenate_values(data: xr.Dataset) -> np.ndarray:
    """Flatten the variables of ``data`` and concatenate them, in order."""
    return np.concatenate([values.values.ravel() for values in data.values()])
