"""Access to the thinned draws that ``stein_thin`` stored in ``idata``."""

import xarray as xr

from pymc_stein.errors import SteinError
from pymc_stein.groups.container import Container
from pymc_stein.groups.fingerprints import get_fingerprinted_names
from pymc_stein.groups.read import require_draws
from pymc_stein.groups.thinned import is_thinned, read_thinned
from pymc_stein.pipeline.reporting import read_report
from pymc_stein.plots.common.elements import VarNames
from pymc_stein.results.report import log_report


def read_thinned_group(idata: Container, group: str) -> xr.Dataset:
    """Read the thinned draws of ``group``, and log the report that was stored with them."""
    if is_thinned(require_draws(idata)):
        raise SteinError(
            "idata is the return value of pm.stein_thin, which contains only the thinned draws. "
            "Pass the result of sampling, where pm.stein_thin also stored them."
        )
    thinned_groups = read_thinned(idata)
    if group not in thinned_groups:
        raise SteinError(
            f"idata has no thinned draws for group={group!r}. Choose from: "
            f"{', '.join(thinned_groups)}; or thin again, if the group was added after thinning."
        )
    log_report(read_report(idata, "thinned_posterior"))
    return thinned_groups[group]


def resolve_var_names(var_names: VarNames, group: str, thinned: xr.Dataset) -> VarNames:
    """Return ``var_names``, which for the posterior defaults to the free variables."""
    if var_names is None and group == "posterior":
        return get_fingerprinted_names(thinned)
    return var_names
