"""Cache the last model evaluated on each ``idata``, so that the next call can reuse its scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr

from pymc_stein.graphs.evaluate.numpy_program import NumpyProgram
from pymc_stein.graphs.evaluate.options import DEFAULT_EVALUATION, EvalOptions
from pymc_stein.graphs.inspect import get_scalar_op_name
from pymc_stein.groups.chunked import is_chunked
from pymc_stein.groups.container import Container, read_group
from pymc_stein.groups.read import SAMPLE_DIMS
from pymc_stein.groups.stored_results import make_fingerprint_attrs
from pymc_stein.model.density import LogDensity
from pymc_stein.model.scores import PROBE_DRAW_COUNT, ModelScores, SamplerScores
from pymc_stein.model.signature import compute_model_signature, hash_value
from pymc_stein.model.smoothness import find_conditioned_variables
from pymc_stein.model.variables import get_sampled_variables, require_model
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.runtime.slicing import subsample_evenly

CACHE_ATTRIBUTE = "_pymc_stein_cache"


class CachedScores(NamedTuple):
    """An evaluated model.

    Attributes
    ----------
    get_reasons
        Return the variables that have no usable score, each with the reason.
    fingerprint_attrs
        The attrs that identify the draws at which it was evaluated.
    """

    scores: ModelScores
    get_reasons: Callable[[], dict[str, str]]
    fingerprint_attrs: dict[str, Any]


class DensityKey(NamedTuple):
    """Everything that a ``LogDensity`` depends on."""

    free_names: list[str]
    evaluation: EvalOptions
    model_signature: Any

    @classmethod
    def from_model(
        cls, model: pm.Model, draws: xr.Dataset, evaluation: EvalOptions
    ) -> "DensityKey":
        names = [rv.name for rv in get_sampled_variables(model, draws)]
        return cls(names, evaluation, compute_model_signature(model))


class ScoresKey(NamedTuple):
    """Everything that the scores of some draws depend on."""

    fingerprint_attrs: dict[str, Any]
    layout: list[Any]
    density: DensityKey

    @classmethod
    def from_draws(cls, draws: xr.Dataset, warmup_count: int, density: DensityKey) -> "ScoresKey":
        attrs = make_fingerprint_attrs(draws, warmup_count, density.free_names)
        return cls(attrs, describe_layout(draws[density.free_names]), density)


CacheEntry = tuple[ScoresKey, CachedScores | SamplerScores] | None


@dataclass
class Cache:
    """The last scores, density and copy of the model with the stored data, each after its key."""

    scores: CacheEntry = None
    density: tuple[DensityKey, LogDensity] | None = None
    restored_model: tuple[list[Any], pm.Model] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Become ``None`` in a pickle or a deep copy of ``idata``."""
        return type(None), ()


def get_cache(idata: Container) -> Cache:
    """Return the cache of ``idata``, which is a private attribute of that object.

    A global table would keep ``idata`` alive whenever the cached model refers to it.
    """
    attributes: Any = vars(idata)
    if attributes.get(CACHE_ATTRIBUTE) is None:
        attributes[CACHE_ATTRIBUTE] = Cache()
    return attributes[CACHE_ATTRIBUTE]


def get_matching_value(entry: tuple[Any, Any] | None, key: Any) -> Any:
    """Return the value of a (key, value) cache ``entry`` if it has ``key``, or else ``None``."""
    if entry is None:
        return None
    entry_key, value = entry
    return value if entry_key == key else None


def get_or_compute_scores(context: PosteriorContext) -> CachedScores:
    """Evaluate the context's model at its draws, unless the cache has exactly that result."""
    model = require_model(context.model)
    evaluation = resolve_evaluation(context)
    density_key = DensityKey.from_model(model, context.draws, evaluation)
    key = ScoresKey.from_draws(context.draws, context.warmup_count, density_key)
    cached = get_matching_value(get_cache(context.idata).scores, key)
    if isinstance(cached, CachedScores) and is_unchanged(cached.scores):
        cached.scores.load_draws(model, context.draws)
        return cached
    sampler_scores = cached if isinstance(cached, SamplerScores) else None

    # Free the old arrays before the new ones are allocated.
    del cached
    cache_scores(context.idata, None)
    scores = ModelScores(
        model, context.draws, context.warmup_count, evaluation, None, sampler_scores
    )
    get_reasons = cache(partial(find_conditioned_variables, scores))
    result = CachedScores(scores, get_reasons, key.fingerprint_attrs)
    cache_scores(context.idata, (key, result))
    get_cache(context.idata).density = density_key, scores.density
    return result


def evaluate_with_cached_density(
    context: PosteriorContext, model: pm.Model, draws: xr.Dataset
) -> ModelScores:
    """Evaluate ``model`` at a few ``draws``, reusing its graph but no earlier value."""
    evaluation = resolve_evaluation(context)
    key = DensityKey.from_model(model, draws, evaluation)
    density = get_matching_value(get_cache(context.idata).density, key)
    scores = ModelScores(model, draws, 0, evaluation, density)
    get_cache(context.idata).density = key, scores.density
    return scores


def cache_sampler_scores(
    idata: Container, model: pm.Model, draws: xr.Dataset, scores: SamplerScores
) -> None:
    """Cache the ``scores`` that the sampler computed for ``draws`` of ``model``."""
    density_key = DensityKey.from_model(model.root, draws, DEFAULT_EVALUATION)
    cache_scores(idata, (ScoresKey.from_draws(draws, 0, density_key), scores))


def cache_scores(idata: Container, entry: CacheEntry) -> None:
    get_cache(idata).scores = entry


def resolve_evaluation(context: PosteriorContext) -> EvalOptions:
    """Use Dask's workers if the user's posterior is chunked, even after it has been loaded."""
    posterior = read_group(context.idata, "posterior")
    if posterior and is_chunked(posterior):
        return replace(context.evaluation, use_workers=True)
    return context.evaluation


def describe_layout(draws: xr.Dataset) -> list[Any]:
    """List the dims, dtypes and label hashes of ``draws``, which a fingerprint ignores."""
    label_hashes = [
        hash_value(draws.get_index(dim).to_numpy()) for dim in draws.dims if dim not in SAMPLE_DIMS
    ]
    return [[(values.dims, values.dtype) for values in draws.values()], label_hashes]


def is_unchanged(scores: ModelScores) -> bool:
    """Return whether the density still gives ``scores``.

    A user's Op can read data that no signature covers, so such a graph is probed at a few draws.
    """
    function = scores.density.function
    has_known_ops = all(get_scalar_op_name(node.op) for node in function.graph.apply_nodes)
    if isinstance(function.evaluator, NumpyProgram) and has_known_ops:
        return True
    indices = subsample_evenly(np.arange(len(scores.x)), PROBE_DRAW_COUNT)
    logp, score, _ = scores.density(scores.x[indices])
    return all(
        np.allclose(current, cached[indices], rtol=1e-12, atol=0, equal_nan=True)
        for current, cached in ((logp, scores.logp), (score, scores.score))
    )
