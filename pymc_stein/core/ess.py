"""Effective sample sizes and standard errors of means."""

import numpy as np
import scipy

from pymc_stein.runtime.threads import map_in_threads

MIN_CHAIN_LENGTH = 4
ELEMENT_BATCH_SIZE = 200_000
# Most autocorrelations vanish within this many lags, which need only a short FFT.
INITIAL_LAG_COUNT = 24


def compute_ess(values: np.ndarray) -> np.ndarray:
    """Compute ArviZ's ``ess(method="mean")`` for each column of a (chain, draw, column) array.

    ArviZ loops over columns and lags in Python, which would dominate the run time.
    """
    chain_count, draw_count, column_count = values.shape
    if draw_count < MIN_CHAIN_LENGTH or not column_count:
        return np.full(column_count, float(chain_count))
    half_length = draw_count // 2
    batch_size = max(ELEMENT_BATCH_SIZE // (chain_count * draw_count), 1)

    def compute_batch_ess(start: int) -> np.ndarray:
        batch = np.moveaxis(values[..., start : start + batch_size], -1, 0)
        split_chains = np.empty((len(batch), 2 * chain_count, half_length))
        split_chains[:, :chain_count] = batch[..., :half_length]
        split_chains[:, chain_count:] = batch[..., -half_length:]
        # Subtracting the first draw makes a constant column exactly zero.
        split_chains -= batch[:, :1, :1]
        return 2 * chain_count * half_length / compute_autocorrelation_time(split_chains)

    starts = range(0, column_count, batch_size)
    ess = np.concatenate(list(map_in_threads(compute_batch_ess, starts)))
    return np.where(np.isfinite(ess), ess, chain_count)


def compute_autocorrelation_time(
    split_chains: np.ndarray, lag_count: int = INITIAL_LAG_COUNT
) -> np.ndarray:
    """Compute ``τ = 2 Σₖ (ρ₂ₖ + ρ₂ₖ₊₁) − 1`` over Geyer's initial monotone sequence.

    Parameters
    ----------
    split_chains
        Values with shape (column, chain, draw).
    lag_count
        The number of lags to try. Columns that are still correlated then get all lags.

    Returns
    -------
    numpy.ndarray
        The integrated autocorrelation times, with shape (column,).
    """
    _, chain_count, draw_count = split_chains.shape
    sample_count = chain_count * draw_count
    chain_means = split_chains.mean(axis=-1)
    pair_count = max(min(lag_count, draw_count - 1) // 2, 1)
    fft_length = scipy.fft.next_fast_len(draw_count + 2 * pair_count, real=True)
    spectrum = scipy.fft.rfft(split_chains - chain_means[..., None], fft_length)
    power = (spectrum.real**2 + spectrum.imag**2).sum(axis=1)
    autocovariance = scipy.fft.irfft(power, fft_length)[:, : 2 * pair_count] / sample_count

    within_variance = autocovariance[:, :1] * draw_count / (draw_count - 1)
    total_variance = autocovariance[:, :1] + chain_means.var(axis=1, ddof=1)[:, None]
    denominator = np.where(total_variance > 0, total_variance, np.inf)
    autocorrelation = 1 - (within_variance - autocovariance) / denominator
    autocorrelation[:, 0] = 1

    even_terms = autocorrelation[:, ::2]
    pair_sums = even_terms + autocorrelation[:, 1::2]
    is_initial_positive = np.logical_and.accumulate(pair_sums > 0, axis=1)
    stop = is_initial_positive[:, :-1].sum(axis=1, keepdims=True)
    is_summed = np.arange(pair_count) < stop
    monotone_sum = np.minimum.accumulate(pair_sums, axis=1).sum(axis=1, where=is_summed)
    # As in ArviZ, the even term of the next pair is added, for antithetic chains.
    final_terms = np.where(pair_sums >= 0, even_terms, even_terms.clip(0))
    final_term = np.take_along_axis(final_terms, stop, axis=1)[:, 0]
    times = np.maximum(2 * monotone_sum + final_term - 1, 1 / np.log10(sample_count))

    is_constant = total_variance[:, 0] == 0
    is_truncated = is_initial_positive[:, -1] & ~is_constant
    if lag_count < draw_count and is_truncated.any():
        times[is_truncated] = compute_autocorrelation_time(split_chains[is_truncated], draw_count)
    return np.where(is_constant, 1.0, times)


def compute_mcse(values: np.ndarray, ess: np.ndarray | None = None) -> np.ndarray:
    """Compute ``sd / √ESS`` for (chain, draw, column) ``values``, reusing ``ess`` if given."""
    sample_count = values.shape[0] * values.shape[1]
    sd = values.std(axis=(0, 1), ddof=1 if sample_count > 1 else 0)
    return sd / np.sqrt(compute_ess(values) if ess is None else ess)


def compute_weights_ess(weights: np.ndarray) -> float:
    """Compute Kish's effective sample size, ``(Σ w)² / Σ w²``, of (draw,) ``weights``."""
    return float(weights.sum() ** 2 / (weights @ weights))
