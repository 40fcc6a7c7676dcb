"""Count the leading draws of each chain that have not reached the posterior."""

import numpy as np
import scipy

from pymc_stein.core.draws import Draws, flatten_chains
from pymc_stein.runtime.slicing import find_median_pair
from pymc_stein.runtime.threads import map_column_chunks

BURN_IN_Z_THRESHOLD = 4.0  # A lower threshold drops valid draws.
FALSE_POSITIVE_RATE = 0.01
# Medians and standard deviations need no more draws per chain than this.
REFERENCE_DRAW_COUNT = 2000


def count_burn_in(draws: Draws) -> int:
    """Count the draws until each coordinate or ``logp`` that starts in a tail crosses its median.

    ``logp`` alone misses one slow coordinate among many, and a start at the mode. Without the
    condition on the start, the rule would bias the weights of modes. The count is the maximum over
    chains, and at most half a chain.
    """
    half_length = draws.draw_count // 2
    reference = np.s_[:, half_length :: 1 + half_length // REFERENCE_DRAW_COUNT]
    # Slow chains understate a standard deviation. The Cramér–Rao bound is sd ≥ 1 / rms(score).
    score = draws.score[reference]
    rms_score = np.sqrt(np.einsum("cij,cij->j", score, score) / len(score) / score.shape[1])
    traces_and_min_sds = [(draws.x, 1 / np.maximum(rms_score, 1e-300)), (draws.conditioned, 0)]
    if draws.logp is not None:
        traces_and_min_sds.append((draws.logp[..., None], 0))

    # Among thousands of coordinates, some exceed the fixed threshold by chance.
    test_count = draws.chain_count * sum(trace.shape[2] for trace, _ in traces_and_min_sds)
    bonferroni_threshold = -scipy.special.ndtri(FALSE_POSITIVE_RATE / 2 / test_count)
    z_threshold = max(BURN_IN_Z_THRESHOLD, bonferroni_threshold)

    burn_in = 0
    for trace, min_sd in traces_and_min_sds:
        median, sd = map_column_chunks(compute_median_and_sd, trace[reference])
        starts_in_tail = np.abs(trace[:, 0] - median) > z_threshold * np.maximum(sd, min_sd)
        for chain, coordinate in np.argwhere(starts_in_tail):
            signs = np.sign(trace[chain, :half_length, coordinate] - median[coordinate])
            crossings = np.flatnonzero(signs != signs[:1])
            burn_in = max(burn_in, crossings[0] if len(crossings) else half_length)
    return int(burn_in)


def compute_median_and_sd(values: np.ndarray) -> list[np.ndarray]:
    """Compute both statistics for each column of (chain, draw, column) ``values``."""
    by_column = np.array(flatten_chains(values).T, order="C")
    return [find_median_pair(by_column).mean(axis=0), by_column.std(axis=1)]
