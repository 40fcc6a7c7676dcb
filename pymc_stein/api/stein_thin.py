"""Select the few draws that best represent the posterior."""

from collections.abc import Mapping, Sequence
from typing import Any

from pymc_stein.core.draws import check_draw_count
from pymc_stein.core.kernel.base_kernel import Kernel
from pymc_stein.core.kernel.preconditioner import Preconditioner
from pymc_stein.core.thinning.thin import Method, ThinningRequest
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.groups.container import Container
from pymc_stein.groups.read import FilterVars, select_names
from pymc_stein.groups.thinned import build_thinned_container, write_thinned
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.pipeline.thinning import (
    DEFAULT_THINNED_COUNT,
    ThinningResult,
    build_thinned_groups,
    build_thinning_inputs,
)
from pymc_stein.pipeline.tolerance import check_tolerance, thin_to_tolerance
from pymc_stein.results.report import log_report
from pymc_stein.runtime.progress import show_progress


@show_progress
def stein_thin(
    idata: Container,
    model: AnyModel = None,
    draws: int | None = None,
    *,
    tolerance: float | None = None,
    method: Method = "balanced",
    kernel: Kernel = "imq",
    preconditioner: Preconditioner = "whiten",
    var_names: str | Sequence[str] | None = None,
    filter_vars: FilterVars = None,
    include_warmup: bool = False,
    extend_inferencedata: bool = True,
    progressbar: bool = True,
    backend: Backend = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> Container:
    """Select the few draws that best represent the posterior.

    Parameters
    ----------
    idata
        The result of sampling.
    model
        The model that was sampled, of PyMC, Bambi, HSSM or pymc-marketing; by default, that of
        the ``with`` block. Not needed after :func:`compute_scores`.
    draws
        How many to keep: by default 200, or as many as there are if fewer. A draw may be kept
        twice.
    tolerance
        Instead of ``draws``: keep about the fewest whose means and standard deviations are all
        within this many posterior standard deviations of the true ones, with probability 95%.
    method
        ``"balanced"`` drops burn-in and minimizes the kernel Stein discrepancy together with the
        errors in the marginals and covariances. ``"greedy"`` minimizes the discrepancy alone,
        as the ``stein-thinning`` package does. That narrows the posterior, and can distort the
        weights of modes. Each step minimizes ``k(x, x) + 2 Σⱼ k(x, xⱼ)`` over the earlier ``xⱼ``.
        ``"regularized"`` adds ``Σₖ max(∂ₖ² log p, 0) − t log p / draws`` at step ``t``.
        ``"gradient_free"`` uses the Stein kernel of a fitted density ``q``, times ``q / p`` at
        both draws. These two drop burn-in, and raise an error where they would misrepresent
        a marginal.
    kernel
        ``"imq"``, ``"gaussian"``, ``"rq"``, ``"matern"``, or your own elementwise PyTensor
        function of the squared distance.
    preconditioner
        How the kernel measures distance: ``"whiten"``; a length scale; a matrix of squared
        length scales, like a covariance; or ``"id"``, ``"med"``, ``"sclmed"`` or ``"smpcov"``
        as in the ``stein-thinning`` package.
    var_names, filter_vars
        The variables, Deterministics included, whose marginals are balanced and held to any
        ``tolerance``; by default the free ones. It does not filter the output.
        ``filter_vars`` makes the names patterns, as in ArviZ.
    include_warmup
        Choose from the warm-up draws too.
    extend_inferencedata
        Whether to write the thinned draws into ``idata``, as ``thinned_posterior`` and so on.
    progressbar
        Whether to show a bar once the call has taken two seconds. It is erased at the end.
    backend
        By default, the fastest way on the CPU. ``"numba"`` compiles the model. ``"jax"`` runs the
        model and the kernel on JAX's default device.
    compile_kwargs
        Passed to ``pytensor.function``. With any, the model is compiled and run draw by draw.

    Returns
    -------
    InferenceData or DataTree
        A new object of ``idata``'s type, whose ``posterior`` is one chain of the thinned draws.
        ``source_chain`` and ``source_draw`` say where each came from. The attrs
        ``largest_mean_error`` and ``largest_sd_error`` are in posterior standard deviations.

    References
    ----------
    * Riabiz et al. (2022). Optimal thinning of MCMC output. JRSS B 84(4).
    * Bénard, Staber and Da Veiga (2023). Kernel Stein Discrepancy thinning: a theoretical
      perspective of pathologies and a practical fix with regularization. NeurIPS 36.
    * Fisher and Oates (2023). Gradient-Free Kernel Stein Discrepancy. NeurIPS 36.

    Examples
    --------
    >>> with model:
    ...     thinned = pm.stein_thin(idata, draws=100)
    >>> thinned.posterior["mu"].shape
    (1, 100)
    """
    context = PosteriorContext.from_arguments(
        idata, model, backend, compile_kwargs, include_warmup=include_warmup, allow_chunked=True
    )
    thinned_count = min(DEFAULT_THINNED_COUNT, context.sample_count) if draws is None else draws
    check_draw_count(thinned_count, context.sample_count)
    thinning = ThinningRequest.from_arguments(
        method, int(thinned_count), kernel, preconditioner, backend
    )
    thinning.check_method_arguments("balanced", var_names=var_names, tolerance=tolerance)
    if tolerance is not None:
        check_tolerance(tolerance, draws)
    names = None if var_names is None else select_names(context.draws, var_names, filter_vars)

    if tolerance is not None:
        scored = ScoredPosterior.from_context(context)
        selection = thin_to_tolerance(scored, thinning, names, tolerance)
    elif context.is_chunked and method == "balanced":
        from pymc_stein.pipeline.chunked.thin import thin_chunked

        scored, selection = thin_chunked(context, thinning, names)
    else:
        scored = ScoredPosterior.from_context(context)
        inputs = build_thinning_inputs(scored, names)
        selection = ThinningResult.from_request(thinning, inputs, scored.context.warmup_count)

    groups = build_thinned_groups(scored, selection, names)
    result = build_thinned_container(idata, groups)
    if extend_inferencedata:
        write_thinned(idata, groups)
    log_report(groups["posterior"].attrs["report"])
    return result
