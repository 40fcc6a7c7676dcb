"""The kernel Stein discrepancy, on arrays."""

import numpy as np
from numpy.typing import ArrayLike

from pymc_stein.core.draws import Draws, flatten_chains, validate_weights
from pymc_stein.core.kernel.base_kernel import BaseKernel, Kernel, resolve_kernel
from pymc_stein.core.kernel.preconditioner import Metric, Preconditioner, build_kernel_space
from pymc_stein.core.kernel.stein_kernel import create_stein_kernel
from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.runtime.limits import check_kernel_cost
from pymc_stein.runtime.slicing import make_chunk_slices
from pymc_stein.runtime.threads import limit_blas_threads

PositionsAndScores = tuple[np.ndarray, np.ndarray]


@limit_blas_threads()
def ksd(
    x: ArrayLike,
    score: ArrayLike,
    *,
    kernel: Kernel = "imq",
    preconditioner: Preconditioner = "whiten",
    scale_from: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    backend: Backend = None,
) -> float:
    """Compute the kernel Stein discrepancy of the draws, ``√(Σᵢⱼ k(xᵢ, xⱼ)) / n``.

    Parameters
    ----------
    x, score
        As in :func:`thin`.
    kernel, preconditioner, backend
        As in :func:`pymc_stein.stein_thin`.
    scale_from
        The positions to fit the preconditioner on; ``x`` by default. Two discrepancies can be
        compared only if this is the same for both.
    weights
        One per draw, for ``√(Σᵢⱼ wᵢ wⱼ k(xᵢ, xⱼ)) / Σᵢ wᵢ``.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(1000, 2))
    >>> ksd(x, -x) < ksd(x + 0.5, -x - 0.5, scale_from=x)
    True
    """
    draws = Draws.from_arrays(x, score)
    if not draws.dim:
        raise SteinError("ksd needs a score at each draw, but score is None or empty. Pass score.")
    nonzero_weights = None
    indices: slice | np.ndarray = slice(None)
    if weights is not None:
        flat_weights = validate_weights(weights, x, draws).ravel()
        indices = np.flatnonzero(flat_weights)
        nonzero_weights = flat_weights[indices]
    positions, scores = (array[indices] for array in draws.flat_arrays)
    check_kernel_cost(len(positions) ** 2 / 2, draws.dim, "Pass every k-th draw.")
    if scale_from is None:
        reference_x = draws.flat_arrays[0]
    else:
        reference = Draws.from_arrays(scale_from, scale_from, names=("scale_from", "scale_from"))
        reference_x = flatten_chains(reference.x)
    if reference_x.shape[1] != draws.dim:
        raise SteinError(
            f"scale_from has {reference_x.shape[1]} dims and x has {draws.dim}. Both must be "
            "draws of the same variables."
        )
    space = build_kernel_space(positions, scores, preconditioner, reference_x)
    stein_kernel = create_stein_kernel(space, resolve_kernel(kernel, backend=backend))
    total = space.factor * stein_kernel.sum_pairs(nonzero_weights)
    return float(np.sqrt(max(total, 0)) / draws.sample_count)


def sum_kernel_tile(
    metric: Metric,
    base_kernel: BaseKernel,
    first: PositionsAndScores,
    second: PositionsAndScores | None,
) -> float:
    """Sum the Stein kernel over the ordered pairs with one draw from each of two sets.

    Parameters
    ----------
    first, second
        Positions and scores, as (sample, dim). If ``second`` is ``None``, the sum is over the
        pairs within ``first``. Otherwise it includes both the tile and its transpose.
    """
    if second is None:
        stein_kernel = create_stein_kernel(metric(*first), base_kernel)
        return stein_kernel.factor * stein_kernel.sum_pairs()
    stacked_arrays = map(np.vstack, zip(first, second, strict=True))
    stein_kernel = create_stein_kernel(metric(*stacked_arrays), base_kernel)
    first_count = len(first[0])
    second_indices = np.arange(first_count, stein_kernel.sample_count)
    tile_sum = sum(
        stein_kernel.compute_rows(second_indices[chunk], first_count).sum()
        for chunk in make_chunk_slices(len(second_indices), first_count, 8)
    )
    return 2 * stein_kernel.factor * tile_sum
