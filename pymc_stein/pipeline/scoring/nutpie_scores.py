"""Reuse the gradients that nutpie computes while it samples."""

import logging
import re
from importlib.util import find_spec
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_stein.errors import SteinError
from pymc_stein.groups.container import Container, read_group, replace_groups
from pymc_stein.groups.read import require_draws
from pymc_stein.model.scores import SamplerScores
from pymc_stein.pipeline.scoring.score_cache import cache_sampler_scores

logger = logging.getLogger("pymc_stein")

IS_PYMC_5 = pm.__version__.startswith("5.")
NUTS_OPTIONS_KEYWORD = "nuts_sampler_kwargs" if IS_PYMC_5 else "nuts"
# With any of these, PyMC 6 may not choose nutpie.
NON_NUTPIE_KEYWORDS = {"step", "init", "trace", "callback", "backend", "compile_kwargs", "initvals"}


def sample_and_cache_scores(
    model: pm.Model, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Container:
    """Call ``pm.sample(*args, **kwargs)``, and cache nutpie's gradients if it is the sampler.

    The result holds the gradients only if the user requested them.
    """
    keyword = NUTS_OPTIONS_KEYWORD
    if kwargs.get("nuts_sampler_kwargs") is not None:
        keyword = "nuts_sampler_kwargs"
    options = kwargs.get(keyword) or {}
    if not is_nutpie_expected(model, kwargs) or options.get("store_gradient") is False:
        return pm.sample(*args, **kwargs)
    try:
        idata = pm.sample(*args, **kwargs | {keyword: options | {"store_gradient": True}})
    except (TypeError, ValueError) as error:
        # Some variable has no gradient. PyMC's own steps reject the option before they start.
        if not re.search("store_gradient|step_kwargs", str(error)):
            raise
        return pm.sample(*args, **kwargs)
    stats = read_group(idata, "sample_stats")
    if stats is not None and "gradient" in stats:
        cache_nutpie_gradients(idata, model, stats)
        if "store_gradient" not in options:
            drop_gradients(idata)
    return idata


def cache_nutpie_gradients(idata: Container, model: pm.Model, stats: xr.Dataset) -> None:
    """Cache the gradients in ``stats``. After a failure, they are computed from the model."""
    try:
        logp = np.array(stats["lp" if "lp" in stats else "logp"], float)
        score = np.array(stats["gradient"], float)
        cache_sampler_scores(idata, model, require_draws(idata), SamplerScores(logp.ravel(), score))
    except (KeyError, MemoryError, SteinError) as error:
        # For example, var_names left out a free variable. The next function reports that.
        logger.debug("nutpie's gradients are not reused: %r", error)
    except Exception:
        # This is a bug, but raising it would discard the finished run.
        logger.exception("Caching nutpie's gradients failed unexpectedly; the draws are kept.")


def is_nutpie_expected(model: pm.Model, kwargs: dict[str, Any]) -> bool:
    """Return whether ``pm.sample(**kwargs)`` is likely to use nutpie for ``model``."""
    if sampler_name := kwargs.get("nuts_sampler"):
        return sampler_name == "nutpie"
    needs_other_sampler = NON_NUTPIE_KEYWORDS & kwargs.keys() or model.discrete_value_vars
    return not (IS_PYMC_5 or needs_other_sampler) and find_spec("nutpie") is not None


def drop_gradients(idata: Container) -> None:
    """Remove the stat ``gradient``, and its dim unless another stat uses it."""
    for name in ("sample_stats", "warmup_sample_stats"):
        if (stats := read_group(idata, name)) is not None:
            replace_groups(idata, {name: stats[[key for key in stats if key != "gradient"]]})
