"""A posterior too large for memory: a sample in this process, and partitions on Dask's workers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import xarray as xr

from pymc_stein.groups.chunked import (
    compute_sample_stride,
    count_draw_bytes,
    create_partition_tasks,
    make_partition_slices,
)
from pymc_stein.groups.container import create_container_like, read_group
from pymc_stein.groups.read import read_draws
from pymc_stein.groups.stored_results import make_fingerprint_attrs
from pymc_stein.groups.thinned import DATA_GROUPS
from pymc_stein.model.density import LogDensity
from pymc_stein.model.scores import ModelScores
from pymc_stein.model.smoothness import REASON_CONSTANT, find_conditioned_variables
from pymc_stein.model.variables import get_sampled_variables, require_model
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scored_draws import ScoredDraws, ScoredPosterior
from pymc_stein.pipeline.scoring.sampled_model import ModelProbe
from pymc_stein.pipeline.scoring.score_arrays import ScoreArrays
from pymc_stein.pipeline.scoring.sources import compute_sampled_scores, read_stored_scores
from pymc_stein.runtime.dask_tasks import broadcast_object, create_task, persist_arrays

Result = TypeVar("Result")
MAX_SAMPLED_DRAWS = 32_000  # More draws detect smaller biases, but use the caller's memory.


class MissingScoreError(Exception):
    """A partition has no score for some variables that had one in the sample."""


@dataclass(frozen=True, eq=False)
class Partition:
    """Consecutive draws of every chain, with their scores."""

    draws: xr.Dataset
    scores: ScoreArrays

    def to_scored_draws(self) -> ScoredDraws:
        return ScoredDraws(self.draws, self.scores.to_draws(), self.scores.metadata)


class ChunkedPosterior:
    """Load and score every ``stride``-th draw, on which the model is verified once.

    Parameters
    ----------
    context
        Its draws are Dask arrays, with no warm-up.
    names
        The variables to read besides the free ones.
    computed_element_count
        The number of values that the caller will compute for each draw.
    min_sample_count, max_sample_count
        Bounds on the size of the sample. Large draws make it smaller than the upper bound.
    use_stored_scores
        Whether to read a ``stein_scores`` group that matches the draws.
    """

    def __init__(
        self,
        context: PosteriorContext,
        names: Iterable[str] = (),
        *,
        computed_element_count: int = 0,
        min_sample_count: int = 0,
        max_sample_count: int | None = None,
        use_stored_scores: bool = True,
    ) -> None:
        self.context = context
        self.stored = read_stored_scores(context) if use_stored_scores else None
        if self.stored is None:
            model = ModelProbe(context).find_model(require_model(context.model))
            context = replace(context, model=model)
            free_names = [rv.name for rv in get_sampled_variables(model, context.draws)]
        else:
            free_names = self.stored.free_names
        self.draws = context.draws[list(dict.fromkeys([*free_names, *names]))]
        self.draw_count = context.draws.sizes["draw"]
        self.bytes_per_draw = count_draw_bytes(self.draws) + 8 * computed_element_count
        self.stride = compute_sample_stride(
            self.draws, self.bytes_per_draw, min_sample_count, max_sample_count or MAX_SAMPLED_DRAWS
        )
        strided = {"draw": slice(None, None, self.stride)}
        self.sample_draws = context.draws.isel(strided).assign(self.draws.isel(strided).compute())
        if self.stored is None:
            self.sample_scores = compute_sampled_scores(self.build_sample_context(context))
        else:
            self.sample_scores = self.stored.load_arrays(self.stride)

    def build_sample_context(self, context: PosteriorContext) -> PosteriorContext:
        """Pair the sample with the groups that verify the model, cut to the same draws."""
        idata = context.idata
        groups = {
            name: group for name in DATA_GROUPS if (group := read_group(idata, name)) is not None
        }
        stats = read_draws(idata, "sample_stats")
        if stats is not None:
            if stats.get_index("draw").equals(context.draws.get_index("draw")):
                stats = stats.isel(draw=slice(None, None, self.stride))
            groups["sample_stats"] = stats
        return replace(
            context,
            idata=create_container_like(idata, groups),
            draws=self.sample_draws,
            evaluation=replace(context.evaluation, use_workers=True),
        )

    def build_sample(self) -> ScoredPosterior:
        scores = self.sample_scores
        return ScoredPosterior(
            self.sample_draws, scores.to_draws(), scores.metadata, self.context, self.stride
        )

    @cached_property
    def density_handle(self) -> Any:
        """The density, sent to the workers once for all tasks."""
        return broadcast_object(self.sample_scores.metadata.density).persist()

    def make_partitions(self, start: int = 0, stop: int | None = None) -> list[slice]:
        """Split the draw indices from ``start`` to ``stop`` into slices that fit a worker."""
        stop = self.draw_count if stop is None else stop
        return make_partition_slices(start, stop, self.draws.sizes["chain"], self.bytes_per_draw)

    def create_score_tasks(self, partitions: Sequence[slice]) -> list[Any]:
        """Create a task that returns a ``Partition`` for each of some consecutive slices."""
        draw_tasks = create_partition_tasks(self.draws, partitions)
        if self.stored is not None:
            score_tasks = create_partition_tasks(self.stored.group, partitions)
            pairs = zip(draw_tasks, score_tasks, strict=True)
            return [create_task(load_partition, draws, scores) for draws, scores in pairs]
        conditioned = broadcast_object(self.sample_scores.metadata.conditioned)
        attrs = broadcast_object(self.sample_scores.metadata.attrs)
        return [
            create_task(score_partition, self.density_handle, conditioned, attrs, draws)
            for draws in draw_tasks
        ]

    def retry_on_missing_score(self, compute_result: Callable[[], Result]) -> Result:
        """Call ``compute_result`` until every partition conditions on the same variables."""
        while True:
            try:
                return compute_result()
            except MissingScoreError as error:
                self.sample_scores = self.sample_scores.condition_on(*error.args)

    def compute_all_scores(self) -> ScoreArrays:
        """Compute the scores of all the draws, as Dask arrays that stay on the workers."""
        import dask.array as da

        partitions = self.make_partitions()
        tasks = self.create_score_tasks(partitions)
        chain_count, _, coordinate_count = self.sample_scores.position.shape
        arrays = []
        shapes: list[tuple[int, ...]] = []
        for partition, task in zip(partitions, tasks, strict=True):
            shape = chain_count, partition.stop - partition.start
            arrays += [task.scores.position, task.scores.score, task.scores.logp]
            shapes += [(*shape, coordinate_count), (*shape, coordinate_count), shape]
        # One call for all three, so that each partition is scored once.
        persisted = persist_arrays(arrays, shapes)
        position, score, logp = (da.concatenate(persisted[start::3], axis=1) for start in range(3))
        metadata = self.sample_scores.metadata
        attrs = metadata.attrs | make_fingerprint_attrs(self.draws, 0, metadata.free_names)
        return ScoreArrays(position, score, logp, replace(metadata, attrs=attrs))


def load_partition(draws: xr.Dataset, stored_scores: xr.Dataset) -> Partition:
    return Partition(draws, ScoreArrays.from_group(stored_scores))


def score_partition(
    density: LogDensity, conditioned: Mapping[str, str], attrs: Mapping[str, Any], draws: xr.Dataset
) -> Partition:
    """Score ``draws`` on a worker. Raise if a variable outside ``conditioned`` has no score.

    The density brings its own graphs, since a worker may not know a custom distribution.
    """
    evaluated = ModelScores(density.space.model, draws, 0, density=density)
    reasons = {
        name: reason
        for name, reason in find_conditioned_variables(evaluated).items()
        if reason != REASON_CONSTANT
    }
    if reasons.keys() - conditioned.keys():
        raise MissingScoreError(reasons)
    return Partition(draws, ScoreArrays.from_model_scores(evaluated, conditioned, attrs))
