"""The kernel Stein discrepancy of a group of draws."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import xarray as xr
from numpy.typing import ArrayLike

from pymc_stein import core
from pymc_stein.core.kernel.base_kernel import Kernel, resolve_kernel
from pymc_stein.graphs.evaluate.options import Backend, EvalOptions
from pymc_stein.groups.container import Container
from pymc_stein.groups.labels import align_to_draws
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.pipeline.chunked.ksd import compute_chunked_ksd
from pymc_stein.pipeline.ksd import get_group_scores
from pymc_stein.pipeline.scoring.target_scores import find_shared_smooth_mask
from pymc_stein.runtime.progress import show_progress


@show_progress
def ksd(
    idata: Container,
    model: AnyModel = None,
    *,
    group: str = "posterior",
    scale_from: Container | None = None,
    weights: xr.DataArray | ArrayLike | None = None,
    kernel: Kernel = "imq",
    progressbar: bool = True,
    backend: Backend = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> float:
    """Compute the kernel Stein discrepancy between some draws and the model's posterior.

    It is ``√(Σᵢⱼ k(xᵢ, xⱼ)) / n`` for the Stein kernel ``k``, over the variables with a gradient.
    Smaller is better. It is insensitive to the weights of separated modes.

    Parameters
    ----------
    idata
        Holds the draws.
    model
        The target model; by default, that of the ``with`` block. With none, the
        scores stored by :func:`compute_scores` are used.
    group
        The group of draws, such as ``"thinned_posterior"``.
    scale_from
        The result on whose ``posterior`` the kernel's scale is fitted; by default ``idata``.
        Two discrepancies can be compared only if this is the same for both.
    weights
        One for each chain and draw of the group, such as those of :func:`stein_weights`.
    kernel
        As in :func:`stein_thin`.
    progressbar, backend, compile_kwargs
        As in :func:`stein_thin`.

    Examples
    --------
    >>> _ = pm.stein_thin(idata, model, draws=100)
    >>> ksd(idata, model, group="thinned_posterior") < ksd(idata, model)
    True
    """
    evaluation = EvalOptions.from_arguments(backend, compile_kwargs)
    target = get_group_scores(idata, group, model, evaluation, weights is not None)
    reference = None
    if scale_from is not None or group != "posterior":
        source = idata if scale_from is None else scale_from
        reference = get_group_scores(source, "posterior", model, evaluation).scores
    if target.chunked is not None:
        base_kernel = resolve_kernel(kernel, backend=backend)
        return target.chunked.retry_on_missing_score(
            partial(compute_chunked_ksd, target.chunked, reference, base_kernel)
        )

    reference = reference or target.scores
    is_smooth = find_shared_smooth_mask(target.scores.metadata, reference.metadata)
    if isinstance(weights, xr.DataArray):
        weights = align_to_draws("weights", weights, target.draws).values
    return core.ksd(
        target.scores.position[..., is_smooth],
        target.scores.score[..., is_smooth],
        kernel=kernel,
        backend=backend,
        scale_from=reference.position[..., is_smooth],
        weights=weights,
    )
