"""Compute ArviZ's ``ess_bulk`` and ``r_hat`` on many columns at once, faster than its loop."""

import numpy as np
import scipy

from pymc_stein.core.draws import to_chain_major
from pymc_stein.core.ess import compute_ess
from pymc_stein.core.stats.plain_mean import make_column_slices
from pymc_stein.runtime.columns import ColumnValues
from pymc_stein.runtime.threads import map_in_threads

MAX_R_HAT = 1.01  # Vehtari et al. (2021), for one element.
FALSE_ALARM_RATE = 0.01
CANDIDATES_PER_STATISTIC = 24
BATCHES_PER_HALF_CHAIN = 4
QUANTILE_DRAW_COUNT = 128


def compute_convergence_diagnostics(values: np.ndarray) -> dict[str, np.ndarray]:
    """Compute ``ess_bulk`` and ``r_hat`` for each column of (chain, draw, column) ``values``.

    Non-finite columns give NaN, and so does the R-hat of a single chain.
    """
    chain_count, draw_count, column_count = values.shape
    half_length = draw_count // 2
    if half_length < 2:
        return {name: np.full(column_count, np.nan) for name in ("ess_bulk", "r_hat")}
    sample_count = 2 * chain_count * half_length
    # Blom's normal scores, indexed by twice the rank because ties give half-integer ranks.
    ranks = np.arange(2 * sample_count + 1) / 2
    normal_scores = scipy.special.ndtri((ranks - 3 / 8) / (sample_count + 1 / 4))

    def normalize_ranks(rows: np.ndarray) -> np.ndarray:
        order = rows.argsort()
        sorted_rows = np.take_along_axis(rows, order, axis=1)
        normalized = np.empty_like(rows)
        np.put_along_axis(normalized, order, normal_scores[2::2], axis=1)
        has_ties = (sorted_rows[:, 1:] == sorted_rows[:, :-1]).any(axis=1)
        if has_ties.any():
            average_ranks = scipy.stats.rankdata(rows[has_ties], axis=1)
            normalized[has_ties] = normal_scores[(2 * average_ranks).astype(int)]
        return normalized

    def compute_r_hat(rows: np.ndarray) -> np.ndarray:
        split_chains = rows.reshape(len(rows), -1, half_length)
        with np.errstate(invalid="ignore", divide="ignore"):
            between_variance = split_chains.mean(axis=2).var(axis=1, ddof=1)
            within_variance = split_chains.var(axis=2, ddof=1).mean(axis=1)
            ratio = between_variance / within_variance
        return np.sqrt(ratio + 1 - 1 / half_length)

    def diagnose_batch(batch: slice) -> np.ndarray:
        by_column = np.moveaxis(values[..., batch], -1, 0)
        halves = [by_column[..., :half_length], by_column[..., -half_length:]]
        rows = np.concatenate(halves, axis=-1).reshape(-1, sample_count)
        is_finite = np.isfinite(by_column).all(axis=(1, 2))
        rows[~is_finite] = 0
        bulk = normalize_ranks(rows)
        folded = normalize_ranks(np.abs(rows - np.median(rows, axis=1)[:, None]))
        ess = compute_ess(to_chain_major(bulk, chain_count))
        r_hat = np.fmax(compute_r_hat(bulk), compute_r_hat(folded))
        return np.where(is_finite, np.array([ess, r_hat]), np.nan)

    ess, r_hat = np.hstack(list(map_in_threads(diagnose_batch, make_column_slices(values))))
    return {"ess_bulk": ess, "r_hat": r_hat if chain_count > 1 else np.full(len(ess), np.nan)}


def get_r_hat_limit(chain_count: int, element_count: int) -> float:
    """Return the limit for the largest R-hat of ``element_count`` elements.

    For converged chains, ``R-hat - 1`` is about proportional to a chi-squared variable. Scaling it
    by a Bonferroni quantile keeps the false alarm rate at that of ``MAX_R_HAT`` for one element.
    """
    rates = FALSE_ALARM_RATE / np.array([max(element_count, 1), 1])
    corrected, single = scipy.special.chdtri(2 * chain_count - 1, rates)
    return 1 + (MAX_R_HAT - 1) * corrected / single


def select_candidates(values: ColumnValues) -> np.ndarray:
    """Select the columns of (chain, draw, column) ``values`` that may have the worst ESS or R-hat.

    Ranking every column costs many times more than these statistics of batch means.
    """
    _, draw_count, column_count = values.shape
    if column_count <= 3 * CANDIDATES_PER_STATISTIC or draw_count < 2 * BATCHES_PER_HALF_CHAIN:
        return np.arange(column_count)
    batches = map_in_threads(
        lambda batch: compute_batch_statistics(values[..., batch]), make_column_slices(values)
    )
    statistics = np.hstack(list(batches))
    return np.unique(np.argsort(-statistics, axis=1)[:, :CANDIDATES_PER_STATISTIC])


def compute_batch_statistics(values: np.ndarray) -> np.ndarray:
    """Compute between-batch variance fractions of (chain, draw, column) values, as (3, column).

    The rows are for short batches, for half chains, and for half chains of the folded values.
    Clipping the tails approximates rank normalization.
    """
    chain_count, draw_count, column_count = values.shape
    batch_count = 2 * BATCHES_PER_HALF_CHAIN
    rows = values[:, draw_count % batch_count :].reshape(-1, column_count)
    sample = np.sort(rows[:: max(len(rows) // QUANTILE_DRAW_COUNT, 1)], axis=0)
    low, median, high = sample[(np.array([0.03, 0.5, 0.97]) * len(sample)).astype(int)]
    # Clipping would erase a rare event.
    is_clipped = low < high
    with np.errstate(all="ignore"):
        rows = rows.clip(np.where(is_clipped, low, -np.inf), np.where(is_clipped, high, np.inf))
        rows -= median
        mean_squares = np.einsum("ij,ij->j", rows, rows) / len(rows)
        means = rows.reshape(chain_count * batch_count, -1, column_count).mean(axis=1)
        half_means = means.reshape(2 * chain_count, -1, column_count).mean(axis=1)
        folded_means = np.abs(rows).reshape(2 * chain_count, -1, column_count).mean(axis=1)
        fractions = [
            batch_means.var(axis=0) / (mean_squares - batch_means.mean(axis=0) ** 2)
            for batch_means in (means, half_means, folded_means)
        ]
    return np.nan_to_num(fractions)
