"""The errors and the discrepancy of thinned and of strided draws, at several sizes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from pymc_stein.core.checks.burn_in import count_burn_in
from pymc_stein.core.checks.screening import Screening
from pymc_stein.core.draws import flatten_chains
from pymc_stein.core.kernel.base_kernel import resolve_kernel
from pymc_stein.core.kernel.ksd import sum_kernel_tile
from pymc_stein.core.kernel.preconditioner import fit_metric
from pymc_stein.core.thinning.thin import ThinningRequest
from pymc_stein.errors import SteinError
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.pipeline.thinning import build_thinning_inputs
from pymc_stein.runtime.slicing import FlatView
from pymc_stein.runtime.threads import limit_blas_threads

DEFAULT_SIZES = (10, 20, 50, 100, 200, 500)
MEASURE_NAMES = ("mean_error", "sd_error", "ksd")
# The error of one strided subset is noisy, so those of several offsets are averaged.
OFFSET_COUNT = 5


@limit_blas_threads()
def compute_ksd_curve(
    scored: ScoredPosterior,
    thinning: ThinningRequest,
    names: Sequence[str] | None,
    sizes: list[int],
) -> tuple[xr.Dataset, Screening]:
    """Measure thinned and strided subsets of each of the ascending ``sizes``.

    The result has ``MEASURE_NAMES`` along the dims (selection, draws). The errors are over the
    variables ``names``. If no variable has a score, there is no ``ksd``.
    """
    inputs = build_thinning_inputs(scored, names)
    draws = inputs.draws
    warmup_count = scored.context.warmup_count
    selections = {}
    # The largest comes first, so that a request above the cost limit fails at once.
    for size in reversed(sizes):
        selections[size], screening = replace(thinning, thinned_count=size)(inputs)
    moments = thinning.compute_reference_moments(inputs, warmup_count)
    metric = fit_metric(flatten_chains(draws.x[:, warmup_count:]), "whiten")
    values, _ = inputs.get_marginals()
    all_indices = np.arange(draws.sample_count).reshape(draws.chain_count, -1)
    post_burn_in = all_indices[:, count_burn_in(draws) :].ravel()

    def measure_subset(indices: np.ndarray) -> np.ndarray:
        errors = moments.estimate_max_errors(FlatView(values)[indices])
        if not draws.dim:
            return errors
        subset = draws.take_rows(indices).flat_arrays
        kernel_sum = sum_kernel_tile(metric, resolve_kernel("imq"), subset, None)
        return np.append(errors, np.sqrt(max(kernel_sum, 0)) / len(indices))

    def measure_strided_subsets(size: int) -> np.ndarray:
        offsets = np.arange(OFFSET_COUNT)[:, None] / OFFSET_COUNT
        ranks = ((np.arange(size) + offsets) * len(post_burn_in) / size).astype(int)
        squares = [measure_subset(indices) ** 2 for indices in post_burn_in[ranks]]
        return np.sqrt(np.mean(squares, axis=0))

    thinned = [measure_subset(selections[size]) for size in sizes]
    strided = [measure_strided_subsets(size) for size in sizes]
    coords = {"selection": ["thinned", "strided"], "draws": sizes}
    measures = zip(MEASURE_NAMES, np.moveaxis(np.array([thinned, strided]), -1, 0), strict=False)
    return xr.Dataset({name: (list(coords), curve) for name, curve in measures}, coords), screening


def validate_sizes(sizes: Sequence[int] | None, sample_count: int) -> list[int]:
    """Return the distinct ``sizes`` in ascending order, each from 1 to ``sample_count``."""
    if sizes is None:
        return sorted({min(size, sample_count) for size in DEFAULT_SIZES})
    requested = np.ravel(sizes).tolist()
    if not requested or not all(
        type(size) is int and 1 <= size <= sample_count for size in requested
    ):
        raise SteinError(
            f"draws={sizes!r} cannot be kept out of {sample_count}. Give a list of integers "
            f"from 1 to {sample_count}."
        )
    return sorted(set(requested))
