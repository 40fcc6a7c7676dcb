"""Read and write the groups of an InferenceData (PyMC 5) or a DataTree (PyMC 6)."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import xarray as xr

from pymc_stein.errors import SteinError

Container: TypeAlias = Any


def list_groups(idata: Container) -> list[str]:
    """Return the names of the groups of ``idata``."""
    if isinstance(idata, xr.DataTree):
        return list(idata.children)
    # ArviZ 1 has no InferenceData class, so it cannot be imported for an isinstance check.
    if hasattr(idata, "add_groups"):
        return list(idata.groups())
    raise SteinError(
        f"idata is a {type(idata).__name__}, which has no posterior group. Pass the whole "
        "result of pm.sample. For plain arrays, use pymc_stein.core."
    )


def read_group(idata: Container, name: str) -> xr.Dataset | None:
    """Return the group ``name`` as it is stored, or ``None`` if ``idata`` has no such group."""
    if name not in list_groups(idata):
        return None
    group = idata[name]
    return group.to_dataset() if isinstance(group, xr.DataTree) else group


def replace_groups(idata: Container, groups: Mapping[str, xr.Dataset | None]) -> None:
    """Store a deep copy of each of ``groups`` in ``idata``. A value of ``None`` deletes a group."""
    copies = {name: group.copy(deep=True) for name, group in groups.items() if group is not None}
    if isinstance(idata, xr.DataTree):
        unchanged = {name: child for name, child in idata.children.items() if name not in groups}
        idata.children = unchanged | {name: xr.DataTree(group) for name, group in copies.items()}
        return
    for name in groups.keys() & list_groups(idata):
        del idata[name]
    if copies:
        idata.add_groups(copies)


def create_container_like(idata: Container, groups: Mapping[str, xr.Dataset]) -> Container:
    """Create a container with the type and attrs of ``idata`` that holds copies of ``groups``."""
    container = type(idata)()
    container.attrs = dict(idata.attrs)
    replace_groups(container, groups)
    return container
