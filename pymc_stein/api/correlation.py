"""The posterior correlation matrix."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_stein.core.marginals.moments import estimate_correlations
from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.groups.container import Container
from pymc_stein.groups.labels import make_row_labels
from pymc_stein.groups.read import FilterVars
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.model.quantities.fn import QuantityFunction
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.marginals import MarginalEstimator
from pymc_stein.pipeline.quantities.request import QuantityRequest
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.results.estimate import Estimate
from pymc_stein.runtime.progress import show_progress

MAX_ELEMENTS = 500  # Their 125,000 pairs take minutes.


@show_progress
def correlation(
    idata: Container,
    model: AnyModel = None,
    fn: QuantityFunction | Mapping[str, QuantityFunction] | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    filter_vars: FilterVars = None,
    progressbar: bool = True,
    backend: Backend = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> Estimate:
    """Estimate the posterior correlations, with far less Monte Carlo error than the draws' own.

    Parameters
    ----------
    idata, model, fn, var_names, filter_vars
        As in :func:`zvcv`. ``idata`` is never changed.
    progressbar, backend, compile_kwargs
        As in :func:`stein_thin`.

    Returns
    -------
    Estimate
        Of one matrix, ``correlation``, whose dims ``row`` and ``column`` name the elements. Each
        entry is estimated alone, so a nearly singular matrix need not be positive definite.

    Examples
    --------
    >>> result = correlation(idata, model, {"curved": lambda mu: mu + mu**2}, var_names="mu")
    >>> round(result.mean["correlation"].sel(row="mu", column="curved").item(), 2)
    0.58
    """
    context = PosteriorContext.from_arguments(idata, model, backend, compile_kwargs)
    request = QuantityRequest.from_arguments(context, fn, var_names, filter_vars)
    # Stored variables are counted before any work, and fn once it has been evaluated.
    check_element_count(sum(context.draws[name][0, 0].size for name in request.names))
    marginals = MarginalEstimator(ScoredPosterior.from_context(context), request)
    labels = np.array(make_row_labels(marginals.template), object)
    check_element_count(len(labels))

    statistics = estimate_correlations(marginals.build_moment_samples())
    matrix, mcse, *_ = statistics
    typical_mcse = np.median(np.nan_to_num(mcse, posinf=np.inf), axis=0)
    report = marginals.build_report("Correlations from", typical_mcse)
    template = xr.DataArray(matrix, {"row": labels, "column": labels}, ["row", "column"])
    columns = statistics.reshape(len(statistics), -1)
    return Estimate.from_columns(template.to_dataset(name="correlation"), columns, report)


def check_element_count(count: int) -> None:
    if count > MAX_ELEMENTS:
        raise SteinError(
            f"{count:,} elements exceed the limit of {MAX_ELEMENTS} for a correlation matrix. "
            "Choose fewer with var_names or fn."
        )
