"""Read groups of draws in the standard layout: dims (chain, draw, ...), sorted by label."""

import re
from collections.abc import Hashable, Iterable
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr

from pymc_stein.errors import SteinError, require_one_of
from pymc_stein.groups.chunked import is_chunked, load_dataset, load_if_small
from pymc_stein.groups.container import Container, list_groups, read_group
from pymc_stein.groups.stacked import (
    XarrayT,
    find_stacked_dim,
    is_pooled,
    pool_like,
    unstack_draws,
)

FilterVars = Literal["like", "regex", None]
SAMPLE_DIMS = ("chain", "draw")
MAX_CONCATENATED_RUNS = 8


def to_standard_layout(draws: XarrayT) -> XarrayT | None:
    """Undo any stacking, transposing or reordering of ``draws``; ``None`` without a draw dim."""
    # JAX samplers store JAX arrays, which xarray cannot index freely.
    draws = draws if is_chunked(draws) else draws.as_numpy()
    if (stacked_dim := find_stacked_dim(draws)) is not None:
        draws = unstack_draws(draws, stacked_dim)
    if "draw" not in draws.dims:
        return None
    if "chain" not in draws.dims:
        draws = draws.expand_dims("chain")
    for dim in SAMPLE_DIMS:
        labels = draws.get_index(dim)
        if dim not in draws.coords:
            draws = draws.assign_coords({dim: labels.to_numpy()})
        elif is_reordered(labels):
            draws = draws.sortby(dim)
    return draws.transpose(*SAMPLE_DIMS, ...)


def is_reordered(labels: pd.Index) -> bool:
    """Return whether sorting by these chain or draw ``labels`` restores the order of sampling."""
    if labels.dtype.kind not in "iuf" or labels.is_monotonic_increasing:
        return False
    # Labels repeat in concatenated runs, where few steps descend, and in a resample, where half do.
    descent_count = int(np.count_nonzero(labels[1:] < labels[:-1]))
    return labels.is_unique or descent_count > max(len(labels) / 4, MAX_CONCATENATED_RUNS)


def restack_like(values: xr.DataArray, idata: Container) -> xr.DataArray:
    """Arrange (chain, draw) ``values`` along the stacked dim of the posterior, if it has one."""
    posterior = read_group(idata, "posterior")
    dim = None if posterior is None else find_stacked_dim(posterior)
    if posterior is None or dim is None:
        return values
    template = posterior["draw"]
    indices = to_standard_layout(template.copy(data=np.arange(template.size)).rename("position"))
    assert indices is not None
    restacked = np.empty(template.size, values.dtype)
    restacked[indices.values] = values.values
    return xr.DataArray(restacked, template.coords, [dim], values.name, values.attrs)


def read_draws(idata: Container, name: str) -> xr.Dataset | None:
    """Read the group ``name`` in the standard layout; ``None`` if it is missing or has no draws."""
    group = read_group(idata, name)
    return None if group is None else to_standard_layout(group)


def require_draws(idata: Container, name: str = "posterior", *, lazily: bool = False) -> xr.Dataset:
    """Read the group ``name`` in the standard layout, and raise if it is missing or empty.

    Dask arrays are loaded, unless they are large and ``lazily`` is true.
    """
    if name not in list_groups(idata):
        raise SteinError(
            f"idata has no {name} group (it has: {', '.join(list_groups(idata)) or 'none'}). "
            "Pass the result of pm.sample, or name a group that it has."
        )
    draws = read_draws(idata, name)
    if draws is None or 0 in (draws.sizes["chain"], draws.sizes["draw"]):
        raise SteinError(
            f"idata.{name} has no draws along dims 'chain' and 'draw'. Give its sampling dims "
            "those names, and check that no selection has emptied it."
        )
    return load_if_small(draws) if lazily else load_dataset(draws)


def is_from_bambi(draws: xr.Dataset) -> bool:
    return draws.attrs.get("modeling_interface") == "bambi"


def read_warmup(idata: Container, posterior: xr.Dataset) -> xr.Dataset:
    """Read the warm-up of the chains of ``posterior``, with negative draw labels."""
    if is_pooled(posterior):
        raise SteinError(
            "include_warmup=True, but idata.posterior is a stacked subset of the draws, which "
            "does not continue the warm-up. Pass the whole posterior, or leave include_warmup out."
        )
    warmup = read_draws(idata, "warmup_posterior")
    if warmup is not None:
        warmup = select_matching_draws(warmup, posterior, dims=["chain"])
    if warmup is None or not warmup.sizes["draw"]:
        raise SteinError(
            "include_warmup=True, but idata has no warm-up for the chains of its posterior. "
            "Sample with discard_tuned_samples=False, or leave include_warmup out."
        )
    return relabel_warmup(warmup)


def relabel_warmup(warmup: xr.Dataset) -> xr.Dataset:
    """Label the n draws of ``warmup`` from -n to -1."""
    return warmup.assign_coords(draw=np.arange(-warmup.sizes["draw"], 0))


def prepend_warmup(warmup: xr.Dataset, draws: xr.Dataset) -> xr.Dataset:
    """Concatenate ``warmup`` and ``draws`` along ``draw``, for the variables that both have."""
    common_names = [name for name in draws.data_vars if name in warmup]
    common = draws[common_names]
    indexes = {dim: index for dim, index in common.indexes.items() if dim not in SAMPLE_DIMS}
    concatenated = xr.concat(
        [warmup[common_names].reindex(indexes), common],
        "draw",
        data_vars="minimal",
        coords="minimal",
        compat="override",
        join="exact",
    )
    return concatenated.assign_attrs(draws.attrs)


def read_posterior(
    idata: Container, include_warmup: bool, *, lazily: bool = False
) -> tuple[xr.Dataset, int]:
    """Read the posterior, preceded by its warm-up if ``include_warmup`` is true.

    Returns
    -------
    draws : xarray.Dataset
        With dims (chain, draw, ...). Large Dask arrays stay unloaded if ``lazily`` is true and
        ``include_warmup`` is false.
    warmup_count : int
        The number of warm-up draws at the start of each chain.
    """
    posterior = require_draws(idata, lazily=lazily)
    if not include_warmup:
        return posterior, 0
    warmup = read_warmup(idata, posterior)
    if missing := [name for name in posterior.data_vars if name not in warmup]:
        raise SteinError(
            f"{missing[0]!r} is in idata.posterior but not in idata.warmup_posterior. Compute "
            "it for the warm-up too, drop it, or leave include_warmup out."
        )
    return load_dataset(prepend_warmup(warmup, posterior)), warmup.sizes["draw"]


def select_matching_draws(
    group: XarrayT, posterior: xr.Dataset, dims: Iterable[str] = SAMPLE_DIMS
) -> XarrayT | None:
    """Index ``group`` by the labels of ``posterior`` along ``dims``; ``None`` if it lacks any."""
    group = pool_like(group, posterior)
    for dim in dims:
        available = group.get_index(dim)
        required = posterior.get_index(dim)
        if available.equals(required):
            continue
        if not (available.is_unique and required.isin(available).all()):
            return None
        group = group.sel({dim: required.to_numpy()})
    return group


def count_divergences(idata: Container, posterior: xr.Dataset) -> int:
    """Count the divergences at the draws of ``posterior``, or all of them if labels differ."""
    stats = read_draws(idata, "sample_stats")
    if stats is None or "diverging" not in stats:
        return 0
    matching = select_matching_draws(stats["diverging"], posterior)
    return int((stats["diverging"] if matching is None else matching).sum())


def list_sampled_names(draws: xr.Dataset) -> list[str]:
    """List the numeric variables of ``draws`` that have a value for each chain and draw."""
    return [
        str(name)
        for name, variable in draws.data_vars.items()
        if variable.dims[:2] == SAMPLE_DIMS and variable.dtype.kind in "biuf"
    ]


def select_names(
    draws: xr.Dataset,
    var_names: str | Iterable[str] | None,
    filter_vars: FilterVars = None,
    keyword: str = "var_names",
    description: str = "in idata.posterior",
) -> list[str]:
    """Resolve ``var_names`` to names of variables in ``draws``, with the conventions of ArviZ.

    Parameters
    ----------
    draws : xarray.Dataset
        With dims (chain, draw, ...).
    var_names : str, iterable of str, or None
        ``"~name"`` excludes a variable, and ``None`` selects all.
    filter_vars : {"like", "regex", None}
        Treat each name as a substring, as a regular expression, or literally.
    keyword, description : str
        For error messages: the name of the user's argument, and what a valid entry must be.
    """
    require_one_of("filter_vars", filter_vars, FilterVars)
    available = list_sampled_names(draws)
    if var_names is None:
        return available
    requested = [str(name) for name in ([var_names] if isinstance(var_names, str) else var_names)]

    def find_matches(name: str) -> list[str]:
        patterns = {None: f"^{re.escape(name)}$", "like": re.escape(name), "regex": name}
        try:
            pattern = re.compile(patterns[filter_vars])
        except (re.error, OverflowError) as error:
            raise SteinError(
                f"{keyword} has {name!r}, which is not a valid regular expression ({error}). "
                "Correct it, or pass filter_vars='like'."
            ) from error
        matches = list(filter(pattern.search, available))
        if not matches:
            raise SteinError(
                f"{keyword} has {name!r}, which is not {description}. "
                f"Choose from: {', '.join(available)}."
            )
        return matches

    negated = [name for name in requested if name not in available and name.startswith("~")]
    included = [match for name in requested if name not in negated for match in find_matches(name)]
    excluded = {match for name in negated for match in find_matches(name[1:])}
    selected = [name for name in dict.fromkeys(included or available) if name not in excluded]
    if not requested or not selected:
        raise SteinError(
            f"{keyword} selects no variable: it is {requested!r}. Name at least one, or omit it."
        )
    return selected


def require_finite(name: Hashable, values: np.ndarray) -> None:
    """Raise if ``values``, the draws of the variable ``name``, contain NaN or infinity."""
    nonfinite_count = np.count_nonzero(~np.isfinite(values))
    if nonfinite_count:
        raise SteinError(
            f"{name!r} has {nonfinite_count} NaN or infinite values among its draws. If chains "
            "were padded to one length, truncate them to the shortest; otherwise correct or "
            "exclude the variable or the chain that contains these values."
        )
