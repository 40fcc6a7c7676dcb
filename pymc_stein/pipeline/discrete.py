"""Estimate the probabilities of discrete variables from their full conditionals."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xarray as xr
from pytensor.graph import Variable

from pymc_stein.core.control_variates.options import MIN_DRAW_COUNT
from pymc_stein.core.discrete.conditionals import FullConditionals
from pymc_stein.core.discrete.probabilities import ProbabilityEstimates
from pymc_stein.errors import SteinError
from pymc_stein.graphs.inspect import is_continuous
from pymc_stein.groups.container import read_group
from pymc_stein.groups.labels import make_template
from pymc_stein.groups.read import FilterVars, select_names
from pymc_stein.groups.thinned import is_thinned
from pymc_stein.model.logp_terms import LogpTerms
from pymc_stein.model.model_validation import check_data, check_deterministics
from pymc_stein.model.reordering import restore_sampled_order
from pymc_stein.model.stored_data import describe_restored_data
from pymc_stein.model.variables import to_model_order
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scoring.sampled_model import require_sampled_model
from pymc_stein.results.convergence import Trace, describe_convergence, describe_thinned_source
from pymc_stein.results.estimate import Estimate
from pymc_stein.results.report import Report
from pymc_stein.runtime.progress import track_progress

REASON_CONTINUOUS = "it is continuous"
REASON_NOT_FREE = "it is not a free variable of the model"
REASON_UNBOUNDED = "it is not a univariate distribution whose support is known to be finite"


def estimate_discrete_probabilities(
    context: PosteriorContext, var_names: str | Sequence[str] | None, filter_vars: FilterVars
) -> Estimate:
    """Estimate the probability of each value of each element of the selected variables."""
    model = require_sampled_model(context, context.require_model("rao_blackwell"))
    posterior = restore_sampled_order(model, context.draws)
    if context.sample_count < MIN_DRAW_COUNT:
        raise SteinError(
            f"Too few draws to estimate an MCSE: the posterior has {context.sample_count}. Sample "
            f"at least {MIN_DRAW_COUNT}."
        )
    terms = LogpTerms(model, posterior, context.evaluation)
    for group in ("constant_data", "observed_data"):
        check_data(model, read_group(context.idata, group) or {})
    check_deterministics(model, posterior.isel(chain=[-1], draw=[-1]))
    selected, skipped_names = select_discrete_variables(terms, posterior, var_names, filter_vars)

    chain_count = posterior.sizes["chain"]
    draw_count = posterior.sizes["draw"]
    estimates = {}
    layouts = {}
    for rv, conditionals in selected.items():
        groups = track_progress(conditionals, len(conditionals.groups), f"Conditionals of {rv}")
        values = conditionals.z.reshape(chain_count, draw_count, -1)
        support = conditionals.support_values
        estimates[rv.name] = ProbabilityEstimates.from_conditionals(groups, values, support)
        first_draw = to_model_order(model, rv, posterior[rv.name].isel(chain=[0], draw=[0]))
        layouts[rv.name] = first_draw.expand_dims({f"{rv.name}_value": support}, axis=-1)

    notes = list(generate_notes(estimates, skipped_names))
    traces = [Trace(posterior[rv.name], posterior[rv.name]) for rv in terms.variables]
    if is_thinned(posterior):
        notes += describe_thinned_source(posterior)
    elif problem := describe_convergence(traces):
        notes.append(problem)
    data_note = describe_restored_data(model)
    report = Report(
        f"Probabilities from full conditionals at {chain_count} × {draw_count:,} draws",
        notes=tuple(notes),
        remarks=(data_note,) if data_note else (),
    )
    columns = np.hstack([estimate.stack_statistics() for estimate in estimates.values()])
    return Estimate.from_columns(make_template(layouts), columns, report)


def select_discrete_variables(
    terms: LogpTerms,
    posterior: xr.Dataset,
    var_names: str | Sequence[str] | None,
    filter_vars: FilterVars,
) -> tuple[dict[Variable, FullConditionals], list[str]]:
    """Return the conditionals of the variables with a finite support, and the unbounded ones."""
    free_rvs = {rv.name: rv for rv in terms.variables}
    names = list(free_rvs) if var_names is None else select_names(posterior, var_names, filter_vars)
    explicit_names = [var_names] if isinstance(var_names, str) else list(var_names or [])
    selected = {}
    skipped_names = []
    for name in names:
        rv = free_rvs.get(name)
        if rv is None:
            reason = REASON_NOT_FREE
        elif is_continuous(rv):
            reason = REASON_CONTINUOUS
        else:
            reason = REASON_UNBOUNDED
            if terms.values[rv].size:
                if (conditionals := build_conditionals(terms, rv)) is not None:
                    selected[rv] = conditionals
                    continue
                skipped_names.append(name)
        if name in explicit_names and not filter_vars:
            raise SteinError(
                f"The values of {name!r} cannot be listed: {reason}. Name a free variable such as "
                "a Bernoulli, Categorical or DiscreteUniform, bound a count with pm.Truncated, or "
                "pass a known conditional expectation to pm.zvcv as fn."
            )
    if not selected:
        raise SteinError(
            f"None of {', '.join(map(repr, names))} is a free discrete variable with a finite "
            "support. Bound a count with pm.Truncated, or use pm.zvcv for continuous variables."
        )
    return selected, skipped_names


def build_conditionals(terms: LogpTerms, rv: Variable) -> FullConditionals | None:
    """Build the full conditionals of the discrete ``rv``, unless its support is unbounded."""
    lower, upper = terms.compute_support(rv)
    if not np.isfinite([lower, upper]).all():
        return None
    values = terms.values[rv].reshape(lower.shape).astype(int)
    first_value = np.ceil(lower).astype(int)
    last_value = np.floor(upper).astype(int)
    return FullConditionals(rv.name, terms.compile_entries(rv), values, first_value, last_value)


def generate_notes(
    estimates: Mapping[str, ProbabilityEstimates], skipped_names: list[str]
) -> Iterator[str]:
    for name in skipped_names:
        yield f"Left out {name!r}: {REASON_UNBOUNDED}."
    for name, estimate in estimates.items():
        if estimate.is_inconsistent:
            yield (
                f"The draws of {name!r} disagree with its conditionals: the chains have not mixed, "
                "or this is not the model that was sampled. The MCSE includes the difference."
            )
