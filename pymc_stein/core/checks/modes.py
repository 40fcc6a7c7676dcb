"""Find chains that are stuck in different modes, and estimate the posterior mass of each mode."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import scipy

from pymc_stein.core.checks.log_mass import estimate_log_mass
from pymc_stein.core.draws import Draws
from pymc_stein.runtime.threads import map_column_chunks

MIN_ESS = 50  # Below this, slow chains resemble separate modes.
MAX_LOG_MASS_MCSE = 0.25  # Less precise masses are no better than pooling the chains.
# The tolerance on the difference between a mode's mass and its fraction of a set of draws.
MAX_MASS_ERROR = 0.03
NEGLIGIBLE_MASS = 1e-8
# In standard errors of the difference between two log masses.
EQUAL_MASS_Z_THRESHOLD = 5.0
MAX_MISSED_MODE_PROBABILITY = 0.05
TAIL_FRACTION = 0.01


@dataclass(frozen=True)
class Mode:
    """A group of chains that sample the same mode.

    Attributes
    ----------
    chain_indices
        The chains in the group.
    mass
        The mode's posterior probability.
    log_mass_mcse
        The standard error of the log of the mode's unnormalized mass.
    has_unknown_mass
        Whether the group pools several modes, because their masses could not be estimated.
    """

    chain_indices: np.ndarray | slice
    mass: float = 1.0
    log_mass_mcse: float = 0.0
    has_unknown_mass: bool = False


def find_modes(draws: Draws) -> list[Mode]:
    """Find the groups of chains that do not overlap, and estimate their masses.

    Scores do not determine the masses of separated modes, so those come from ``logp``. If that
    fails, all chains form one group, whose ESS reflects the variance between them.
    """
    pooled = [Mode(slice(None))]
    if not can_find_modes(draws):
        return pooled
    groups = group_overlapping_chains(draws)
    if len(groups) == 1 or any(draws[group].min_ess <= MIN_ESS for group in groups):
        return pooled
    log_masses, mcse = np.array([estimate_log_mass(draws[group]) for group in groups]).T
    if np.isfinite(log_masses).all():
        masses = scipy.special.softmax(log_masses)
        indices = np.flatnonzero(masses > NEGLIGIBLE_MASS)
        if len(indices) == 1 or mcse[indices].max() <= MAX_LOG_MASS_MCSE:
            total_mass = masses[indices].sum()
            return [Mode(groups[i], masses[i] / total_mass, mcse[i]) for i in indices]
    return [Mode(slice(None), has_unknown_mass=True)]


def can_find_modes(draws: Draws) -> bool:
    return draws.logp is not None and draws.chain_count > 1 and draws.draw_count >= MIN_ESS


def may_have_missed_modes(modes: Sequence[Mode]) -> bool:
    """Return whether the posterior probably has modes that no chain found.

    By the Good–Turing estimate, a mode that only one chain found suggests others. So do two modes
    of equal mass, as under a symmetry, if the chains are too few to exclude one more.
    """
    mode_count = len(modes)
    if mode_count == 1:
        return False
    chain_counts = [np.size(np.asarray(mode.chain_indices)) for mode in modes]
    has_equal_masses = any(
        abs(np.log(first.mass / second.mass))
        < EQUAL_MASS_Z_THRESHOLD * np.hypot(first.log_mass_mcse, second.log_mass_mcse)
        for first, second in combinations(modes, 2)
    )
    # A union bound on the probability that all chains miss one of mode_count + 1 equal modes.
    miss_probability = (mode_count + 1) * (mode_count / (mode_count + 1)) ** sum(chain_counts)
    return min(chain_counts) == 1 or (
        has_equal_masses and miss_probability > MAX_MISSED_MODE_PROBABILITY
    )


def group_overlapping_chains(draws: Draws) -> list[np.ndarray]:
    """Return the chain indices of each connected component of overlapping chains.

    Two chains overlap if their ranges, without the tails, intersect in every coordinate.
    """
    stride = 1 + draws.draw_count // 500
    low, high = np.dstack(
        [
            map_column_chunks(compute_trimmed_ranges, values[:, ::stride])
            for values in (draws.x, draws.conditioned)
        ]
    )
    if (low.max(axis=0) <= high.min(axis=0)).all():
        return [np.arange(draws.chain_count)]
    starts_below = np.array([(chain_low <= high).all(axis=1) for chain_low in low])
    group_count, labels = scipy.sparse.csgraph.connected_components(starts_below & starts_below.T)
    return [np.flatnonzero(labels == label) for label in range(group_count)]


def compute_trimmed_ranges(values: np.ndarray) -> np.ndarray:
    """Compute both tail quantiles of (chain, draw, column) ``values``, as (2, chain, column)."""
    # Sorting is several times faster than np.quantile.
    sorted_values = np.array(values.swapaxes(1, 2), order="C")
    sorted_values.sort()
    tail_count = round(TAIL_FRACTION * (sorted_values.shape[2] - 1))
    return np.array([sorted_values[..., tail_count], sorted_values[..., -1 - tail_count]])
