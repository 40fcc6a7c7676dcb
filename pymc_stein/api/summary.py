"""The posterior summary table."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import pandas as pd

from pymc_stein.errors import SteinError, require_one_of, validate_probability
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.groups.container import Container
from pymc_stein.groups.read import FilterVars
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.model.quantities.fn import QuantityFunction
from pymc_stein.pipeline.comparison import build_comparison_table
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.marginals import MarginalEstimator
from pymc_stein.pipeline.quantities.request import QuantityRequest
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.pipeline.summary_table import CiKind, build_summary_table, validate_probabilities
from pymc_stein.runtime.progress import show_progress

Kind = Literal["stats", "compare"]


@show_progress
def summary(
    idata: Container,
    model: AnyModel = None,
    fn: QuantityFunction | Mapping[str, QuantityFunction] | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    filter_vars: FilterVars = None,
    kind: Kind = "stats",
    ci_prob: float | None = None,
    ci_kind: CiKind | None = None,
    quantiles: Sequence[float] = (),
    round_to: int | None = None,
    progressbar: bool = True,
    backend: Backend = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Estimate means, standard deviations, medians and intervals with far less Monte Carlo error.

    Parameters
    ----------
    idata, model, fn, var_names, filter_vars
        As in :func:`zvcv`. ``idata`` is never changed.
    kind
        ``"compare"`` gives the plain, ZVCV and thinned means of variables side by side instead,
        from the stored groups while they are those of this posterior.
    ci_prob, ci_kind
        The interval's probability, and ``"eti"`` for equal tails or ``"hdi"`` for the narrowest.
        By default, those of ``az.summary``.
    quantiles
        Further levels. That of 0.025 is named ``q2.5``.
    round_to
        A number of decimals; by default, nothing is rounded.
    progressbar, backend, compile_kwargs
        As in :func:`stein_thin`.

    Returns
    -------
    pandas.DataFrame
        A row for each element: ``mean``, ``sd``, ``median``, the interval's ends and the further
        quantiles; the MCSE of each; and ArviZ's ``ess_bulk`` and ``r_hat``. ``attrs["report"]``,
        which is also logged, says what was checked, found and done. An element that is NaN or
        infinite at any draw has a row of NaN. Thinned draws have no ESS or R-hat.

    Examples
    --------
    >>> table = summary(idata, model, ci_prob=0.95, ci_kind="eti")
    >>> table.loc["mu", ["sd", "eti95_ub"]].round(2).tolist()
    [1.0, 1.96]
    """
    from arviz import rcParams

    require_one_of("kind", kind, Kind)
    quantile_levels = validate_probabilities("quantiles", quantiles)
    if round_to is not None and not isinstance(round_to, Integral):
        raise SteinError(f"round_to={round_to!r} is not a number of decimals. Give one, or None.")
    context = PosteriorContext.from_arguments(idata, model, backend, compile_kwargs)
    request = QuantityRequest.from_arguments(context, fn, var_names, filter_vars)
    if kind == "compare":
        if request.functions or quantile_levels or ci_prob is not None or ci_kind is not None:
            raise SteinError(
                "kind='compare' lists the means of variables. Leave out fn, ci_prob, ci_kind and "
                "quantiles, or use kind='stats'."
            )
        table = build_comparison_table(context, request.names)
    else:
        # ArviZ 0.23 has no choice of interval.
        ci_kind = rcParams.get("stats.ci_kind", "hdi") if ci_kind is None else ci_kind
        require_one_of("ci_kind", ci_kind, CiKind)
        ci_prob = rcParams["stats.ci_prob"] if ci_prob is None else ci_prob
        ci_prob = validate_probability("ci_prob", ci_prob)
        marginals = MarginalEstimator(ScoredPosterior.from_context(context), request)
        table = build_summary_table(marginals, ci_prob, ci_kind, quantile_levels)
    return table if round_to is None else table.round(round_to)
