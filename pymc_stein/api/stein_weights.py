"""Weights on the draws that minimize the kernel Stein discrepancy."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from pymc_stein.core.kernel.base_kernel import Kernel, resolve_kernel
from pymc_stein.core.kernel.preconditioner import Preconditioner
from pymc_stein.core.weights.stein_weights import check_support_size, compute_stein_weights
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.groups.container import Container
from pymc_stein.groups.read import SAMPLE_DIMS, restack_like
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.results.report import log_report
from pymc_stein.runtime.progress import show_progress


@show_progress
def stein_weights(
    idata: Container,
    model: AnyModel = None,
    draws: int | None = None,
    *,
    kernel: Kernel = "imq",
    preconditioner: Preconditioner = "whiten",
    progressbar: bool = True,
    backend: Backend = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> xr.DataArray:
    """Compute weights ``w ≥ 0`` that sum to one and minimize ``Σᵢⱼ wᵢ wⱼ k(xᵢ, xⱼ)``.

    Burn-in gets no weight. The Stein kernel ``k`` sees neither the masses of separated modes nor
    the variables whose gradient is unused, so those are held to what the draws show.

    Parameters
    ----------
    idata, model, kernel, preconditioner, progressbar, backend, compile_kwargs
        As in :func:`stein_thin`.
    draws
        At most this many weights are not zero. By default, any number.

    Returns
    -------
    xarray.DataArray
        Along ``chain`` and ``draw``, for use in ``idata.posterior["name"].weighted(weights)``.
        For a stacked posterior, along its stacked dim.

    References
    ----------
    * Liu and Lee (2017). Black-box importance sampling. arXiv:1610.05247.

    Examples
    --------
    >>> weights = stein_weights(idata, model, draws=20)
    >>> bool(abs(idata.posterior["mu"].weighted(weights).mean()) < 0.005)
    True
    """
    context = PosteriorContext.from_arguments(idata, model, backend, compile_kwargs)
    base_kernel = resolve_kernel(kernel, backend=backend)
    check_support_size(draws, context.sample_count)
    scored = ScoredPosterior.from_context(context)
    weights, screening = compute_stein_weights(scored.arrays, draws, base_kernel, preconditioner)
    report = str(scored.build_report("Weights on", screening))
    log_report(report)
    labeled_weights = xr.DataArray(
        weights.reshape(scored.arrays.chain_count, -1),
        coords={dim: context.draws[dim].values for dim in SAMPLE_DIMS},
        dims=SAMPLE_DIMS,
        name="weight",
        attrs={"report": report},
    )
    return restack_like(labeled_weights, idata)
