"""Unstack draws whose ``chain`` and ``draw`` labels share a dim, as from ``az.extract``."""

from collections.abc import Hashable
from typing import TypeVar

import numpy as np
import pandas as pd
import xarray as xr

XarrayT = TypeVar("XarrayT", xr.Dataset, xr.DataArray)
POOLED_CHAIN = "pooled"


def find_stacked_dim(draws: xr.Dataset | xr.DataArray) -> Hashable | None:
    """Return the dim, other than ``draw``, along which the ``draw`` labels lie, if there is one."""
    if "draw" in draws.dims or "draw" not in draws.coords or draws["draw"].ndim != 1:
        return None
    return draws["draw"].dims[0]


def unstack_draws(draws: XarrayT, dim: Hashable) -> XarrayT:
    """Replace the stacked ``dim`` by ``draw`` and, if it has that level, ``chain``.

    Labels that do not fill a (chain, draw) grid exactly once give one pooled chain.
    """
    if dim not in draws.indexes or not isinstance(draws.indexes[dim], pd.MultiIndex):
        levels = [
            name for name in ("chain", "draw") if dim in getattr(draws.coords.get(name), "dims", ())
        ]
        if levels == ["draw"]:
            return draws.swap_dims({dim: "draw"})
        draws = draws.drop_vars([dim], errors="ignore").set_xindex(levels)
    index = draws.indexes[dim].remove_unused_levels()
    is_grid = index.is_unique and len(index) == np.prod(index.levshape)
    if is_grid or set(index.names) != {"chain", "draw"}:
        return draws.unstack([dim])
    return pool_chains(draws, dim)


def pool_chains(draws: XarrayT, dim: Hashable) -> XarrayT:
    """Join the chains along the stacked ``dim`` into one, whose draws are labeled ``chain:draw``.

    The order of sampling is restored, so that an ESS sees the autocorrelation and any repeats.
    """
    ordered = draws.isel({dim: np.lexsort([draws["draw"].values, draws["chain"].values])})
    pairs = zip(ordered["chain"].values, ordered["draw"].values, strict=True)
    labels = np.array([f"{chain}:{draw}" for chain, draw in pairs], dtype=object)
    pooled = ordered.drop_vars([dim, "chain", "draw"]).rename({dim: "draw"})
    chain_labels = np.array([POOLED_CHAIN], dtype=object)
    return pooled.assign_coords(draw=labels).expand_dims(chain=chain_labels)


def is_pooled(draws: xr.Dataset | xr.DataArray) -> bool:
    """Return whether ``draws`` came from ``pool_chains``."""
    return list(draws.get_index("chain")) == [POOLED_CHAIN]


def pool_like(group: XarrayT, posterior: xr.Dataset) -> XarrayT:
    """Pool the chains of a (chain, draw, ...) ``group`` if those of ``posterior`` are pooled."""
    if not is_pooled(posterior) or is_pooled(group):
        return group
    stacked = group.stack(__sample__=["chain", "draw"])
    return pool_chains(stacked, "__sample__").transpose("chain", "draw", ...)
