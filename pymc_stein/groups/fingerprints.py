"""Write and check the hashes that show that a group is complete and matches the posterior."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import xarray as xr

from pymc_stein.groups.chunked import iterate_blocks
from pymc_stein.groups.container import Container, read_group
from pymc_stein.groups.read import SAMPLE_DIMS, to_standard_layout

FORMAT_VERSION = 1


class HasAttrs(Protocol):
    """A stored group, or a record that holds the attrs of one."""

    @property
    def attrs(self) -> dict[Any, Any]: ...


def compute_fingerprint(draws: xr.Dataset, names: Sequence[str]) -> str:
    """Hash the variables ``names`` of ``draws``, regardless of dtype, byte order and dim order."""
    digest = hashlib.sha256()
    for name in names:
        variable = draws[name]
        dims = sorted(variable.dims, key=lambda dim: (dim not in SAMPLE_DIMS, str(dim)))
        ordered = variable.transpose(*dims)
        digest.update(f"{name}{ordered.shape}".encode())
        for values in iterate_blocks(ordered):
            # Every NaN has the same hash, because a file need not preserve its bit pattern.
            is_nan = np.isnan(values)
            if is_nan.any():
                values = np.where(is_nan, np.nan, values)
            digest.update(values.astype("<f8", copy=False).ravel().data)
    return digest.hexdigest()


def make_fingerprinter(
    posterior: xr.Dataset, names: Sequence[str]
) -> Callable[[xr.Dataset], xr.Dataset]:
    """Make a function that adds fingerprints to a group. ``posterior[names]`` is hashed once."""
    fingerprint = compute_fingerprint(posterior, names)
    return partial(add_fingerprints, names=names, posterior_fingerprint=fingerprint)


def make_fingerprinter_from_scores(scores: HasAttrs) -> Callable[[xr.Dataset], xr.Dataset]:
    """Make a function that adds fingerprints to a group, reusing that stored in ``scores``."""
    return partial(
        add_fingerprints,
        names=get_fingerprinted_names(scores),
        posterior_fingerprint=scores.attrs["posterior_fingerprint"],
    )


def add_fingerprints(
    group: xr.Dataset, names: Sequence[str], posterior_fingerprint: str
) -> xr.Dataset:
    """Add attrs to ``group`` with its own hash, and that of the posterior variables ``names``."""
    numeric_names = [str(name) for name, values in group.items() if values.dtype.kind in "biuf"]
    return group.assign_attrs(
        format_version=FORMAT_VERSION,
        group_variables=json.dumps(numeric_names),
        group_fingerprint=compute_fingerprint(group, numeric_names),
        posterior_variables=json.dumps(list(names)),
        posterior_fingerprint=posterior_fingerprint,
    )


def get_fingerprinted_names(group: HasAttrs) -> list[str]:
    """Return the names of the posterior variables that the fingerprint of ``group`` covers."""
    return json.loads(group.attrs["posterior_variables"])


def read_current_group(idata: Container, name: str, posterior: xr.Dataset) -> xr.Dataset | None:
    """Read the stored group ``name``; ``None`` if it is missing, or it or ``posterior`` changed."""
    group = read_group(idata, name)
    if group is None or group.attrs.get("format_version") != FORMAT_VERSION:
        return None
    # The zvcv group has no draw dim. A group that lost its draw dim fails the hash of its shapes.
    standard_group = to_standard_layout(group)
    if standard_group is not None:
        group = standard_group
    for dataset, prefix in ((group, "group"), (posterior, "posterior")):
        names = json.loads(group.attrs[f"{prefix}_variables"])
        if set(names) - set(dataset):
            return None
        if compute_fingerprint(dataset, names) != group.attrs[f"{prefix}_fingerprint"]:
            return None
    return group
