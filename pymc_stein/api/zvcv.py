"""Posterior means with zero-variance control variates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr
from numpy.typing import ArrayLike

from pymc_stein.core.control_variates.options import Method, Order, Penalty, ZvcvOptions
from pymc_stein.core.kernel.base_kernel import Kernel
from pymc_stein.core.kernel.preconditioner import Preconditioner
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.groups.container import Container, replace_groups
from pymc_stein.groups.read import FilterVars
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.model.quantities.basis import BasisExpressions
from pymc_stein.model.quantities.fn import QuantityFunction
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.controls import ControlRequest
from pymc_stein.pipeline.means import estimate_means
from pymc_stein.pipeline.quantities.request import QuantityRequest
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.results.estimate import Estimate
from pymc_stein.runtime.progress import show_progress


@show_progress
def zvcv(
    idata: Container,
    model: AnyModel = None,
    fn: QuantityFunction | Mapping[str, QuantityFunction] | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    filter_vars: FilterVars = None,
    method: Method = "polynomial",
    order: Order = "auto",
    penalty: Penalty = "auto",
    control_vars: str | Sequence[str] | None = None,
    basis: BasisExpressions | None = None,
    weights: xr.DataArray | ArrayLike | None = None,
    kernel: Kernel = "imq",
    preconditioner: Preconditioner = "whiten",
    stein_order: int = 1,
    include_warmup: bool = False,
    extend_inferencedata: bool = True,
    progressbar: bool = True,
    backend: Backend = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> Estimate:
    """Estimate posterior means with far less Monte Carlo error than the mean of the draws.

    For a polynomial ``P``, ``ΔP + ∇P · score`` has posterior mean zero. The estimate is the
    mean of a quantity less the best mixture of such control variates.

    Parameters
    ----------
    idata
        The result of sampling.
    model
        The model that was sampled; by default, that of the ``with`` block. Not needed after
        :func:`compute_scores`.
    fn
        What to average: a PyTensor expression of the model's variables; a function whose
        parameters are named after variables, called once on symbolic ones; a DataArray with
        ``chain`` and ``draw``; or a dict of names to any of these. Variables are on their own,
        constrained scale. An observed variable stands for a new observation.
    var_names, filter_vars
        Variables whose means to estimate as well. With neither this nor ``fn``, all of them.
        ``filter_vars`` makes the names patterns, as in ArviZ.
    method
        ``"polynomial"`` regresses on the control variates of polynomials. ``"cf"``, control
        functionals, uses those of a kernel, and ``"secf"``, semi-exact control
        functionals, both. With ``K`` the Stein kernel's matrix, and ``H`` a column of ones
        beside the polynomials' control variates, they estimate ``e₁ᵀ (HᵀK⁻¹H)⁻¹ HᵀK⁻¹ f``.
    order
        ``"auto"`` chooses control variates for each quantity on held-out draws. An integer is
        the highest order of the polynomials.
    penalty
        ``"auto"`` adds a ridge where that helps. An integer order with ``None`` is the textbook
        least-squares estimator on all the draws, with none of the default's safeguards.
        ``"ridge"``, ``"lasso"`` and ``"elastic_net"`` penalize the slopes by ``|β|²``, ``|β|₁``
        or both, with the strength chosen on held-out draws.
    control_vars
        The free variables that give control variates; by default, all.
    basis
        Your own trial functions ``u``, in the forms of ``fn`` or a list of them. Their control
        variates ``Δu + ∇u · score``, by automatic differentiation, join the others.
    weights
        Importance weights, one for each chain and draw. The model is then the target, and the
        draws may come from another.
    kernel, preconditioner
        For ``"cf"`` and ``"secf"``, as in :func:`stein_thin`. ``"whiten"`` chooses the length
        scale on held-out draws. Any other fixes it, and gives the formula above on all the draws.
    stein_order
        For those two: 1 applies ``div g + g · score`` to the kernel, and 2 ``Δg + ∇g · score``.
    include_warmup
        Use the warm-up draws too.
    extend_inferencedata
        Whether to write the result into ``idata``, as the group ``zvcv``.
    progressbar, backend, compile_kwargs
        As in :func:`stein_thin`.

    References
    ----------
    * Mira, Solgi and Imparato (2013). Zero variance Markov chain Monte Carlo for Bayesian
      estimators. Statistics and Computing 23(5).
    * Oates, Girolami and Chopin (2017). Control functionals for Monte Carlo integration.
      arXiv:1410.2392.
    * South, Karvonen, Nemeth, Girolami and Oates (2022). Semi-exact control functionals
      from Sard's method. arXiv:2002.00033.

    Examples
    --------
    >>> result = pm.zvcv(idata, model, fn={"square": lambda mu: mu**2})
    >>> bool(result.mcse["square"] < result.plain_mcse["square"] / 100)
    True
    """
    context = PosteriorContext.from_arguments(
        idata, model, backend, compile_kwargs, include_warmup=include_warmup, allow_chunked=True
    )
    options = ZvcvOptions.from_arguments(
        method, order, penalty, kernel, preconditioner, stein_order, backend
    )
    controls = ControlRequest(context.model, options, control_vars, basis, weights)
    request = QuantityRequest.from_arguments(context, fn, var_names, filter_vars)
    if weights is not None:
        # The model that is passed is then the target, whatever data were sampled.
        request = replace(request, constant_data=None)

    if context.is_chunked and controls.supports_partitions:
        from pymc_stein.pipeline.chunked.zvcv import estimate_chunked_means

        scored, result = estimate_chunked_means(context, request, controls)
    else:
        scored = ScoredPosterior.from_context(context, is_weighted=weights is not None)
        result = estimate_means(scored, request, controls)
    if extend_inferencedata:
        add_fingerprints = scored.make_fingerprinter()
        replace_groups(idata, {"zvcv": add_fingerprints(result.to_dataset())})
    return result
