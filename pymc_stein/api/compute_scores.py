"""Compute the scores once, and store them with the draws."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from pymc_stein.core.checks.screening import Screening
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.groups.container import Container, replace_groups
from pymc_stein.groups.stored_results import SCORES_GROUP
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.model.signature import fingerprint_model
from pymc_stein.model.variables import get_sampled_variables, require_model
from pymc_stein.pipeline.chunked.posterior import ChunkedPosterior
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.reporting import build_report
from pymc_stein.pipeline.scoring.sources import compute_sampled_scores
from pymc_stein.runtime.progress import show_progress


@show_progress
def compute_scores(
    idata: Container,
    model: AnyModel = None,
    *,
    include_warmup: bool = False,
    extend_inferencedata: bool = True,
    progressbar: bool = True,
    backend: Backend = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Evaluate the gradient of the log density at each draw, and store it as ``stein_scores``.

    While that group matches the posterior, :func:`stein_thin` and :func:`zvcv` use it, so a
    saved result needs no model. A model that is passed must give these scores at a few draws,
    unless only its ``pm.Data`` values have changed.

    Parameters
    ----------
    idata
        The result of sampling.
    model
        The model that was sampled; by default, that of the ``with`` block.
    include_warmup
        Score the warm-up too. Its draws count back from -1.
    extend_inferencedata
        Whether to write the group into ``idata``.
    progressbar, backend, compile_kwargs
        As in :func:`stein_thin`.

    Returns
    -------
    xarray.Dataset
        ``position`` and ``score`` in the unconstrained space, and ``logp`` with the Jacobian.
        Each coordinate has its ``variable``, whether it is ``smooth``, and if not, the
        ``reason``; its score is then NaN.
    """
    context = PosteriorContext.from_arguments(
        idata, model, backend, compile_kwargs, include_warmup=include_warmup, allow_chunked=True
    )
    if context.is_chunked:
        posterior = ChunkedPosterior(context, use_stored_scores=False)
        # On a cluster, a missing score is raised only when the fingerprint reads the arrays.
        group = posterior.retry_on_missing_score(
            lambda: posterior.compute_all_scores().to_group(context.draws)
        )
        metadata = posterior.sample_scores.metadata
        sample = posterior.sample_draws
    else:
        scores = compute_sampled_scores(context)
        group = scores.to_group(context.draws)
        metadata = scores.metadata
        sample = context.draws

    report = build_report("Scores of", context, metadata, Screening(), sample=sample)
    group.attrs["report"] = str(report)
    # These identify the model even after posterior prediction has overwritten the stored data.
    sampled_model = require_model(metadata.model)
    variables = get_sampled_variables(sampled_model, context.draws)
    if fingerprint := fingerprint_model(sampled_model, variables):
        group.attrs.update(graph_fingerprint=fingerprint.graph, data_fingerprint=fingerprint.data)
    if extend_inferencedata:
        replace_groups(idata, {SCORES_GROUP: group})
    # The result shares no array with the cache or with the stored group.
    return group.copy(deep=True)
