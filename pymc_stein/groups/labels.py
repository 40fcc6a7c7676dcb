"""Convert labeled quantities to flat columns, and estimates of the columns back to labels."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from pymc_stein.errors import SteinError
from pymc_stein.groups.names import make_unique
from pymc_stein.groups.read import require_finite, select_matching_draws, to_standard_layout
from pymc_stein.runtime.columns import ColumnsView


def make_template(quantities: Mapping[str, xr.DataArray]) -> xr.Dataset:
    """Take one draw of each (chain, draw, ...) quantity, with dims that can share a Dataset."""
    indexes: dict[Hashable, pd.Index] = {}
    arrays = {}
    for name, values in quantities.items():
        array = values.isel(chain=0, draw=0).reset_coords(drop=True).drop_attrs()
        for axis, dim in enumerate(array.dims):
            index = array.get_index(dim)
            # After pm.set_data, one dim can have other labels in fn than in the stored draws.
            has_conflict = not indexes.setdefault(dim, index).equals(index)
            if has_conflict or dim == "statistic" or dim in quantities:
                new_dim = make_unique(f"{name}_dim_{axis}", {*quantities, *indexes, *array.dims})
                indexes[new_dim] = index
                array = array.rename({dim: new_dim})
        arrays[name] = array
    # Equal labels can differ in dtype. Reversing keeps that of stored variables, which come last.
    return xr.Dataset(dict(reversed(arrays.items())))[list(arrays)].drop_encoding()


def columns_to_dataset(template: xr.Dataset, columns: np.ndarray) -> xr.Dataset:
    """Give ``columns``, of shape (element,), the variables, dims and coords of ``template``."""
    parts = np.split(columns, np.cumsum([values.size for values in template.values()])[:-1])
    pairs = zip(template.items(), parts, strict=True)
    return template.copy(data={name: part.reshape(values.shape) for (name, values), part in pairs})


def stack_columns(variables: Iterable[xr.DataArray]) -> ColumnsView:
    """View (chain, draw, ...) ``variables`` as (chain, draw, element); raise if not finite."""
    parts = []
    for variable in variables:
        values = variable.values
        require_finite(variable.name, values)
        parts.append(values.reshape(*variable.shape[:2], -1))
    return ColumnsView(parts)


def to_column_array(variables: Iterable[xr.DataArray]) -> np.ndarray:
    """Concatenate finite ``variables`` into a float array of shape (chain, draw, element)."""
    columns = stack_columns(variables)
    if len(columns.parts) == 1:
        return columns.parts[0].astype(float, copy=False)
    return np.concatenate(columns.parts, axis=-1, dtype=float)


def align_to_draws(name: str, values: xr.DataArray, draws: xr.Dataset) -> xr.DataArray:
    """Select the chains and draws of ``draws`` from ``values``, the user's quantity ``name``."""
    aligned = to_standard_layout(values)
    if aligned is not None:
        aligned = select_matching_draws(aligned, draws)
    if aligned is None or aligned.dtype.kind not in "biuf":
        raise SteinError(
            f"The DataArray {name!r} must have a number for each chain and draw of "
            "idata.posterior, and of the warm-up if that is included, but it has sizes "
            f"{dict(values.sizes)} and dtype {values.dtype}. Compute it from those draws, "
            "keeping their labels."
        )
    return aligned


def make_row_labels(template: xr.Dataset) -> list[str]:
    """Name each element of ``template`` as ``az.summary`` does."""
    return [
        format_label(name, labels)
        for name, values in template.items()
        for labels in product(*(values[dim].values for dim in values.dims))
    ]


def format_label(name: Hashable, labels: Sequence[object]) -> str:
    """Name one element. ArviZ formats the NumPy ``labels``, which differ from those of pandas."""
    return f"{name}[{', '.join(map(format, labels))}]" if labels else str(name)
