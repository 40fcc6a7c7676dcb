"""Get the scores of the group of draws whose kernel Stein discrepancy is requested."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import xarray as xr

from pymc_stein.errors import ModelMismatchError
from pymc_stein.graphs.evaluate.options import EvalOptions
from pymc_stein.groups.container import Container, create_container_like
from pymc_stein.groups.read import require_draws
from pymc_stein.groups.thinned import read_thinned
from pymc_stein.model.front_ends.model_lookup import AnyModel, find_model
from pymc_stein.pipeline.chunked.posterior import ChunkedPosterior
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scoring.sampled_model import require_sampled_model
from pymc_stein.pipeline.scoring.score_arrays import ScoreArrays
from pymc_stein.pipeline.scoring.target_scores import format_mismatch_note, get_target_scores
from pymc_stein.results.report import log_report


class GroupScores(NamedTuple):
    """A group's draws and scores. If it is ``chunked``, the scores are those of a sample."""

    draws: xr.Dataset
    scores: ScoreArrays
    chunked: ChunkedPosterior | None


def get_group_scores(
    idata: Container,
    group: str,
    model: AnyModel,
    evaluation: EvalOptions,
    is_weighted: bool = False,
) -> GroupScores:
    """Score ``group`` of ``idata`` under ``model``. Warn if another model was sampled."""
    pymc_model = find_model(model, idata)
    if group == "thinned_posterior":
        draws = read_thinned(idata)["posterior"]
    else:
        draws = require_draws(idata, group, lazily=group == "posterior" and not is_weighted)
    context = PosteriorContext(idata, pymc_model, draws, 0, evaluation)

    chunked = None
    if context.is_chunked:
        chunked, mismatch_note = score_chunked_posterior(context)
        scores = chunked.sample_scores
    else:
        scores, mismatch_note = get_target_scores(context, group, is_weighted)
    if mismatch_note:
        warnings.warn(mismatch_note, UserWarning, stacklevel=4)
    # The discrepancy is a float, with no report to hold this note.
    if scores.metadata.data_note:
        log_report(scores.metadata.data_note)
    return GroupScores(draws, scores, chunked)


def score_chunked_posterior(context: PosteriorContext) -> tuple[ChunkedPosterior, str]:
    """Return the scored posterior, and a note if another model was sampled."""
    try:
        if context.model is not None:
            context = replace(context, model=require_sampled_model(context, context.model))
        return ChunkedPosterior(context, use_stored_scores=context.model is None), ""
    except ModelMismatchError as error:
        # With no stored groups, nothing contradicts the model.
        context = replace(context, idata=create_container_like(context.idata, {}))
        return ChunkedPosterior(context), format_mismatch_note(error)
