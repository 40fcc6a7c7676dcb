"""Build the report that every function gives: what was checked, found and done."""

import math
from collections.abc import Iterable, Iterator

import pandas as pd
import xarray as xr

from pymc_stein.core.checks.screening import BIAS_CHECK, CHECK_NAMES, Screening
from pymc_stein.groups.container import Container, read_group
from pymc_stein.groups.thinned import is_thinned
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scoring.score_arrays import ScoreMetadata
from pymc_stein.results.convergence import Trace, describe_convergence, describe_thinned_source
from pymc_stein.results.report import Report, format_count

MODEL_CHECK = "that this is the model that was sampled"


def build_report(
    title: str,
    context: PosteriorContext,
    metadata: ScoreMetadata,
    screening: Screening,
    notes: Iterable[str] = (),
    *,
    sample: xr.Dataset,
    quantities: Iterable[xr.DataArray] = (),
    table: pd.DataFrame | None = None,
) -> Report:
    """Build the report on the draws of ``context``.

    Parameters
    ----------
    title
        The start of the first line, which ends with the number of draws.
    metadata, screening
        The origin of the scores, and the results of the checks on the draws.
    notes
        The caller's own findings.
    sample
        The draws that are in memory: all of them, or a strided sample of chunked ones.
    quantities
        Arrays with shape (chain, draw, ...), checked for convergence with the free variables.
    table
        The columns ``ess_bulk`` and ``r_hat``, if the caller shows them.
    """
    draws = context.draws
    findings = [*describe_findings(screening, draws), *notes]
    if is_thinned(draws):
        findings += describe_thinned_source(draws)
    else:
        traces = collect_traces(context, sample, metadata.free_names, quantities)
        if problem := describe_convergence(traces, table):
            if screening.burn_in or screening.dropped_chains or len(screening.mode_masses) > 1:
                problem += (
                    " These diagnostics use all the draws, before any were dropped or weighted."
                )
            findings.append(problem)
    if context.divergence_count:
        findings.append(
            f"Sampling had {format_count(context.divergence_count, 'divergence')}, so the chains "
            "may have missed a region. No MCSE is then less than the plain mean's. Reparameterize "
            "the model, or raise target_accept."
        )
    return Report(
        source=f"{title} {describe_draws(draws, metadata.free_names)}",
        conditioned=metadata.conditioned,
        notes=tuple(findings),
        remarks=tuple(describe_checks(context, metadata, screening)),
        is_checked=BIAS_CHECK in screening.checked,
    )


def describe_draws(draws: xr.Dataset, free_names: Iterable[str]) -> str:
    """Count the chains, the draws, and the elements of the free variables."""
    parameter_count = sum(math.prod(draws[name].shape[2:]) for name in free_names)
    length = format_count(draws.sizes["draw"], "thinned draw" if is_thinned(draws) else "draw")
    return f"{draws.sizes['chain']} × {length} of {format_count(parameter_count, 'parameter')}"


def collect_traces(
    context: PosteriorContext,
    sample: xr.Dataset,
    free_names: list[str],
    quantities: Iterable[xr.DataArray],
) -> list[Trace]:
    """List the free variables and the other ``quantities``, each once and without warm-up."""
    stored_names = list(free_names)
    computed = []
    for values in quantities:
        if values.name in sample and values.data is sample[values.name].data:
            stored_names.append(str(values.name))
        else:
            computed.append(Trace(values, values))
    stored = [Trace(sample[name], context.draws[name]) for name in dict.fromkeys(stored_names)]
    start = context.warmup_count
    return [Trace(trace.sample[:, start:], trace.full[:, start:]) for trace in stored + computed]


def read_report(idata: Container, group_name: str) -> str:
    """Return the report that is stored with a group."""
    group = read_group(idata, group_name)
    attrs = {} if group is None else group.attrs
    return attrs.get("report", f"idata.{group_name} was stored with no report of its checks.")


def describe_findings(screening: Screening, draws: xr.Dataset) -> Iterator[str]:
    """Generate a sentence for each problem that ``screening`` found in ``draws``."""
    if screening.burn_in:
        dropped = format_count(screening.burn_in, "draw").removeprefix("1 ")
        yield f"Dropped the first {dropped} of each chain as burn-in."
    for chain in draws["chain"].values[list(screening.dropped_chains)]:
        yield f"Dropped chain {chain}, which is stuck in a mode that has no mass."
    if len(screening.mode_masses) > 1:
        masses = ", ".join(f"{mass:.3g}" for mass in screening.mode_masses)
        yield f"The chains are stuck in different modes, which were weighted by mass: {masses}."
    if screening.unweighed:
        yield "The chains are stuck in different modes of unknown mass, and were pooled."
    if screening.missed_modes:
        yield (
            "There may be modes that no chain found, as with label switching. Order a mixture's "
            "components, or run more chains."
        )
    if screening.corrected:
        yield "The draws are not from the posterior. They were corrected."


def describe_checks(
    context: PosteriorContext, metadata: ScoreMetadata, screening: Screening
) -> Iterator[str]:
    """Generate the lines on the origin of the scores, and on which checks ran."""
    completed = list(screening.checked)
    skipped = [name for name in CHECK_NAMES if name not in completed]
    if is_thinned(context.draws):
        skipped.append("convergence")
    if compared_with := metadata.attrs.get("compared_with"):
        completed.append(f"the model against the stored {compared_with}")
    else:
        skipped.append(MODEL_CHECK)

    if metadata.data_note:
        yield metadata.data_note
    if metadata.density is None:
        suffix = "" if context.model is None else ", and not those of the model passed"
        yield f"Used the stored scores{suffix}."
    if completed:
        yield f"Checked: {', '.join(completed)}."
    if skipped:
        yield f"Not checked: {', '.join(skipped)}."
