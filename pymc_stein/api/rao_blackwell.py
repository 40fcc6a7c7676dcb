"""Probabilities of discrete variables, from their full conditionals."""

from collections.abc import Mapping, Sequence
from typing import Any

from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.groups.container import Container
from pymc_stein.groups.read import FilterVars
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.discrete import estimate_discrete_probabilities
from pymc_stein.results.estimate import Estimate
from pymc_stein.runtime.progress import show_progress


@show_progress
def rao_blackwell(
    idata: Container,
    model: AnyModel = None,
    *,
    var_names: str | Sequence[str] | None = None,
    filter_vars: FilterVars = None,
    progressbar: bool = True,
    backend: Backend = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> Estimate:
    """Estimate ``P(z = k)`` with less error than by counting draws.

    ``P(zᵢ = k) = E[P(zᵢ = k | everything else)]``. The inner probability is computed exactly
    from the model's log density at each draw, and averaged.

    Parameters
    ----------
    idata
        The result of sampling. It is not changed.
    model
        The model that was sampled; by default, that of the ``with`` block.
    var_names, filter_vars
        Free discrete variables with a finite support; by default, all of them.
        ``filter_vars`` makes the names patterns, as in ArviZ.
    progressbar, backend, compile_kwargs
        As in :func:`stein_thin`.

    Returns
    -------
    Estimate
        For each variable, the probability of each value of each element, along a dim
        ``<name>_value``. ``plain_mean`` is the fraction of the draws that have that value.

    Examples
    --------
    >>> with pm.Model():
    ...     z = pm.Bernoulli("z", 0.5)
    ...     _ = pm.Bernoulli("y", 0.2 + 0.4 * z, observed=1)
    ...     result = rao_blackwell(pm.sample(100, tune=0, chains=1, progressbar=False))
    >>> result.mean["z"].values.round(10)
    array([0.25, 0.75])
    """
    context = PosteriorContext.from_arguments(idata, model, backend, compile_kwargs)
    return estimate_discrete_probabilities(context, var_names, filter_vars)
