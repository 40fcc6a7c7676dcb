"""Means of a chunked posterior: slopes are fitted on its sample, and applied to each partition."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import xarray as xr

from pymc_stein.core.checks.modes import Mode
from pymc_stein.core.checks.screening import ValidatedDraws
from pymc_stein.core.control_variates import estimators
from pymc_stein.core.control_variates.estimators import FittedControls
from pymc_stein.core.control_variates.options import MAX_FIXED_CONTROLS
from pymc_stein.core.control_variates.partial_sums import (
    ResidualSums,
    compute_segment_plain_mean,
    pool_plain_means,
)
from pymc_stein.core.operator.polynomials import count_terms
from pymc_stein.core.stats.plain_mean import PlainMean, QuantityMetadata
from pymc_stein.groups.chunked import count_draw_bytes, create_partition_tasks
from pymc_stein.groups.labels import align_to_draws
from pymc_stein.model.quantities.fn import QuantityEvaluator
from pymc_stein.pipeline.chunked.posterior import ChunkedPosterior, Partition
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.controls import ControlRequest, require_gradient
from pymc_stein.pipeline.means import attach_level_sets, build_estimate, estimate_means
from pymc_stein.pipeline.quantities.request import QuantityRequest, QuantityValues
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.results.estimate import Estimate
from pymc_stein.runtime.dask_tasks import broadcast_object, compute_tasks, create_task, reduce_tasks

# The regression on the sample only has to precondition the one on all the draws.
DRAWS_PER_CONTROL = 4
ARRAY_NAME = " "  # For a DataArray that is partitioned as a Dataset. No dim has this name.


@dataclass(frozen=True)
class PartitionSums:
    """The sums over some partitions, for some columns.

    Attributes
    ----------
    plain
        Each partition's plain means, over all its chains.
    mode_plain, mode_residuals
        For each mode, its partitions' plain means and its residual sums, without burn-in.
    is_undefined
        Shape (column,). Whether a value is not finite.
    """

    plain: list
    mode_plain: list[list]
    mode_residuals: list[ResidualSums]
    is_undefined: np.ndarray

    def __add__(self, other: "PartitionSums") -> "PartitionSums":
        return PartitionSums(
            plain=self.plain + other.plain,
            mode_plain=list(map(operator.add, self.mode_plain, other.mode_plain)),
            mode_residuals=list(map(operator.add, self.mode_residuals, other.mode_residuals)),
            is_undefined=self.is_undefined | other.is_undefined,
        )


@dataclass(frozen=True)
class ResidualJob:
    """What a worker needs to sum the residuals of ``columns``. Both counts are per chain."""

    columns: slice
    metadata: QuantityMetadata
    modes: Sequence[Mode]
    fitted_controls: Sequence[FittedControls]
    burn_in_count: int
    draw_count: int


class PartitionedQuantities:
    """Sum the residuals of the requested quantities over all partitions, for ``MeanEstimator``.

    ``data_arrays`` are the entries of ``fn`` that the user computed, aligned to all the draws.
    """

    def __init__(
        self,
        posterior: ChunkedPosterior,
        request: QuantityRequest,
        controls: ControlRequest,
        data_arrays: Mapping[str, xr.DataArray],
        quantities: QuantityValues,
        validated: ValidatedDraws,
    ) -> None:
        self.posterior = posterior
        self.stride = posterior.stride
        self.data_arrays = data_arrays
        self.metadata = quantities.metadata
        self.modes = validated.modes
        self.is_undefined = quantities.is_undefined.copy()
        self.plain_means: list[PlainMean] = []
        # Burn-in counts toward the plain mean alone, so it has partitions of its own.
        self.burn_in_count = self.stride * validated.screening.burn_in
        self.partitions = posterior.make_partitions(self.burn_in_count)
        if self.burn_in_count:
            self.partitions = posterior.make_partitions(0, self.burn_in_count) + self.partitions
        # The user's arrays are sent with each partition, and not with the request.
        request = request.replace_functions(dict.fromkeys(data_arrays, xr.DataArray()))
        # Sent together, so that both refer to one copy of the model.
        self.requests_handle = broadcast_object((request, controls))

    def sum_residuals(
        self, columns: slice, controls: Sequence[FittedControls]
    ) -> list[tuple[PlainMean, ResidualSums]]:
        """Return each mode's plain means and residual sums of ``columns``, over all the draws."""
        job = ResidualJob(
            columns=columns,
            metadata=self.metadata[columns],
            modes=self.modes,
            fitted_controls=controls,
            burn_in_count=self.burn_in_count,
            draw_count=self.posterior.draw_count,
        )
        job_handle = broadcast_object(job)
        score_tasks = self.posterior.create_score_tasks(self.partitions)
        array_tasks = [
            create_partition_tasks(array.to_dataset(name=ARRAY_NAME), self.partitions)
            for array in self.data_arrays.values()
        ]
        tasks = [
            create_task(sum_partition, job_handle, self.requests_handle, *arguments)
            for arguments in zip(self.partitions, score_tasks, *array_tasks, strict=True)
        ]
        (sums,) = compute_tasks([reduce_tasks(merge_partition_sums, tasks)])

        self.is_undefined[columns] |= sums.is_undefined
        self.plain_means.append(pool_plain_means(sums.plain, [part.plain for part in controls]))
        by_mode = zip(controls, sums.mode_plain, sums.mode_residuals, strict=True)
        return [
            (pool_plain_means(segments, [fitted.plain]), residuals)
            for fitted, segments, residuals in by_mode
        ]

    def get_plain_mean(self) -> PlainMean:
        return PlainMean.concatenate_records(self.plain_means)


def estimate_chunked_means(
    context: PosteriorContext, request: QuantityRequest, controls: ControlRequest
) -> tuple[ScoredPosterior, Estimate]:
    """Return a sample of the draws, and the estimated means over all of them."""
    posterior = create_chunked_posterior(context, request, controls)
    return posterior.retry_on_missing_score(
        lambda: estimate_by_partitions(posterior, request, controls)
    )


def create_chunked_posterior(
    context: PosteriorContext, request: QuantityRequest, controls: ControlRequest
) -> ChunkedPosterior:
    """Sample the draws on which the slopes would be fitted in memory, if they are not too large."""
    draws = context.draws
    input_names = QuantityEvaluator(request.model, draws).list_stored_inputs(request.functions)
    data_arrays = request.data_arrays
    functions = {name: fn for name, fn in request.functions.items() if name not in data_arrays}
    first_draw_evaluator = QuantityEvaluator(request.model, draws.isel(draw=slice(1)))
    first_values = first_draw_evaluator.evaluate_functions(functions)
    element_count = sum(values[0].size for values in first_values.values())
    element_count += sum(array.size for array in data_arrays.values()) // context.sample_count

    min_sample_count = 0
    if controls.options.estimator_name == "least squares":
        control_count = count_terms(count_draw_bytes(draws) // 8, controls.options.order or 0)
        min_sample_count = DRAWS_PER_CONTROL * min(control_count, MAX_FIXED_CONTROLS)
    return ChunkedPosterior(
        context,
        [*request.names, *input_names],
        computed_element_count=element_count,
        min_sample_count=min_sample_count,
        max_sample_count=estimators.MAX_FITTED_DRAWS,
    )


def estimate_by_partitions(
    posterior: ChunkedPosterior, request: QuantityRequest, controls: ControlRequest
) -> tuple[ScoredPosterior, Estimate]:
    sample = posterior.build_sample()
    if posterior.stride == 1:
        return sample, estimate_means(sample, request, controls)
    require_gradient(sample.metadata)
    data_arrays = {
        name: align_to_draws(name, array, posterior.draws)
        for name, array in request.data_arrays.items()
    }
    sampled_arrays = {
        name: array[:, :: posterior.stride].compute() for name, array in data_arrays.items()
    }
    sample_request = request.replace_functions(sampled_arrays)
    quantities = sample_request.evaluate_quantities(sample, for_means=True)
    estimator = controls.build_estimator(sample)
    metadata = attach_level_sets(sample, quantities, estimator)
    partitions = PartitionedQuantities(
        posterior, request, controls, data_arrays, quantities, estimator.validated
    )
    estimates = estimator.estimate_means(quantities.values, metadata, partitions)
    quantities = replace(quantities, is_undefined=partitions.is_undefined)
    return sample, build_estimate(sample, quantities, estimator, estimates)


def sum_partition(
    job: ResidualJob,
    requests: tuple[QuantityRequest, ControlRequest],
    draw_slice: slice,
    partition: Partition,
    *data_arrays: xr.Dataset,
) -> PartitionSums:
    """Sum one ``partition``, which is ``draw_slice`` of each chain, on a worker."""
    request, controls = requests
    arrays = zip(request.data_arrays, data_arrays, strict=True)
    request = request.replace_functions({name: array[ARRAY_NAME] for name, array in arrays})
    draws = controls.prepare_draws(partition.to_scored_draws())
    all_values, is_undefined = request.evaluate_columns(partition.draws)
    values = all_values[..., job.columns]
    plain = [compute_segment_plain_mean(values, job.metadata, draws)]

    start = draw_slice.start - job.burn_in_count
    length = job.draw_count - job.burn_in_count
    mode_plain: list[list] = []
    mode_residuals = []
    for mode, fitted in zip(job.modes, job.fitted_controls, strict=True):
        if start < 0:
            mode_plain.append([])
            mode_residuals.append(ResidualSums())
            continue
        mode_draws = draws[mode.chain_indices]
        mode_values = values[mode.chain_indices]
        if mode_draws is draws:
            mode_plain.append(plain)
        else:
            mode_plain.append([compute_segment_plain_mean(mode_values, job.metadata, mode_draws)])
        mode_residuals.append(fitted.compute_sums(mode_draws, mode_values, start, length))
    return PartitionSums(plain, mode_plain, mode_residuals, is_undefined[job.columns])


def merge_partition_sums(*sums: PartitionSums) -> PartitionSums:
    return reduce(operator.add, sums)
