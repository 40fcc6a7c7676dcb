"""Count the leading draws of each chain that have not reached the posterior."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pymc_stein.core.checks.burn_in import count_burn_in
from pymc_stein.core.draws import Draws
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.groups.container import Container
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.runtime.progress import show_progress


@show_progress
def burn_in(
    idata: Container,
    model: AnyModel = None,
    *,
    include_warmup: bool = False,
    progressbar: bool = True,
    backend: Backend = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> int:
    """Count the leading draws that :func:`stein_thin` and :func:`zvcv` drop from each chain.

    Where the log density or a coordinate starts more than 4 standard deviations from the median
    of the chains' later halves, the draws until it first crosses that median are burn-in.

    Parameters
    ----------
    idata
        The result of sampling.
    model
        The model that was sampled; by default, that of the ``with`` block. Not needed after
        :func:`compute_scores`.
    include_warmup
        Include the warm-up, and count from its first draw.
    progressbar, backend, compile_kwargs
        As in :func:`stein_thin`.

    Returns
    -------
    int
        The largest count over the chains. It stops at half a chain, which means that some chain
        had not converged by then: sample for longer.

    Examples
    --------
    >>> burn_in(idata, model)
    0
    >>> idata.posterior["mu"][0, :50] += 10
    >>> 50 <= burn_in(idata, model) < 60
    True
    """
    context = PosteriorContext.from_arguments(
        idata, model, backend, compile_kwargs, include_warmup=include_warmup
    )
    scored = ScoredPosterior.from_context(context)
    overflowed_count = context.warmup_count - scored.context.warmup_count
    return overflowed_count + count_burn_in(scored.arrays)


def count_burn_in_without_scores(values: np.ndarray) -> int:
    """Apply the rule of :func:`burn_in` to ``values`` with shape (chain, draw, element)."""
    return count_burn_in(Draws.from_arrays(values, values, smooth=np.zeros(values.shape[2], bool)))
