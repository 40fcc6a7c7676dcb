"""Rebuild a thinned result from the stored groups."""

from pymc_stein.groups.container import Container
from pymc_stein.groups.thinned import build_thinned_container, read_thinned
from pymc_stein.pipeline.reporting import read_report
from pymc_stein.results.report import log_report


def thinned(idata: Container) -> Container:
    """Rebuild the result of :func:`stein_thin` from the groups that it wrote into ``idata``.

    Use it after a reload, and pass the result, never a bare group, to PyMC and ArviZ.

    Examples
    --------
    >>> _ = pm.stein_thin(idata, model, draws=50)
    >>> thinned(idata).posterior.sizes["draw"]
    50
    """
    groups = read_thinned(idata)
    log_report(read_report(idata, "thinned_posterior"))
    return build_thinned_container(idata, groups)
