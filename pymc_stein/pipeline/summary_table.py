"""The table of means, standard deviations, quantiles and intervals."""

from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from pymc_stein.core.marginals.hdi import estimate_hdi
from pymc_stein.core.marginals.moments import estimate_means_and_sds
from pymc_stein.core.marginals.quantiles import estimate_quantiles
from pymc_stein.core.stats.convergence import compute_convergence_diagnostics
from pymc_stein.errors import SteinError, validate_probability
from pymc_stein.groups.labels import make_row_labels
from pymc_stein.groups.thinned import is_thinned
from pymc_stein.pipeline.marginals import MarginalEstimator
from pymc_stein.results.report import log_report

CiKind = Literal["eti", "hdi"]
MAX_LEVELS = 200


class Statistic(NamedTuple):
    """One column of the table, and its MCSE. Both have shape (element,)."""

    value: np.ndarray
    mcse: np.ndarray


def validate_probabilities(argument_name: str, probabilities: Any) -> list[float]:
    """Return the distinct ``probabilities``. Raise ``SteinError`` unless all lie in (0, 1)."""
    levels = np.ravel(np.asarray(probabilities, object)).tolist()
    if len(levels) > MAX_LEVELS:
        raise SteinError(f"{argument_name} has {len(levels):,} levels. Give at most {MAX_LEVELS}.")
    return list(dict.fromkeys(validate_probability(argument_name, level) for level in levels))


def build_summary_table(
    marginals: MarginalEstimator, ci_prob: float, ci_kind: CiKind, quantile_levels: list[float]
) -> pd.DataFrame:
    """Build the table of ``summary``, with a row for each element, and log its report."""
    samples = marginals.build_samples()
    mean, sd = estimate_means_and_sds(samples)
    statistics = {"mean": Statistic(*mean), "sd": Statistic(*sd)}

    levels = {"median": 0.5}
    if ci_kind == "eti":
        levels |= {"lb": (1 - ci_prob) / 2, "ub": (1 + ci_prob) / 2}
    extra_levels = {f"q{100 * level:.10g}": level for level in quantile_levels}
    levels |= extra_levels
    unique_levels, indices = np.unique(np.round(list(levels.values()), 12), return_inverse=True)
    quantiles = estimate_quantiles(samples, unique_levels)
    for name, index in zip(levels, indices, strict=True):
        statistics[name] = Statistic(*quantiles[..., index])
    if ci_kind == "hdi":
        lower, upper = np.moveaxis(estimate_hdi(samples, ci_prob), -1, 0)
        statistics |= {"lb": Statistic(*lower), "ub": Statistic(*upper)}

    names = ["mean", "sd", "median", "lb", "ub", *extra_levels]
    columns = {name: statistics[name].value for name in names}
    columns |= {f"mcse_{name}": statistics[name].mcse for name in names}
    if not is_thinned(marginals.scored.draws):
        columns |= compute_convergence_diagnostics(samples.values)
    table = pd.DataFrame(columns, make_row_labels(marginals.template))
    table.loc[marginals.quantities.is_undefined] = np.nan
    prefix = f"{ci_kind}{round(100 * ci_prob, 8):g}"
    table = table.rename(columns={"lb": f"{prefix}_lb", "ub": f"{prefix}_ub"})

    largest_mcse = np.fmax(statistics["mean"].mcse, statistics["sd"].mcse)
    table.attrs["report"] = str(marginals.build_report("Summary of", largest_mcse, table))
    log_report(table.attrs["report"])
    return table
