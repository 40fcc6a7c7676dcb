"""Scores of draws under a target model, which need not be the one that was sampled."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xarray as xr

from pymc_stein.errors import ModelMismatchError, SteinError
from pymc_stein.groups.read import read_draws, read_posterior, require_draws
from pymc_stein.groups.stored_results import read_scores
from pymc_stein.groups.thinned import get_source_indices
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scoring.sampled_model import ModelProbe, require_sampled_model
from pymc_stein.pipeline.scoring.score_arrays import ScoreArrays, ScoreMetadata
from pymc_stein.pipeline.scoring.score_cache import get_or_compute_scores
from pymc_stein.pipeline.scoring.sources import convert_cached_scores


class TargetScores(NamedTuple):
    """The scores, and a note if ``idata`` shows that another model was sampled."""

    scores: ScoreArrays
    mismatch_note: str = ""


def get_target_scores(
    context: PosteriorContext, group: str = "posterior", is_weighted: bool = False
) -> TargetScores:
    """Score the context's draws, which are ``group`` of its ``idata``.

    With no model, stored scores are used. A model takes the data that were fitted, unless it is
    the target of weighted draws.
    """
    if context.model is None and (stored := read_group_scores(context, group)) is not None:
        return TargetScores(ScoreArrays.from_group(stored))

    sampled_context = None
    if context.model is not None and not is_weighted:
        posterior = read_draws(context.idata, "posterior")
        if posterior is not None:
            probe = ModelProbe(replace(context, draws=posterior))
            context = replace(context, model=probe.find_model(context.model.root))
            sampled_context = replace(context, draws=posterior)
    cached = get_or_compute_scores(context)
    scores = convert_cached_scores(context, cached, was_sampled=False)
    if group == "posterior" and sampled_context is not None:
        try:
            cached.scores.validate_model(context.idata)
            require_sampled_model(sampled_context, cached.scores.model)
        except ModelMismatchError as error:
            return TargetScores(scores, format_mismatch_note(error))
    return TargetScores(scores)


def read_group_scores(context: PosteriorContext, group: str) -> xr.Dataset | None:
    """Read the stored scores of the posterior, or those of the draws that thinning selected."""
    idata = context.idata
    if group == "posterior":
        return read_scores(idata, context.draws, 0)
    if group != "thinned_posterior":
        return None
    includes_warmup = get_source_indices(context.draws, require_draws(idata, lazily=True)) is None
    source_draws, warmup_count = read_posterior(idata, includes_warmup, lazily=True)
    scores = read_scores(idata, source_draws, warmup_count)
    indices = get_source_indices(context.draws, source_draws)
    return None if scores is None or indices is None else scores.isel(indices)


def format_mismatch_note(error: ModelMismatchError) -> str:
    return f"This is not the model that was sampled, so the sampler may not be at fault. {error}"


def find_shared_smooth_mask(target: ScoreMetadata, reference: ScoreMetadata) -> np.ndarray:
    """Return the (coordinate,) mask of ``reference``'s scores, which ``target`` must also have."""
    if not np.array_equal(target.coordinate_labels, reference.coordinate_labels):
        raise SteinError(
            f"scale_from has other variables than idata: {reference.free_names} with "
            f"{len(reference.is_smooth):,} elements, and {target.free_names} with "
            f"{len(target.is_smooth):,}. Pass a fit of the same model."
        )
    is_smooth = reference.is_smooth
    if not is_smooth.any() or not target.is_smooth[is_smooth].all():
        name, reason = next(iter((target.conditioned or reference.conditioned).items()))
        raise SteinError(
            "These draws have no score in the coordinates that the discrepancy would use: for "
            f"{name!r}, {reason}. Compare the draws' marginals with ArviZ instead."
        )
    return is_smooth
