"""Get a posterior's scores from the stored group, or else from the model."""

from dataclasses import replace
from typing import NamedTuple

import pymc as pm
import xarray as xr

from pymc_stein.groups.fingerprints import get_fingerprinted_names
from pymc_stein.groups.stored_results import read_scores
from pymc_stein.model.stored_data import describe_restored_data
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scoring.sampled_model import ModelProbe
from pymc_stein.pipeline.scoring.score_arrays import ScoreArrays
from pymc_stein.pipeline.scoring.score_cache import (
    CachedScores,
    cache_scores,
    get_or_compute_scores,
)

# Conditioning on variables copies the arrays. Above this size, the cache drops its own.
MAX_CACHED_BYTES_WITH_COPIES = 1e8


class StoredScores(NamedTuple):
    """The ``stein_scores`` group, which may be chunked, and the model that was verified with it."""

    group: xr.Dataset
    model: pm.Model | None = None
    data_note: str = ""

    @property
    def free_names(self) -> list[str]:
        return get_fingerprinted_names(self.group)

    def load_arrays(self, stride: int = 1) -> ScoreArrays:
        """Load the scores of every ``stride``-th draw."""
        scores = ScoreArrays.from_group(self.group.isel(draw=slice(None, None, stride)))
        return scores.replace_metadata(model=self.model, data_note=self.data_note)


def get_scores(context: PosteriorContext, is_weighted: bool = False) -> ScoreArrays:
    """Return the stored scores if they belong to the draws, and otherwise compute them.

    Weighted draws may come from any model, so ``idata`` says nothing about the one passed.
    """
    if is_weighted and context.model is not None:
        return convert_cached_scores(context, get_or_compute_scores(context), was_sampled=False)
    stored = read_stored_scores(context)
    return compute_sampled_scores(context) if stored is None else stored.load_arrays()


def read_stored_scores(context: PosteriorContext) -> StoredScores | None:
    """Read the stored scores of the draws, if any. Raise if the context's model gives others."""
    group = read_scores(context.idata, context.draws, context.warmup_count)
    if group is None:
        return None
    if context.model is None:
        return StoredScores(group)
    probe = ModelProbe(context)
    # Reading them again would hash every draw again.
    probe.scores = group.isel(draw=slice(context.warmup_count, None))
    verified = probe.verify_model(context.model.root)
    return StoredScores(group, verified.model, verified.data_note)


def compute_sampled_scores(context: PosteriorContext) -> ScoreArrays:
    """Evaluate the model with the data that were fitted. Raise if it is not the one sampled."""
    if context.model is not None:
        context = replace(context, model=ModelProbe(context).find_model(context.model.root))
    return convert_cached_scores(context, get_or_compute_scores(context))


def convert_cached_scores(
    context: PosteriorContext, cached: CachedScores, was_sampled: bool = True
) -> ScoreArrays:
    """Convert ``cached`` to arrays. If its model ``was_sampled``, verify that against ``idata``."""
    evaluated = cached.scores
    compared_with = evaluated.validate_model(context.idata) if was_sampled else ""
    attrs = cached.fingerprint_attrs | {"compared_with": compared_with}
    conditioned = cached.get_reasons()
    if conditioned and evaluated.x.nbytes > MAX_CACHED_BYTES_WITH_COPIES:
        cache_scores(context.idata, None)
    return ScoreArrays.from_model_scores(evaluated, conditioned, attrs).replace_metadata(
        density=evaluated.density,
        model=evaluated.model,
        data_note=describe_restored_data(evaluated.model),
    )
