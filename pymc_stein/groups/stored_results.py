"""Read stored scores and results, if they are still valid for the current posterior.

A fingerprint covers only the free variables. A Deterministic may have changed since a result was
stored, and a stored quantity may be an ``fn`` that merely has the name of a variable.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_stein.errors import SteinError
from pymc_stein.groups import fingerprints
from pymc_stein.groups.container import Container, read_group
from pymc_stein.groups.names import decode_names
from pymc_stein.groups.read import SAMPLE_DIMS, read_posterior
from pymc_stein.groups.thinned import get_source_indices, select_draws_as_chain

SCORES_GROUP = "stein_scores"
# Two computations of the mean of the same draws differ by less than this fraction of their sd.
MEAN_TOLERANCE = 1e-10


def read_estimates(
    idata: Container, posterior: xr.Dataset, names: Sequence[str]
) -> dict[str, xr.DataArray]:
    """Read the (statistic, ...) entries of the ``zvcv`` group that are valid for ``names``."""
    group = fingerprints.read_current_group(idata, "zvcv", posterior)
    if group is None:
        return {}
    # A variable named "statistic" keeps its stored name, and is estimated again.
    group = decode_names(group)
    return {
        name: group[name].transpose("statistic", *posterior[name].dims[2:])
        for name in names
        if name in group.data_vars and is_estimate_of(group[name], posterior[name])
    }


def is_estimate_of(stored: xr.DataArray, variable: xr.DataArray) -> bool:
    """Return whether the plain mean in ``stored`` is the mean of ``variable``, up to rounding.

    ``stored`` has dims (statistic, ...) and ``variable`` has dims (chain, draw, ...).
    """
    draws = variable.astype(float).variable
    mean = draws.mean(SAMPLE_DIMS, skipna=False)
    sd = draws.std(SAMPLE_DIMS)
    stored_mean = stored.sel(statistic="plain_mean").variable
    if dict(stored_mean.sizes) != dict(mean.sizes):
        return False
    tolerance = MEAN_TOLERANCE * sd + 4 * np.finfo(float).eps * abs(mean)
    # All centered variables have a mean of zero, so that mean identifies none of them.
    is_centered = (abs(mean) < tolerance) & (sd > 0)
    is_undefined = stored_mean.isnull() & ~np.isfinite(mean)
    is_equal = (abs(stored_mean - mean) <= tolerance) | is_undefined
    return bool(is_equal.all() and not is_centered.any())


def read_thinned_values(
    idata: Container, posterior: xr.Dataset, names: Sequence[str]
) -> xr.Dataset | None:
    """Read the current values of ``names`` at the draws that ``thinned_posterior`` selected.

    Return ``None`` if that group is missing or stale, or its source labels do not locate its draws.
    """
    stored = fingerprints.read_current_group(idata, "thinned_posterior", posterior)
    if stored is None:
        return None
    draws = posterior
    if get_source_indices(stored, posterior) is None:
        try:
            draws, _ = read_posterior(idata, include_warmup=True)
        except SteinError:
            return None
    indices = get_source_indices(stored, draws)
    if indices is None:
        return None
    thinned = select_draws_as_chain(draws, indices["chain"].values, indices["draw"].values)
    # If the posterior was relabeled, the source labels refer to other draws.
    free_names = fingerprints.get_fingerprinted_names(stored)
    current_fingerprint = fingerprints.compute_fingerprint(thinned, free_names)
    if current_fingerprint != fingerprints.compute_fingerprint(stored, free_names):
        return None
    return thinned[list(names)]


def make_fingerprint_attrs(
    draws: xr.Dataset, warmup_count: int, names: Sequence[str]
) -> dict[str, Any]:
    """Make the attrs of a scores group that identify the ``draws`` of the variables ``names``.

    The first ``warmup_count`` draws of each chain are warm-up, and have a separate fingerprint.
    """
    posterior = draws.isel(draw=slice(warmup_count, None))
    warmup = draws.isel(draw=slice(warmup_count))
    return {
        "posterior_variables": json.dumps(list(names)),
        "posterior_fingerprint": fingerprints.compute_fingerprint(posterior, names),
        "warmup_draws": warmup_count,
        "warmup_fingerprint": fingerprints.compute_fingerprint(warmup, names),
    }


def read_scores(idata: Container, draws: xr.Dataset, warmup_count: int) -> xr.Dataset | None:
    """Read the stored scores of ``draws``, or return ``None`` if they are missing or stale.

    The first ``warmup_count`` draws of each chain are warm-up.
    """
    posterior = draws.isel(draw=slice(warmup_count, None))
    scores = fingerprints.read_current_group(idata, SCORES_GROUP, posterior)
    if scores is None:
        return None
    if not warmup_count:
        return scores.isel(draw=slice(int(scores.attrs["warmup_draws"]), None))
    warmup_fingerprint = fingerprints.compute_fingerprint(
        draws.isel(draw=slice(warmup_count)), fingerprints.get_fingerprinted_names(scores)
    )
    return scores if warmup_fingerprint == scores.attrs["warmup_fingerprint"] else None


def read_free_names(idata: Container) -> list[str]:
    """Read the names of the free variables from a stored result, or return ``[]`` without one."""
    for group_name in (SCORES_GROUP, "zvcv", "thinned_posterior"):
        group = read_group(idata, group_name)
        if group is not None and "posterior_variables" in group.attrs:
            return fingerprints.get_fingerprinted_names(group)
    return []
