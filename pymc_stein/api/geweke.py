"""Geweke's test that the start of each chain agrees with its end."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from pymc_stein.core.diagnostics.geweke import compute_z_scores
from pymc_stein.errors import SteinError
from pymc_stein.groups.container import Container
from pymc_stein.groups.labels import columns_to_dataset, to_column_array
from pymc_stein.groups.read import FilterVars, require_draws, select_names
from pymc_stein.groups.thinned import is_thinned


def geweke(
    idata: Container,
    *,
    var_names: str | Sequence[str] | None = None,
    filter_vars: FilterVars = None,
    first: float = 0.1,
    last: float = 0.5,
) -> xr.Dataset:
    """Compare the mean of the start of each chain with that of its end.

    The difference is divided by a standard error that allows for autocorrelation. On a
    stationary chain the result is close to standard normal, so about one ``|z|`` in twenty
    exceeds 1.96 by chance. A constant gets 0.

    Parameters
    ----------
    idata
        The result of sampling.
    var_names, filter_vars
        The variables to test; by default, all. ``"~name"`` leaves one out.
        ``filter_vars`` makes the names patterns, as in ArviZ.
    first, last
        The fractions of each chain that count as its start and its end.

    Returns
    -------
    xarray.Dataset
        A z-score for each chain and element, positive where the start is higher.

    Examples
    --------
    >>> bool(abs(geweke(idata)["mu"]).max() < 3)
    True
    >>> idata.posterior["mu"][0, :50] += 2
    >>> bool(geweke(idata)["mu"].sel(chain=0) > 5)
    True
    """
    draws = read_chains(idata, "posterior")
    names = select_names(draws, var_names, filter_vars)
    return compute_geweke(draws[names], first, last)


def read_chains(idata: Container, group: str) -> xr.Dataset:
    """Read ``group``. Raise ``SteinError`` if it holds thinned draws, which have no order."""
    draws = require_draws(idata, group)
    if is_thinned(draws):
        raise SteinError(
            f"idata.{group} holds thinned draws, whose order says nothing about convergence. Pass "
            "the result of sampling, with its full chains."
        )
    return draws


def compute_geweke(draws: xr.Dataset, first: float, last: float) -> xr.Dataset:
    """Compute z-scores with shape (chain, ...) from variables with shape (chain, draw, ...)."""
    template = draws.isel(chain=0, draw=0, drop=True).drop_attrs().drop_encoding()
    by_chain = []
    for index in range(draws.sizes["chain"]):
        (values,) = to_column_array(draws.isel(chain=[index]).values())
        by_chain.append(columns_to_dataset(template, compute_z_scores(values, first, last)))
    z_scores = xr.concat(by_chain, "chain", data_vars="all")
    return z_scores.assign_coords(chain=np.array(draws["chain"]))
