"""The convergence warning in reports, based on ArviZ's ``ess_bulk`` and ``r_hat``."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_stein.core.stats.convergence import (
    compute_convergence_diagnostics,
    get_r_hat_limit,
    select_candidates,
)
from pymc_stein.core.stats.mcse import MIN_RELIABLE_ESS
from pymc_stein.groups.labels import format_label
from pymc_stein.runtime.columns import ColumnsView

# Per chain. Subsampling to this many draws barely changes an ESS that is far below it.
MAX_SUBSAMPLE_DRAWS = 2000
NOT_CONVERGED = "may not have converged"


class Trace(NamedTuple):
    """The draws of one variable, with dims (chain, draw, ...).

    Attributes
    ----------
    sample
        All the draws or a subsample, in memory.
    full
        All the draws, which may be backed by Dask.
    """

    sample: xr.DataArray
    full: xr.DataArray


def describe_convergence(traces: Sequence[Trace], table: pd.DataFrame | None = None) -> str | None:
    """Name the elements with the lowest ESS and the highest R-hat, unless both are acceptable.

    Parameters
    ----------
    traces
        The variables to check, without warm-up.
    table
        The columns ``ess_bulk`` and ``r_hat`` of any elements, if the caller has computed them.

    Returns
    -------
    str or None
        The warning, or ``None`` if there is no sign of a convergence problem.
    """
    chain_count = traces[0].sample.sizes["chain"]
    element_count = sum(int(np.prod(trace.sample.shape[2:])) for trace in traces)
    r_hat_limit = get_r_hat_limit(chain_count, element_count)
    diagnostics = diagnose_worst_elements(traces, r_hat_limit)
    if table is not None:
        diagnostics = pd.concat([table[["ess_bulk", "r_hat"]], diagnostics])

    problems = []
    ess = diagnostics["ess_bulk"]
    r_hat = diagnostics["r_hat"]
    if ess.min() < MIN_RELIABLE_ESS:
        problems.append(
            f"the bulk ESS of {ess.idxmin()!r} is {ess.min():.0f} (under {MIN_RELIABLE_ESS})"
        )
    if r_hat.max() > r_hat_limit:
        digits = 2 if r_hat.max() >= 1.015 else 3
        problems.append(f"the R-hat of {r_hat.idxmax()!r} is {r_hat.max():.{digits}f} (over 1.01)")
    if not problems:
        return None
    return (
        f"The chains {NOT_CONVERGED}: {', and '.join(problems)}. Increase draws and tune in "
        "pm.sample, or reparameterize the model."
    )


def describe_thinned_source(draws: xr.Dataset) -> Iterator[str]:
    """Yield a warning if the report stored with thinned ``draws`` had a convergence warning.

    Thinned draws are not in chain order, so their own ESS and R-hat are meaningless.
    """
    if NOT_CONVERGED in draws.attrs.get("report", ""):
        yield (
            f"These draws were thinned from chains that {NOT_CONVERGED}: see "
            "posterior.attrs['report']."
        )


def diagnose_worst_elements(traces: Sequence[Trace], r_hat_limit: float) -> pd.DataFrame:
    """Compute ``ess_bulk`` and ``r_hat`` on all the draws, for the worst elements that fail.

    The search uses a bounded number of draws, and ranks a bounded number of elements.

    Returns
    -------
    pandas.DataFrame
        At most two rows, indexed by element label: the lowest ESS and the highest R-hat.
    """
    stride = ceil(traces[0].sample.sizes["draw"] / MAX_SUBSAMPLE_DRAWS)
    samples = [trace.sample.values[:, ::stride] for trace in traces]
    columns = ColumnsView([sample.reshape(*sample.shape[:2], -1) for sample in samples])
    candidates = select_candidates(columns)
    approximate = compute_convergence_diagnostics(
        np.concatenate([columns[..., column : column + 1] for column in candidates], axis=-1)
    )
    ess = np.nan_to_num(approximate["ess_bulk"], nan=np.inf)
    r_hat = np.nan_to_num(approximate["r_hat"], nan=0)

    worst_columns = set()
    # A strided sample only estimates the ESS, so values near the limit are also recomputed.
    if ess.min() < 1.5 * MIN_RELIABLE_ESS or r_hat.max() > r_hat_limit:
        worst_columns = {candidates[ess.argmin()], candidates[r_hat.argmax()]}
    rows = {}
    for column in sorted(worst_columns):
        trace_index = int(np.searchsorted(columns.edges, column, side="right")) - 1
        variable = traces[trace_index].full
        index = np.unravel_index(column - columns.edges[trace_index], variable.shape[2:])
        values = np.asarray(variable.variable[:, :, *index], dtype=float)
        labels = [variable[dim].values[i] for dim, i in zip(variable.dims[2:], index, strict=True)]
        exact = compute_convergence_diagnostics(values[..., None])
        rows[format_label(variable.name, labels)] = [exact["ess_bulk"][0], exact["r_hat"][0]]
    return pd.DataFrame(
        list(rows.values()), index=list(rows), columns=["ess_bulk", "r_hat"], dtype=float
    )
