"""Estimate standard deviations and correlations from the means of squares and products."""

from dataclasses import replace

import numpy as np

from pymc_stein.core.level_sets import CoordinateLevel, LevelSet
from pymc_stein.core.marginals.quantity_samples import QuantitySamples
from pymc_stein.core.stats.plain_mean import MIN_EVENT_COUNT, QuantityMetadata, is_probability
from pymc_stein.core.stats.scaling import get_binary_scale
from pymc_stein.runtime.progress import track_progress
from pymc_stein.runtime.slicing import make_chunk_slices

PAIR_BATCH_SIZE = 512
GAUSSIAN_KURTOSIS = 3


def estimate_means_and_sds(samples: QuantitySamples) -> np.ndarray:
    """Estimate means and standard deviations, as (statistic, value or error, quantity).

    Each quantity shares its control variates with its square.
    """
    metadata = samples.metadata
    center = samples.sorted_values.mean(axis=1)
    scale = choose_scales(samples, center)
    # Even columns are the quantities, and odd columns are their centered and scaled squares.
    interleaved = np.repeat(samples.values, 2, axis=2)
    interleaved[..., 1::2] -= center
    interleaved[..., 1::2] /= scale
    interleaved[..., 1::2] **= 2
    interleaved_metadata = metadata[np.arange(len(center)).repeat(2)]
    interleaved_metadata.is_event[1::2] = False
    interleaved_metadata.unobserved_jump[1::2] = bound_squared_jumps(samples, scale)
    estimate = samples.estimate_means(interleaved, interleaved_metadata)
    mean, mean_square = estimate.value.reshape(-1, 2).T
    mean_mcse, square_mcse = estimate.mcse.reshape(-1, 2).T

    shift = (mean - center) / scale
    variance = mean_square - shift**2
    slope = np.abs(2 * shift)
    # An event's variance follows from its probability, whose MCSE allows for an unobserved event.
    probability = mean[metadata.is_event]
    variance[metadata.is_event] = probability * (1 - probability)
    slope[metadata.is_event] = np.abs(1 - 2 * probability)
    with np.errstate(over="ignore"):
        shift_mcse = mean_mcse / scale
        mcse_from_mean = (slope + shift_mcse) * shift_mcse
    variance_mcse = np.hypot(np.where(metadata.is_event, 0, square_mcse), mcse_from_mean)
    sd = np.sqrt(variance.clip(0))
    # Unlike the delta method, this holds at a variance of zero.
    sd_mcse = np.sqrt(variance.clip(0) + variance_mcse) - sd
    return np.array([[mean, mean_mcse], [scale * sd, scale * sd_mcse]])


def choose_scales(samples: QuantitySamples, center: np.ndarray) -> np.ndarray:
    """Return a (quantity,) scale for the offsets from ``center``, in which to square them.

    Tails are tested differently within [0, 1], so only a probability's squares stay there.
    """
    low = samples.sorted_values[:, 0]
    high = samples.sorted_values[:, -1]
    max_offset = np.maximum(high - center, center - low)
    scale = get_binary_scale(np.where(high > low, max_offset, np.abs(center)))
    return np.where(
        samples.metadata.is_event, 1, np.where(is_probability(low, high), scale, scale / 4)
    )


def bound_squared_jumps(samples: QuantitySamples, scale: np.ndarray) -> np.ndarray:
    """Bound the unobserved jump in the square of each quantity, in units of ``scale`` squared."""
    with np.errstate(over="ignore"):
        jump = samples.metadata.unobserved_jump / scale
        return jump * (jump + 2 * np.ptp(samples.sorted_values, axis=1) / scale)


def add_coordinate_level_sets(samples: QuantitySamples) -> QuantityMetadata:
    """Add a level set for each quantity that has none and is a function of one known coordinate.

    That avoids the search for its primary coordinate.
    """
    all_level_sets = []
    for level_sets, level_map in zip(samples.metadata.level_sets, samples.level_maps, strict=True):
        if not level_sets and level_map and isinstance(level_map.level_function, CoordinateLevel):
            level_sets = (LevelSet(level_map.level_function),)
        all_level_sets.append(level_sets or ())
    return samples.metadata.replace_level_sets(all_level_sets)


def estimate_correlations(samples: QuantitySamples) -> np.ndarray:
    """Estimate the correlations, as (value, error, plain value or plain error, row, column).

    A constant's are NaN. To first order, the error in a correlation ``ρ`` is that in the mean of
    ``ab − ρ (a² + b²) / 2``.
    """
    (mean, _), (sd, sd_mcse) = estimate_means_and_sds(samples)
    varying = np.flatnonzero(samples.sorted_values[:, -1] > samples.sorted_values[:, 0])
    table = np.full((4, len(sd), len(sd)), np.nan)
    table[:, varying, varying] = [[1], [0], [1], [0]]
    if len(varying) < 2:
        return table
    # A variance that was estimated as zero still needs a scale. Its error then exceeds the draws'.
    scale = np.where(sd > 0, sd, np.where(sd_mcse > 0, sd_mcse, 1))
    standardized = (samples.values[..., varying] - mean[varying]) / scale[varying]
    flat = standardized.reshape(-1, len(varying))
    unobserved_jump = bound_squared_jumps(samples, scale)[varying]
    unobserved_jump = np.maximum(
        (unobserved_jump[:, None] + unobserved_jump) / 2, estimate_unobserved_products(flat)
    )
    relative_errors = (sd_mcse / scale)[varying]
    initial = np.corrcoef(flat[samples.resampled_indices].T)
    plain = np.corrcoef(flat.T)
    pairs = np.transpose(np.triu_indices(len(varying), 1))
    chunks = make_chunk_slices(len(pairs), len(flat), PAIR_BATCH_SIZE)
    for chunk in track_progress(chunks, len(chunks), "Correlations"):
        i, j = pairs[chunk].T
        rho = initial[i, j]
        a = standardized[..., i]
        b = standardized[..., j]
        metadata = QuantityMetadata.from_events(np.zeros(len(rho), bool))
        is_bounded = samples.metadata.is_bounded[varying[pairs[chunk]]].all(axis=1)
        metadata = replace(metadata, is_bounded=is_bounded, unobserved_jump=unobserved_jump[i, j])
        correction = samples.estimate_means(a * b - rho * (a * a + b * b) / 2, metadata)
        relative_error = relative_errors[i] + relative_errors[j]
        mcse = np.hypot(correction.mcse, (np.abs(correction.value) + 1e-300) * relative_error)
        correlation = (rho + correction.value).clip(-1, 1)
        statistics = correlation, mcse, plain[i, j], correction.get_plain_mean().mcse
        table[:, varying[i], varying[j]] = statistics
        table[:, varying[j], varying[i]] = statistics
    return table


def estimate_unobserved_products(standardized: np.ndarray) -> np.ndarray:
    """Return, for each pair of columns, the product at a joint outcome that few draws or none have.

    ``standardized`` is (draw, column), and the result is (column, column). It is zero for pairs
    whose joint outcomes are all well sampled.
    """
    # A variance rests on 1 / kurtosis of the draws, at each of which the square is the kurtosis.
    squares = standardized**2
    kurtosis = np.einsum("ij,ij->j", squares, squares) / squares.sum(axis=0)
    joint_counts = squares.T @ squares / np.outer(kurtosis, kurtosis)
    excess = np.sqrt((kurtosis - GAUSSIAN_KURTOSIS).clip(0))
    products = np.outer(excess, excess) * (joint_counts < MIN_EVENT_COUNT)

    # Two indicators have four joint outcomes, and any of them may be the rare one.
    is_low = standardized == standardized.min(axis=0)
    is_high = standardized == standardized.max(axis=0)
    binary = np.flatnonzero((is_low | is_high).all(axis=0))
    outcomes = [is_low[:, binary].astype(float), is_high[:, binary].astype(float)]
    min_counts = np.min([first.T @ second for first in outcomes for second in outcomes], axis=0)
    jumps = np.ptp(standardized[:, binary], axis=0)
    products[np.ix_(binary, binary)] = np.outer(jumps, jumps) * (min_counts < MIN_EVENT_COUNT)
    return products
