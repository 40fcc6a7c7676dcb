"""The table that compares plain, ZVCV and thinned estimates."""

import numpy as np
import pandas as pd
import xarray as xr

from pymc_stein.core.ess import compute_mcse
from pymc_stein.core.stats.convergence import compute_convergence_diagnostics
from pymc_stein.core.thinning.thin import ThinningRequest
from pymc_stein.errors import SteinError
from pymc_stein.groups.labels import make_row_labels, make_template, to_column_array
from pymc_stein.groups.read import SAMPLE_DIMS
from pymc_stein.groups.stored_results import read_estimates, read_thinned_values
from pymc_stein.groups.thinned import is_thinned, select_draws_as_chain
from pymc_stein.groups.undefined import describe_undefined, fill_undefined, find_undefined
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.controls import ControlRequest, require_gradient
from pymc_stein.pipeline.means import estimate_means
from pymc_stein.pipeline.quantities.request import QuantityRequest
from pymc_stein.pipeline.reporting import describe_draws, read_report
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.pipeline.thinning import DEFAULT_THINNED_COUNT, build_thinning_inputs
from pymc_stein.results.estimate import STATISTICS
from pymc_stein.results.report import Report, log_report

ESTIMATE_COLUMNS = ["plain_mean", "plain_mcse", "zvcv_mean", "zvcv_mcse", "variance_reduction"]


def build_comparison_table(context: PosteriorContext, names: list[str]) -> pd.DataFrame:
    """Build the table for the variables ``names``, reusing stored results of this posterior."""
    idata = context.idata
    posterior = context.draws
    estimates = read_estimates(idata, posterior, names)
    thinned = read_thinned_values(idata, posterior, names)
    missing_names = [name for name in names if name not in estimates]
    reports = []
    if estimates:
        reports.append(read_report(idata, "zvcv"))
    if thinned is not None:
        reports.append(read_report(idata, "thinned_posterior"))
    # Getting the scores also verifies the model, which the stored reports say was checked.
    if missing_names or thinned is None or context.model is not None:
        scored = ScoredPosterior.from_context(context)
        if missing_names:
            computed, report = compute_estimates(scored, missing_names)
            estimates |= computed
            reports.append(str(report))
        if thinned is None:
            thinned, report = compute_thinned_draws(scored)
            reports.append(str(report))

    template = make_template({name: posterior[name] for name in names})
    columns = np.hstack([estimates[name].values.reshape(len(STATISTICS), -1) for name in names])
    table = pd.DataFrame(columns.T, make_row_labels(template), STATISTICS)
    table = table.rename(columns={"mean": "zvcv_mean", "mcse": "zvcv_mcse"})[ESTIMATE_COLUMNS]
    all_values = to_column_array(fill_undefined(posterior[name]) for name in names)
    thinned_values = to_column_array(fill_undefined(thinned[name]) for name in names)
    table = table.assign(
        thinned_mean=thinned_values.mean(axis=(0, 1)),
        plain_sd=all_values.std(axis=(0, 1), ddof=1),
        thinned_sd=thinned_values.std(axis=(0, 1), ddof=int(thinned_values.shape[1] > 1)),
    )
    if not is_thinned(posterior):
        table = table.assign(**compute_diagnostics(all_values))
    table.loc[find_undefined(posterior[name] for name in names)] = np.nan
    table.attrs["report"] = "\n".join(reports)
    for text in reports:
        log_report(text)
    return table


def compute_estimates(
    scored: ScoredPosterior, names: list[str]
) -> tuple[dict[str, xr.DataArray], Report]:
    """Estimate each of ``names`` as (statistic, ...). With no gradient, give plain means alone."""
    try:
        require_gradient(scored.metadata)
    except SteinError as error:
        variables = {name: scored.draws[name] for name in names}
        notes = describe_undefined(make_template(variables), find_undefined(variables.values()))
        source = f"No ZVCV from {describe_draws(scored.draws, scored.metadata.free_names)}"
        estimates = {name: compute_plain_statistics(values) for name, values in variables.items()}
        return estimates, Report(source, notes=(str(error), *notes))
    request = QuantityRequest.from_names(scored.context, names)
    result = estimate_means(scored, request, ControlRequest.from_defaults(scored.context))
    statistics = [getattr(result, statistic) for statistic in STATISTICS]
    estimates = {name: xr.DataArray([part[name].values for part in statistics]) for name in names}
    return estimates, result.report


def compute_thinned_draws(scored: ScoredPosterior) -> tuple[xr.Dataset, Report]:
    """Thin with the default settings."""
    thinned_count = min(DEFAULT_THINNED_COUNT, scored.arrays.sample_count)
    thinning = ThinningRequest.from_arguments("balanced", thinned_count)
    indices, screening = thinning(build_thinning_inputs(scored, None))
    report = scored.build_report(f"Kept {len(indices):,} of", screening)
    return select_draws_as_chain(
        scored.draws, *np.divmod(indices, scored.arrays.draw_count)
    ), report


def compute_plain_statistics(variable: xr.DataArray) -> xr.DataArray:
    """Return (statistic, element) values, which are NaN except for the plain mean and its MCSE."""
    values = to_column_array([fill_undefined(variable)])
    plain = {"plain_mean": values.mean(axis=(0, 1)), "plain_mcse": compute_mcse(values)}
    return xr.DataArray([plain.get(name, np.full(values.shape[2], np.nan)) for name in STATISTICS])


def compute_diagnostics(values: np.ndarray) -> dict[str, np.ndarray]:
    """Compute ArviZ's convergence diagnostics of (chain, draw, column) ``values``."""
    import arviz as az

    diagnostics = compute_convergence_diagnostics(values)
    dataset = xr.Dataset({"quantity": ((*SAMPLE_DIMS, "column"), values)})
    return {
        "ess_bulk": diagnostics["ess_bulk"],
        "ess_tail": np.asarray(az.ess(dataset, method="tail")["quantity"]),
        "r_hat": diagnostics["r_hat"],
    }
