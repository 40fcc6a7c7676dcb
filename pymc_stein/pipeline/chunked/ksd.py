"""The kernel Stein discrepancy of a chunked posterior, summed over pairs of its partitions."""

from itertools import combinations

import numpy as np

from pymc_stein.core.draws import Draws, flatten_chains
from pymc_stein.core.kernel.base_kernel import BaseKernel
from pymc_stein.core.kernel.ksd import sum_kernel_tile
from pymc_stein.core.kernel.preconditioner import fit_metric
from pymc_stein.pipeline.chunked.posterior import ChunkedPosterior, Partition
from pymc_stein.pipeline.scoring.score_arrays import ScoreArrays
from pymc_stein.pipeline.scoring.target_scores import find_shared_smooth_mask
from pymc_stein.runtime.dask_tasks import broadcast_object, compute_tasks, create_task
from pymc_stein.runtime.limits import check_kernel_cost


def compute_chunked_ksd(
    posterior: ChunkedPosterior, reference: ScoreArrays | None, base_kernel: BaseKernel
) -> float:
    """Compute the KSD, with the kernel's scale fitted on ``reference`` or else on the sample."""
    reference = reference or posterior.sample_scores
    is_smooth = find_shared_smooth_mask(posterior.sample_scores.metadata, reference.metadata)
    sample_count = posterior.context.sample_count
    check_kernel_cost(sample_count**2 / 2, int(is_smooth.sum()), "Pass every k-th draw.")
    reference_positions = flatten_chains(reference.position[..., is_smooth])
    metric = broadcast_object(fit_metric(reference_positions, "whiten"))
    kernel = broadcast_object(base_kernel)
    partitions = [
        create_task(extract_flat_arrays, partition, is_smooth)
        for partition in posterior.create_score_tasks(posterior.make_partitions())
    ]
    pairs = [*((partition, None) for partition in partitions), *combinations(partitions, 2)]
    tiles = [create_task(sum_kernel_tile, metric, kernel, *pair) for pair in pairs]
    return float(np.sqrt(max(sum(compute_tasks(tiles)), 0)) / sample_count)


def extract_flat_arrays(partition: Partition, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and scores of the coordinates in ``mask``, as (chain × draw, dim)."""
    scores = partition.scores
    return Draws.from_arrays(scores.position[..., mask], scores.score[..., mask]).flat_arrays
