"""Decide whether labels such as [2, 0, 1] mean that a dim was permuted, or only name its elements.

On a dim for which the model has no coords, ``idata.sel`` produces the first case, and
``pm.sample(idata_kwargs={"coords": ...})`` the second.
"""

from collections.abc import Hashable, Iterator
from itertools import combinations

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import Variable

from pymc_stein.errors import SteinError, wrap_errors
from pymc_stein.groups.read import XarrayT
from pymc_stein.model.logp_terms import LogpTerms
from pymc_stein.model.variables import match_model_dims
from pymc_stein.runtime.slicing import compute_stride

COMPARISON_DRAW_COUNT = 4000
BATCH_COUNT = 20
# The number of standard errors by which the best ordering's mean log density must lead.
ORDER_Z_THRESHOLD = 4.0
# A finite substitute for a log density of -inf or NaN.
MIN_LOGP = -1e100
REORDERING_HINT = (
    "Give the model these labels as coords, or put the draws back in the model's order."
)


def find_ambiguous_dims(
    model: pm.Model, variable: Variable, values: xr.DataArray
) -> Iterator[Hashable]:
    """Yield the dims of ``values`` that have no model coords and a permuted range as labels."""
    for stored_dim, model_dim in match_model_dims(model, variable, values).items():
        labels = values.get_index(stored_dim)
        is_unsorted = labels.dtype.kind in "iu" and not labels.is_monotonic_increasing
        has_model_coords = model.coords.get(model_dim) is not None
        if is_unsorted and not has_model_coords and set(labels) == set(range(len(labels))):
            yield stored_dim


def iterate_orderings(values: XarrayT, dims: list[Hashable]) -> Iterator[XarrayT]:
    """Yield ``values`` sorted along each subset of ``dims``, starting with the empty subset."""
    for subset_size in range(len(dims) + 1):
        for subset in combinations(dims, subset_size):
            yield values.sortby(list(subset))


def restore_sampled_order(model: pm.Model, draws: xr.Dataset) -> xr.Dataset:
    """Return ``draws`` with their ambiguous dims in the order of highest mean log density.

    No other order exceeds the true one in expectation, because the difference is a
    Kullback-Leibler divergence. Raise `SteinError` if the difference is not significant.
    """
    stored_rvs = [rv for rv in model.free_RVs if rv.name in draws]
    dims = [dim for rv in stored_rvs for dim in find_ambiguous_dims(model, rv, draws[rv.name])]
    dims = list(dict.fromkeys(dims))
    if not dims:
        return draws
    cause = f"The labels of {dims[0]!r} could mean that its elements were reordered"
    stride = compute_stride(draws.sizes["chain"], draws.sizes["draw"], COMPARISON_DRAW_COUNT)
    orderings = list(iterate_orderings(draws.isel(draw=slice(None, None, stride)), dims))
    with wrap_errors(f"{cause}, and the model fails on them", REORDERING_HINT):
        logps = np.array([LogpTerms(model, ordering).compute_logp() for ordering in orderings])
    logps = logps.clip(MIN_LOGP)
    best_index = int(np.nan_to_num(logps, nan=MIN_LOGP).mean(axis=1).round(8).argmax())
    if not is_conclusive(logps[best_index] - logps):
        raise SteinError(
            f"{cause}, or could only name them, and the log density does not distinguish the "
            f"two. {REORDERING_HINT}"
        )
    best_ordering = orderings[best_index]
    sorted_dims = [dim for dim in dims if best_ordering.get_index(dim).is_monotonic_increasing]
    return draws.sortby(sorted_dims)


def is_conclusive(logp_differences: np.ndarray) -> bool:
    """Return whether each ordering is equivalent to the best one, significantly worse, or invalid.

    ``logp_differences`` is the best ordering's log density minus each one's, as (ordering, draw).
    """
    batches = np.array_split(logp_differences, min(BATCH_COUNT, logp_differences.shape[1]), axis=1)
    batch_means = np.array([batch.mean(axis=1) for batch in batches])
    is_tie = np.abs(batch_means).max(axis=0) < 1e-8
    threshold = ORDER_Z_THRESHOLD * batch_means.std(axis=0) / np.sqrt(len(batch_means))
    is_worse = batch_means.mean(axis=0) >= threshold
    is_invalid = np.isnan(batch_means).any(axis=0)
    return bool((is_tie | is_worse | is_invalid).all())
