"""Wrapped and escaped labels for the elements that a figure displays."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr
from arviz_base.labels import BaseLabeller

from pymc_stein.plots.common.backends import PlotBackend
from pymc_stein.plots.common.elements import ElementSelection, get_element_dims

TITLE_WIDTH = 32  # In characters.


def make_element_labels(
    elements: ElementSelection,
    labeller: Any,
    backend: PlotBackend,
    *,
    vertical: bool = False,
    width: int = TITLE_WIDTH,
) -> xr.Dataset:
    """Make a label for each displayed element, with the names from the data escaped.

    Parameters
    ----------
    elements
        The elements to label.
    labeller
        An ArviZ labeller, or ``None``. A labeller's output is not wrapped, and any markup that it
        adds, such as TeX, is preserved.
    backend
        The adapter that escapes the text.
    vertical
        Whether to put the variable name and the coordinate values on separate lines.
    width
        The maximum number of characters per line, if ``labeller`` is ``None``.

    Returns
    -------
    xarray.Dataset
        Strings, with the variables and dims of ``elements.displayed`` except chain and draw.
    """
    has_custom_labeller = labeller is not None
    labeller = labeller or BaseLabeller()
    make_label = labeller.make_label_vert if vertical else labeller.make_label_flat
    labels_by_name = {}
    for name, values in elements.displayed.items():
        coords = {dim: values.get_index(dim) for dim in get_element_dims(values)}
        selected_coords = {dim: elements.selected.get_index(dim) for dim in coords}
        labels = np.empty([len(coord) for coord in coords.values()], dtype=object)
        for index in np.ndindex(labels.shape):
            sel = {dim: coords[dim][i] for dim, i in zip(coords, index, strict=True)}
            isel = {dim: selected_coords[dim].get_loc(value) for dim, value in sel.items()}
            label = make_label(name, sel, isel)
            if has_custom_labeller:
                labels[index] = escape_substrings(label, [name, *sel, *sel.values()], backend)
            else:
                lines = map(backend.escape_text, wrap_label(label, width))
                labels[index] = backend.line_break.join(lines)
        labels_by_name[name] = xr.DataArray(labels, coords=coords, dims=list(coords))
    return xr.Dataset(labels_by_name)


def wrap_label(label: str, width: int) -> list[str]:
    """Split ``label`` into lines of at most ``width`` characters, at separators if possible.

    ``textwrap`` does not break at the underscores and brackets in a variable's name.
    """
    line = rf".{{1,{width}}}"
    return re.findall(rf"(?m){line}(?:$|(?<=[_ |:])|(?=\[))|{line}", label)


def escape_substrings(label: str, substrings: Iterable[Any], backend: PlotBackend) -> str:
    """Escape each occurrence of ``substrings`` in ``label``, and leave the rest unchanged."""
    longest_first = sorted(map(str, substrings), key=len, reverse=True)
    pattern = "|".join(map(re.escape, longest_first))
    return re.sub(pattern, lambda match: backend.escape_text(match[0]), label)
