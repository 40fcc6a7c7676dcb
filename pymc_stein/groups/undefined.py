"""Handle elements that are NaN or infinite at some draw, and so have no posterior mean."""

from collections.abc import Iterable, Iterator

import numpy as np
import xarray as xr

from pymc_stein.groups.labels import columns_to_dataset

# Unlike zero, a constant 1 is not mistaken for an event that occurs at no draw.
PLACEHOLDER = 1


def find_undefined(variables: Iterable[xr.DataArray]) -> np.ndarray:
    """Flag the non-finite elements of (chain, draw, ...) ``variables``, as (element,)."""
    masks = [~np.isfinite(variable.values).all(axis=(0, 1)) for variable in variables]
    return np.concatenate([np.ravel(mask) for mask in masks])


def fill_undefined(variable: xr.DataArray) -> xr.DataArray:
    """Make each non-finite element of a (chain, draw, ...) ``variable`` a constant, in a copy.

    The estimators then run on the other elements, and the caller masks the results.
    """
    is_undefined = find_undefined([variable]).reshape(variable.shape[2:])
    if not is_undefined.any():
        return variable
    return variable.copy(data=np.where(is_undefined, PLACEHOLDER, variable.values))


def describe_undefined(template: xr.Dataset, is_undefined: np.ndarray) -> Iterator[str]:
    """Yield a report line for each quantity of ``template`` with an element in ``is_undefined``."""
    for name, mask in columns_to_dataset(template, is_undefined).items():
        undefined_count = int(mask.sum())
        if not undefined_count:
            continue
        subject = repr(name)
        if undefined_count < mask.size:
            subject += f", in {undefined_count:,} of {mask.size:,} elements,"
        yield f"{subject} is NaN or infinite at some draws, and has no estimate there."
