"""Compute a model's evidence from its draws, or raise the reason that it has none."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pymc as pm
import xarray as xr

from pymc_stein.core import evidence
from pymc_stein.errors import SteinError
from pymc_stein.graphs.inspect import is_continuous
from pymc_stein.groups.chunked import load_dataset
from pymc_stein.model.evidence.likelihood_data import hash_likelihood_data, hash_observations
from pymc_stein.model.evidence.prior_mass import MassFactor, compute_prior_mass
from pymc_stein.model.normalization import find_component_rvs, has_custom_logp, raise_evidence_error
from pymc_stein.model.scores import ModelScores
from pymc_stein.model.smoothness import REASON_CONSTANT, REASON_ON_BOUND, REASON_PLACEHOLDER
from pymc_stein.model.symmetry import find_unvisited_symmetry
from pymc_stein.model.variables import get_sampled_variables
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.pipeline.scoring.sampled_model import require_sampled_model
from pymc_stein.pipeline.scoring.score_cache import get_or_compute_scores
from pymc_stein.pipeline.scoring.sources import convert_cached_scores
from pymc_stein.results.evidence import Evidence
from pymc_stein.runtime.slicing import compute_stride

MAX_DIM = 5000  # Above this, no proposal overlaps a posterior that is not Gaussian.
# Above either limit, every k-th draw is used.
MAX_DRAWS = 200_000
MAX_ELEMENTS = 2e7
UNKNOWN_DENSITY_REASONS = (REASON_CONSTANT, REASON_ON_BOUND, REASON_PLACEHOLDER)


def compute_evidence(
    context: PosteriorContext, model: pm.Model, rng: np.random.Generator
) -> Evidence:
    """Estimate the log evidence of ``model``, with its prior normalized.

    Stored scores are never used, since their model may have had other constants.
    """
    has_divergences = context.divergence_count > 0
    model = require_sampled_model(context, model)
    variables = get_sampled_variables(model, context.draws)
    draws = subsample_for_evidence(context.draws, [rv.name for rv in variables])
    context = replace(context, model=model, draws=draws)
    prior_factors = compute_prior_mass(model, variables, draws, rng)
    cached = get_or_compute_scores(context)
    scores = convert_cached_scores(context, cached)
    require_complete_density(cached.scores, cached.get_reasons())
    scored = ScoredPosterior(draws, scores.to_draws(), scores.metadata, context)

    # In the estimator's points, the coordinates that have a score come first.
    order = np.argsort(~scores.metadata.is_smooth, kind="stable")
    density = cached.scores.density
    discrete_inputs = [variable for variable in density.inputs if not is_continuous(variable)]
    is_discrete = density.make_coordinate_mask(discrete_inputs)
    variable_sizes = [columns.stop - columns.start for columns in density.input_slices]

    def evaluate_logp(points: np.ndarray) -> np.ndarray:
        logp, *_ = density(points[:, order.argsort()], progress="Evaluating the proposal")
        return logp

    value, mcse, screening = evidence.estimate_log_evidence(
        scored.arrays,
        evaluate_logp,
        is_discrete[order],
        np.repeat(variable_sizes, variable_sizes)[order],
        scores.metadata.coordinate_labels[order],
        has_divergences,
        rng,
    )
    notes = generate_evidence_notes(model, prior_factors)
    report = scored.build_report("Evidence from", screening, notes)
    value -= sum(factor.log_mass for factor in prior_factors)
    mcse = math.hypot(mcse, *(factor.error for factor in prior_factors))
    return Evidence(value, mcse, hash_observations(model), report, hash_likelihood_data(model))


def subsample_for_evidence(draws: xr.Dataset, free_names: list[str]) -> xr.Dataset:
    """Load every k-th draw. Raise ``SteinError`` for too many parameters or too few draws."""
    chain_count = draws.sizes["chain"]
    draw_count = draws.sizes["draw"]
    dim = sum(draws[name][0, 0].size for name in free_names)
    if dim > MAX_DIM:
        raise SteinError(
            f"The model has {dim:,} parameters, and the limit for an evidence is {MAX_DIM:,}. Sum "
            "or integrate some of them out, or compare the models with az.loo."
        )
    if chain_count * draw_count < evidence.MIN_DRAW_COUNT:
        raise SteinError(
            f"Too few draws for an evidence: the posterior has {chain_count * draw_count}, and "
            f"log_evidence needs at least {evidence.MIN_DRAW_COUNT}. Increase draws in pm.sample."
        )
    max_sample_count = int(min(MAX_DRAWS, MAX_ELEMENTS / max(dim, 1)))
    stride = compute_stride(chain_count, draw_count, max_sample_count)
    return load_dataset(draws.isel(draw=slice(None, None, stride)))


def require_complete_density(scores: ModelScores, reasons: dict[str, str]) -> None:
    """Raise ``SteinError`` if part of the density is unknown, or the draws miss a mirror mode."""
    for rv in scores.variables:
        if reasons.get(rv.name) in UNKNOWN_DENSITY_REASONS:
            hint = "Reparameterize it, or compare the models with az.loo."
            raise_evidence_error(rv, reasons[rv.name], hint)
    if not scores.density.is_complete:
        raise SteinError("A Simulator has no density, so there is no evidence. Use pm.sample_smc.")
    if symmetry := find_unvisited_symmetry(scores):
        raise SteinError(
            f"The density is the same after {symmetry}, but no chain went there. "
            f"{evidence.SYMMETRY_HINT}"
        )


def generate_evidence_notes(model: pm.Model, factors: list[MassFactor]) -> Iterator[str]:
    """Generate the report's notes on the prior mass ``factors`` and on user-defined densities."""
    for factor in factors:
        names = " and ".join(map(repr, factor.names))
        mass = np.exp(factor.log_mass)
        note = f"The transform of {names} leaves {mass:.4g} of its prior, now scaled to 1."
        if factor.draw_count:
            note += f" That mass is from {factor.draw_count:,} prior draws; the MCSE includes it."
        if factor.is_hierarchical:
            note += " It truncates the joint prior, so it can change the hyperpriors too."
        yield note
    custom = [
        rv for rv in model.observed_RVs if any(map(has_custom_logp, find_component_rvs(model, rv)))
    ]
    for kind, terms in (("Potential", model.potentials), ("custom density", custom)):
        for term in terms:
            yield f"The {kind} {term.name!r} was counted as likelihood, with its constants."
