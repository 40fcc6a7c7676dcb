"""Balanced thinning of a chunked posterior."""

from collections.abc import Sequence

import numpy as np

from pymc_stein.core.thinning.balanced import CANDIDATES_PER_THINNED_DRAW
from pymc_stein.core.thinning.histograms import HistogramPlan
from pymc_stein.core.thinning.thin import ThinningRequest
from pymc_stein.pipeline.chunked.posterior import ChunkedPosterior, Partition
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.pipeline.thinning import ThinningResult, build_thinning_inputs
from pymc_stein.runtime.dask_tasks import (
    broadcast_object,
    compute_tasks,
    create_task,
    reduce_tasks,
    sum_arrays,
)


def thin_chunked(
    context: PosteriorContext, thinning: ThinningRequest, names: Sequence[str] | None
) -> tuple[ScoredPosterior, ThinningResult]:
    """Return a sample of the draws, and a selection from it that matches all their histograms."""
    min_sample_count = CANDIDATES_PER_THINNED_DRAW * thinning.thinned_count
    posterior = ChunkedPosterior(context, names or (), min_sample_count=min_sample_count)
    return posterior.retry_on_missing_score(lambda: thin_sample(posterior, thinning, names))


def thin_sample(
    posterior: ChunkedPosterior, thinning: ThinningRequest, names: Sequence[str] | None
) -> tuple[ScoredPosterior, ThinningResult]:
    sample = posterior.build_sample()
    inputs = build_thinning_inputs(sample, names)
    validated = inputs.validated
    # More draws do not reduce the error of biased ones, which lies in the correction.
    if posterior.stride > 1 and not validated.screening.corrected:
        values, _ = inputs.get_marginals()
        plan = HistogramPlan(validated, inputs.weighted_sample, values)
        plan_handle = broadcast_object(plan)
        start = posterior.stride * validated.screening.burn_in
        tasks = [
            create_task(sum_partition_histograms, plan_handle, partition, names)
            for partition in posterior.create_score_tasks(posterior.make_partitions(start))
        ]
        (sums,) = compute_tasks([reduce_tasks(sum_arrays, tasks)])
        means = sums / (posterior.draw_count - start)
        inputs.histograms = plan.build_histograms(means, validated, inputs.weighted_sample)
    return sample, ThinningResult.from_request(thinning, inputs, 0)


def sum_partition_histograms(
    plan: HistogramPlan, partition: Partition, names: Sequence[str] | None
) -> np.ndarray:
    scored = partition.to_scored_draws()
    values, _ = scored.stack_marginals(names)
    return plan.compute_sums(scored.arrays, values[..., :])
