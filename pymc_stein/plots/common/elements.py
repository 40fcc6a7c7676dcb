"""Selection of the scalar elements of the variables that a figure displays."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from math import prod
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base import rcParams
from arviz_plots.plots.utils import process_group_variables_coords

from pymc_stein.errors import SteinError
from pymc_stein.groups.read import SAMPLE_DIMS, FilterVars
from pymc_stein.results.datasets import concatenate_values

VarNames: TypeAlias = str | Sequence[str] | None
Coords: TypeAlias = Mapping[str, Any] | None

DEFAULT_MAX_PANELS = 12
MAX_CANDIDATES = 1000


class Element(NamedTuple):
    """A variable's name, and an index along each of its dims other than chain and draw."""

    name: Hashable
    indices: tuple[int, ...]


@dataclass(frozen=True)
class ElementSelection:
    """The elements that the user selected, and the subset that fits in the figure.

    Attributes
    ----------
    selected
        The data after applying ``var_names``, ``filter_vars`` and ``coords``.
    displayed
        The subset of ``selected`` that remains after :meth:`limit_count`.
    """

    selected: xr.Dataset
    displayed: xr.Dataset

    @classmethod
    def from_dataset(
        cls, data: xr.Dataset, var_names: VarNames, filter_vars: FilterVars, coords: Coords
    ) -> Self:
        """Apply ArviZ's selection arguments to the numeric variables of ``data``."""
        data = data[[name for name, values in data.items() if values.dtype.kind in "biuf"]]
        arguments = f"var_names={var_names!r}, filter_vars={filter_vars!r} and coords={coords!r}"
        try:
            names = list(process_group_variables_coords(data, None, var_names, filter_vars, None))
            # Indexing with a list preserves the dim, and therefore its label.
            indexers = {
                dim: [labels] if pd.api.types.is_scalar(labels) else labels
                for dim, labels in (coords or {}).items()
            }
            selected = data.sel(indexers)[names]
        except (KeyError, ValueError, re.error) as error:
            raise SteinError(
                f"{arguments} do not match the plotted data ({error}). Its variables are "
                f"{', '.join(map(str, data))}; its dims are "
                f"{', '.join(map(str, data.dims)) or 'none'}."
            ) from error
        selected = selected[[name for name, values in selected.items() if values.size]]
        if not selected.data_vars:
            raise SteinError(f"{arguments} select no elements. Select more, or omit them.")
        selected = normalize_coords(selected)
        return cls(selected, selected)

    def limit_count(
        self, max_count: float, priority: xr.Dataset | None = None, free_names: Sequence[str] = ()
    ) -> Self:
        """Limit the number of displayed elements.

        Variables share their dims, so displaying ``a[i]`` also displays ``b[i]`` if both are
        displayed and have that dim.

        Parameters
        ----------
        max_count
            The maximum number of elements, which may be infinite.
        priority
            One value per element; the highest are displayed. By default, the first elements of
            each variable are.
        free_names
            Variables whose elements take precedence over all others.
        """
        if count_elements(self.selected) <= max_count:
            return self
        leading_names = [name for name in self.selected if name in free_names]
        other_names = [name for name in self.selected if name not in free_names]
        candidates = chain.from_iterable(
            interleave_elements(self.selected[names])
            if priority is None
            else sort_by_priority(priority[names])
            for names in (leading_names, other_names)
            if names
        )

        dims_by_name: dict[Hashable, list[Hashable]] = {}
        indices_by_dim: dict[Hashable, set[int]] = {}
        for name, indices in islice(candidates, MAX_CANDIDATES):
            trial_dims = dims_by_name | {name: get_element_dims(self.selected[name])}
            trial_indices = indices_by_dim | {
                dim: indices_by_dim.get(dim, set()) | {index}
                for dim, index in zip(trial_dims[name], indices, strict=True)
            }
            trial_count = sum(
                prod(len(trial_indices[dim]) for dim in dims) for dims in trial_dims.values()
            )
            if trial_count <= max_count:
                dims_by_name = trial_dims
                indices_by_dim = trial_indices

        displayed_names = [name for name in leading_names + other_names if name in dims_by_name]
        indexers = {dim: sorted(indices) for dim, indices in indices_by_dim.items()}
        return replace(self, displayed=self.selected[displayed_names].isel(indexers))

    def format_note(self, suffix: str = "") -> str:
        """Format the number of displayed elements, or return ``""`` if none is omitted."""
        displayed_count = count_elements(self.displayed)
        selected_count = count_elements(self.selected)
        if displayed_count == selected_count:
            return ""
        return f"{displayed_count} of {selected_count:,} elements{suffix}"


def get_max_panels(*, is_explicit: bool = True) -> float:
    """Return ArviZ's panel limit, or a lower one if the user did not select variables."""
    limit = rcParams["plot.max_subplots"] or np.inf
    return limit if is_explicit else min(limit, DEFAULT_MAX_PANELS)


def normalize_coords(data: xr.Dataset) -> xr.Dataset:
    """Give each element dim unique integer or string labels, since arviz-plots selects by label."""
    data = data.reset_coords(drop=True)
    for dim in data.dims:
        index = data.get_index(dim)
        if dim not in SAMPLE_DIMS and index.inferred_type not in ("integer", "string"):
            if isinstance(index, pd.MultiIndex):
                index = index.to_flat_index()
            index = index.astype(str) if index.dtype.kind == "M" else index.map(str)
        if not index.is_unique:
            index = pd.RangeIndex(len(index))
        coord_names = [name for name, coord in data.coords.items() if dim in coord.dims]
        data = data.drop_vars(coord_names).assign_coords({dim: np.asarray(index)})
    return data


def get_element_dims(values: xr.DataArray) -> list[Hashable]:
    """Return the dims of ``values`` other than chain and draw."""
    return [dim for dim in values.dims if dim not in SAMPLE_DIMS]


def get_element_shape(values: xr.DataArray) -> tuple[int, ...]:
    return tuple(values.sizes[dim] for dim in get_element_dims(values))


def count_elements(data: xr.Dataset) -> int:
    return sum(prod(get_element_shape(values)) for values in data.values())


def iterate_elements(name: Hashable, values: xr.DataArray) -> Iterator[Element]:
    return (Element(name, indices) for indices in np.ndindex(get_element_shape(values)))


def interleave_elements(data: xr.Dataset) -> Iterator[Element]:
    """Yield the first element of every variable, then the second of each, and so on."""
    iterators = [iterate_elements(name, values) for name, values in data.items()]
    elements = chain.from_iterable(zip_longest(*iterators))
    return (element for element in elements if element is not None)


def sort_by_priority(priority: xr.Dataset) -> Iterator[Element]:
    """Yield the elements of ``priority`` in descending order of their values."""
    elements = [
        element for name, values in priority.items() for element in iterate_elements(name, values)
    ]
    order = np.argsort(-concatenate_values(priority), kind="stable")
    return (elements[index] for index in order)
