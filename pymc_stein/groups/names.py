"""Convert names to ones that netCDF4, h5netcdf and Zarr can all store, and back."""

import json
import re
import unicodedata
from collections.abc import Collection, Hashable

import xarray as xr

ORIGINAL_NAMES_ATTR = "original_names"
RESERVED_NAMES = ("statistic", "zarr.json")
MAX_NAME_BYTES = 255  # Zarr names a directory after each variable.
MAX_STEM_LENGTH = 48
# netCDF's rule, without the backslash, which Zarr reads as a path separator.
VALID_NAME = re.compile(r"[\w\x80-\U0010ffff][^/\\\x00-\x1f\x7f]*(?<! )")
SURROGATE = re.compile(r"[\ud800-\udfff]")


def is_storable(name: Hashable) -> bool:
    """Return whether every engine saves ``name`` and reads it back unchanged."""
    return (
        isinstance(name, str)
        and name not in RESERVED_NAMES
        and VALID_NAME.fullmatch(name) is not None
        and SURROGATE.search(name) is None
        and unicodedata.is_normalized("NFC", name)
        and len(name.encode()) <= MAX_NAME_BYTES
    )


def make_unique(name: str, used_names: Collection[Hashable]) -> str:
    """Return ``name``, with the first numeric suffix that keeps it out of ``used_names``."""
    candidate = name
    suffix = 1
    while candidate in used_names:
        suffix += 1
        candidate = f"{name}_{suffix}"
    return candidate


def choose_stored_names(dataset: xr.Dataset) -> dict[Hashable, str]:
    """Map each variable, coord and dim of ``dataset`` that is not storable to a new name."""
    names = list(dict.fromkeys([*dataset.variables, *dataset.dims]))
    stored_names: dict[Hashable, str] = {}
    for name in names:
        if not is_storable(name):
            stem = re.sub(r"\W+", "_", str(name), flags=re.ASCII).strip("_")[:MAX_STEM_LENGTH]
            used_names = {*names, *RESERVED_NAMES, *stored_names.values()}
            stored_names[name] = make_unique(stem or "quantity", used_names)
    return stored_names


def encode_names(dataset: xr.Dataset) -> xr.Dataset:
    """Replace each name of ``dataset`` that is not storable, and record the originals in attrs."""
    stored_names = choose_stored_names(dataset)
    if not stored_names:
        return dataset
    original_names = {stored: str(name) for name, stored in stored_names.items()}
    renamed = dataset.rename(stored_names)
    return renamed.assign_attrs({ORIGINAL_NAMES_ATTR: json.dumps(original_names)})


def decode_names(dataset: xr.Dataset) -> xr.Dataset:
    """Undo ``encode_names``, as strings. A name that is in use keeps its stored form."""
    used_names = {*dataset.variables, *dataset.dims}
    original_names = {}
    for stored, name in json.loads(dataset.attrs.get(ORIGINAL_NAMES_ATTR, "{}")).items():
        if stored in used_names and name not in used_names:
            original_names[stored] = name
            used_names.add(name)
    return dataset.rename(original_names)
