"""Build, write and read the groups of a thinned result."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from pymc_stein.errors import SteinError
from pymc_stein.groups import read
from pymc_stein.groups.container import Container, create_container_like, read_group, replace_groups
from pymc_stein.groups.fingerprints import read_current_group
from pymc_stein.groups.stacked import pool_like

# log_likelihood is excluded on purpose, because LOO on selected draws is misleading.
DRAW_GROUPS = ("posterior", "sample_stats", "posterior_predictive", "predictions")
DATA_GROUPS = (
    "observed_data",
    "constant_data",
    "predictions_constant_data",
    # These two are written by pymc-marketing.
    "fit_data",
    "posterior_predictive_constant_data",
)


def select_group_draws(
    idata: Container,
    draws: xr.Dataset,
    warmup_count: int,
    chain_indices: np.ndarray,
    draw_indices: np.ndarray,
) -> dict[str, xr.Dataset]:
    """Extract the selected draws from each group in ``DRAW_GROUPS`` that contains all of them.

    Parameters
    ----------
    idata : InferenceData or DataTree
        The source of the groups other than the posterior.
    draws : xarray.Dataset
        The posterior, preceded by ``warmup_count`` warm-up draws in each chain.
    chain_indices, draw_indices : ndarray of shape (thinned,)
        The indices of the selected draws in ``draws``.

    Returns
    -------
    dict of str to xarray.Dataset
        One chain for each group, with the original labels as ``source_chain`` and ``source_draw``.
    """
    groups = {"posterior": select_draws_as_chain(draws, chain_indices, draw_indices)}
    needs_warmup = bool((draw_indices < warmup_count).any())
    for name in DRAW_GROUPS[1:]:
        group = read_with_warmup(idata, name) if needs_warmup else read.read_draws(idata, name)
        if group is None:
            continue
        group = pool_like(group, draws)
        indices = locate_draws(group, draws, chain_indices, draw_indices)
        if indices is not None:
            groups[name] = select_draws_as_chain(group, *indices)
    source_labels = {
        "chain": draws["chain"].values[chain_indices],
        "draw": draws["draw"].values[draw_indices],
    }
    return {
        name: group.assign_coords(
            {get_source_name(group, dim): ("draw", labels) for dim, labels in source_labels.items()}
        )
        for name, group in groups.items()
    }


def read_with_warmup(idata: Container, name: str) -> xr.Dataset | None:
    """Read the group ``name`` preceded by its warm-up, or return ``None`` if either is missing."""
    group = read.read_draws(idata, name)
    if group is None:
        return None
    warmup = read.read_draws(idata, f"warmup_{name}")
    if warmup is not None:
        warmup = read.select_matching_draws(warmup, group, dims=["chain"])
    return None if warmup is None else read.prepend_warmup(read.relabel_warmup(warmup), group)


def get_source_name(thinned: xr.Dataset, dim: str) -> str:
    """Return the name of the coord with the original ``dim`` labels, avoiding the user's names."""
    name = f"source_{dim}"
    while name in thinned.data_vars or name in thinned.dims:
        name += "_"
    return name


def get_source_labels(thinned: xr.Dataset, dim: str) -> xr.DataArray:
    """Return the original label along ``dim``, "chain" or "draw", of each draw of ``thinned``."""
    return thinned[get_source_name(thinned, dim)]


def is_thinned(draws: xr.Dataset) -> bool:
    return get_source_name(draws, "draw") in draws.coords


def locate_draws(
    group: xr.Dataset, draws: xr.Dataset, chain_indices: np.ndarray, draw_indices: np.ndarray
) -> list[np.ndarray] | None:
    """Convert indices into ``draws`` to the chain and draw indices of those labels in ``group``.

    Return ``None`` if ``group`` lacks one of the labels, or its labels are ambiguous.
    """
    group_indices = []
    for dim, indices in (("chain", chain_indices), ("draw", draw_indices)):
        group_labels = group.get_index(dim)
        labels = draws.get_index(dim)
        if group_labels.equals(labels):
            group_indices.append(indices)
        elif group_labels.is_unique and labels[indices].isin(group_labels).all():
            group_indices.append(group_labels.get_indexer(labels[indices]))
        else:
            return None
    return group_indices


def select_draws_as_chain(
    group: xr.Dataset, chain_indices: np.ndarray, draw_indices: np.ndarray
) -> xr.Dataset:
    """Load the draws of ``group`` at pairs of chain and draw indices, as a single chain."""
    selected = (
        group.drop_vars(["chain", "draw"])
        .isel(chain=xr.Variable("draw", chain_indices), draw=xr.Variable("draw", draw_indices))
        .compute()
    )
    for name, variable in selected.data_vars.items():
        if "draw" in variable.dims:
            selected[name] = variable.expand_dims("chain")
    # The encoding describes chunks and shapes on disk that the selection does not have.
    return selected.assign_coords(chain=[0], draw=np.arange(len(draw_indices))).drop_encoding()


def write_thinned(idata: Container, groups: Mapping[str, xr.Dataset]) -> None:
    """Store ``groups`` as ``thinned_<name>``, and delete any other thinned groups of ``idata``."""
    replace_groups(idata, {f"thinned_{name}": groups.get(name) for name in DRAW_GROUPS})


def read_thinned(idata: Container) -> dict[str, xr.Dataset]:
    """Load the valid ``thinned_<name>`` groups by ``name``; raise without a thinned posterior."""
    posterior = read.require_draws(idata, lazily=True)
    stored = {name: read_current_group(idata, f"thinned_{name}", posterior) for name in DRAW_GROUPS}
    if stored["posterior"] is None:
        raise SteinError(
            "idata has no thinned_posterior group that is complete and matches its posterior: "
            "it was never thinned, or was sliced or changed since. Call pm.stein_thin again."
        )
    return {name: group.compute() for name, group in stored.items() if group is not None}


def build_thinned_container(idata: Container, groups: Mapping[str, xr.Dataset]) -> Container:
    """Build a container with the thinned ``groups`` and the data groups of ``idata``.

    Without the data groups, PyMC treats every ``pm.Data`` as changed since sampling.
    """
    data_groups = {}
    for name in DATA_GROUPS:
        if (group := read_group(idata, name)) is not None:
            data_groups[name] = group
    if read.is_from_bambi(groups["posterior"]):
        groups = {name: move_source_coords(group) for name, group in groups.items()}
    return create_container_like(idata, {**groups, **data_groups})


def move_source_coords(thinned: xr.Dataset) -> xr.Dataset:
    """Move the source labels to a separate dim, as Bambi classifies variables by coord count."""
    coords = [get_source_labels(thinned, dim) for dim in read.SAMPLE_DIMS]
    return thinned.assign_coords({coord.name: ("kept", coord.values) for coord in coords})


def get_source_indices(thinned: xr.Dataset, draws: xr.Dataset) -> dict[str, xr.DataArray] | None:
    """Return the ``isel`` indexer that selects the draws of ``thinned`` from ``draws``.

    Return ``None`` if ``draws`` lacks one of the source labels, or its labels are not unique.
    """
    indexer = {}
    for dim in read.SAMPLE_DIMS:
        labels = draws.get_index(dim)
        source_labels = get_source_labels(thinned, dim).values
        if not labels.is_unique:
            return None
        indices = labels.get_indexer(source_labels)
        if indices.min() < 0:
            return None
        indexer[dim] = xr.DataArray(indices, dims="kept")
    return indexer
