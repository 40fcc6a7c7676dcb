"""Stacking: each quantity gets the combination of controls with the least held-out variance."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from pymc_stein.core.control_variates.candidates import Candidate, build_candidates
from pymc_stein.core.control_variates.families.family import FittedFamily
from pymc_stein.core.control_variates.features import Features, FeatureScaling
from pymc_stein.core.control_variates.options import ZvcvOptions
from pymc_stein.core.control_variates.partial_sums import ResidualSums
from pymc_stein.core.control_variates.per_quantity import PerQuantityFit, PerQuantityFitter
from pymc_stein.core.draws import Draws
from pymc_stein.core.regression.crossfit import FOLD_COUNT, make_fold_slices, stack_candidates
from pymc_stein.core.stats.mcse import compute_square_statistics, inflate_for_kurtosis
from pymc_stein.core.stats.plain_mean import QuantityMetadata

CHUNK_DRAW_COUNT = 4000  # The number of draws whose controls are in memory at once.
# Small families use longer chunks, because short calls hold the GIL and serialize the threads.
LONG_CHUNK_DRAW_COUNT = 16_000
MAX_CONTROLS_FOR_LONG_CHUNK = 50
# Lower weights leave over 0.5% of errors beyond 4 MCSE on skewed posteriors. Higher ones
# understate the variance reduction.
LEVERAGE_WEIGHT = 10.0
JACKKNIFE_WEIGHT = 3.0
MIN_EXTENT = 4.0  # In standard deviations. An indicator's controls have a wider range than it has.


@dataclass(frozen=True)
class StackedFit:
    """The fitted controls of some standardized quantities, and errors that residuals do not show.

    Attributes
    ----------
    scaling
        The transformations with which to evaluate the controls.
    fitted_families
        The controls and their slopes.
    threshold_error
        The error from the uncertain location of a threshold, shape (quantity,).
    tail_sd
        The per-draw error from unsampled tails, estimated from the leverage and from the
        disagreement between folds, shape (quantity,).
    """

    scaling: FeatureScaling
    fitted_families: list[FittedFamily]
    threshold_error: np.ndarray
    tail_sd: np.ndarray

    @classmethod
    def concatenate_fits(cls, fits: Sequence[Self]) -> Self:
        """Concatenate the fits' quantities, merging the slopes of the families that they share."""
        if len(fits) == 1:
            return fits[0]
        groups = defaultdict(list)
        start = 0
        for fit in fits:
            indices = start + np.arange(len(fit.threshold_error))
            for fitted in fit.fitted_families:
                reindexed = replace(fitted, quantity_indices=list(indices[fitted.quantity_indices]))
                groups[id(fitted.family)].append(reindexed)
            start += len(indices)
        fitted_families = [
            FittedFamily(
                group[0].family,
                group[0].control_means,
                np.concatenate([fitted.slopes for fitted in group], axis=2),
                list(np.r_[*(fitted.quantity_indices for fitted in group)]),
            )
            for group in groups.values()
        ]
        threshold_error = np.concatenate([fit.threshold_error for fit in fits])
        tail_sd = np.concatenate([fit.tail_sd for fit in fits])
        return cls(fits[0].scaling, fitted_families, threshold_error, tail_sd)

    def add_unobserved_error(
        self,
        mcse: np.ndarray,
        max_mcse: np.ndarray,
        extent: np.ndarray,
        sample_count: float,
        ess: np.ndarray,
    ) -> np.ndarray:
        """Add the errors that the residuals do not show to their ``mcse``.

        Draws that happen to miss a tail leave the controls' means far from zero, so the regression
        extrapolates. That error is bounded by the effect of one effective draw beyond ``extent``.
        All arrays have shape (quantity,), in units of each quantity's standard deviation.

        Parameters
        ----------
        mcse
            The MCSE of the residuals' mean.
        max_mcse
            The level above which the tail error does not raise the result.
        extent
            The largest distance of a drawn value from the mean.
        sample_count, ess
            The number of draws, and their effective sample size.
        """
        mcse = np.hypot(mcse, self.threshold_error)
        max_tail_error = np.maximum(extent, MIN_EXTENT) ** 2 / 4 / np.minimum(sample_count, 2 * ess)
        tail_error = np.minimum(self.tail_sd / np.sqrt(sample_count), max_tail_error)
        return np.maximum(mcse, np.minimum(np.hypot(mcse, tail_error), max_mcse))

    def compute_sums(
        self, values: np.ndarray, draws: Draws, fold_edges: np.ndarray, weights: np.ndarray | None
    ) -> ResidualSums:
        """Subtract the controls from a segment's values, and summarize the residuals.

        Parameters
        ----------
        values, draws
            The standardized values, shape (quantity, draw), and their draws.
        fold_edges
            The draws between consecutive edges use that fold's slopes.
        weights
            Weights of shape (chain, draw), or ``None``.
        """
        residuals = values.copy()
        families_by_chunk_size = defaultdict(list)
        for fitted in self.fitted_families:
            is_small = fitted.family.tier_sizes[-1] <= MAX_CONTROLS_FOR_LONG_CHUNK
            chunk_size = LONG_CHUNK_DRAW_COUNT if is_small else CHUNK_DRAW_COUNT
            families_by_chunk_size[chunk_size].append(fitted)

        for fold, (fold_start, fold_stop) in enumerate(pairwise(fold_edges)):
            for chunk_size, fitted_families in families_by_chunk_size.items():
                for start in range(fold_start, fold_stop, chunk_size):
                    rows = slice(start, min(start + chunk_size, fold_stop))
                    fold_slices = [slice(0, 0)] * FOLD_COUNT
                    fold_slices[fold] = slice(0, rows.stop - start)
                    features = Features(self.scaling, draws.take_rows(rows), fold_slices)
                    for fitted in fitted_families:
                        prediction = fitted.slopes[fold].T @ fitted.family.evaluate(features).T
                        residuals[fitted.quantity_indices, rows] -= prediction
        return ResidualSums.from_residuals(residuals, draws.chain_count, weights)


class StackingFitter:
    """Cross-fits every candidate on ``draws``, and stacks the candidates for each quantity.

    The plain mean is always one of the candidates.
    """

    def __init__(self, draws: Draws, options: ZvcvOptions) -> None:
        scaling = FeatureScaling(draws, options.compute_gram)
        self.features = Features(scaling, draws, make_fold_slices(draws.sample_count))
        self.shared_candidates, coordinate_controls = build_candidates(self.features, options)
        self.per_quantity_fitter: PerQuantityFitter | None = None
        if coordinate_controls is not None:
            self.per_quantity_fitter = PerQuantityFitter(self.features, coordinate_controls)

    def fit_controls(
        self, values: np.ndarray, metadata: QuantityMetadata
    ) -> tuple[np.ndarray, StackedFit]:
        """Fit controls to standardized ``values`` of shape (quantity, draw).

        Return the values minus their held-out controls, in the same shape, and the fit.
        """
        center = values.mean(axis=1, keepdims=True)
        centered = values - center
        if self.per_quantity_fitter is None:
            per_quantity = PerQuantityFit.from_values(centered)
        else:
            per_quantity = self.per_quantity_fitter.fit_controls(centered, metadata)

        # The shared families are fitted at two stages: before and after the per-quantity controls.
        # Indicators skip the first, since smooth controls alone do little for a jump.
        are_steps = metadata.is_event.all() and all(metadata.level_sets)
        if self.per_quantity_fitter is None or are_steps:
            responses = per_quantity.residuals
        else:
            responses = np.vstack([centered, per_quantity.residuals])
        max_variance = per_quantity.residuals.var(axis=1).max()
        candidates = [
            candidate
            for candidate in self.shared_candidates
            if max_variance > candidate.variance_threshold
        ]
        if are_steps and not metadata.interaction_counts.any():
            candidates = []  # With thousands of indicators, they would dominate the run time.

        slopes = [candidate.regression.fit_slopes(responses.T) for candidate in candidates]
        candidate_residuals = compute_candidate_residuals(responses, candidates, slopes)
        residuals, weights = stack_candidates(
            candidate_residuals.reshape(-1, *values.shape), self.features.weights
        )
        weights = weights.reshape(len(candidate_residuals), -1, len(values))
        fitted_families = combine_slopes(per_quantity.fitted_families, candidates, slopes, weights)
        tail_sd = estimate_tail_sd(residuals, fitted_families, per_quantity.leverage)
        fit = StackedFit(
            self.features.scaling, fitted_families, per_quantity.threshold_error, tail_sd
        )
        return residuals + center, fit


def compute_candidate_residuals(
    responses: np.ndarray, candidates: list[Candidate], slopes: list[np.ndarray]
) -> np.ndarray:
    """Compute the held-out residuals of (response, draw) ``responses`` for every ridge and tier.

    The result has shape (candidate, response, draw). Its first entry is ``responses`` unchanged.
    """
    counts = [candidate_slopes.shape[2] for candidate_slopes in slopes]
    residuals = np.empty((1 + sum(counts), *responses.shape))
    residuals[0] = responses
    start = 1
    for candidate, candidate_slopes, count in zip(candidates, slopes, counts, strict=True):
        out = residuals[start : start + count]
        candidate.regression.compute_residuals(responses, candidate_slopes, out)
        start += count
    return residuals


def combine_slopes(
    per_quantity_families: list[FittedFamily],
    candidates: list[Candidate],
    slopes: list[np.ndarray],
    weights: np.ndarray,
) -> list[FittedFamily]:
    """Reduce the stacking weights and the candidates' slopes to one set of slopes per family.

    Parameters
    ----------
    per_quantity_families
        The per-quantity controls, which apply only at the last stage.
    candidates, slopes
        The shared candidates, and their slopes of shape (fold, control, candidate, response).
    weights
        The stacking weights, shape (candidate, stage, quantity).
    """
    last_stage_weight = weights[:, -1].sum(axis=0)
    fitted_families = [
        replace(fitted, slopes=fitted.slopes * last_stage_weight[fitted.quantity_indices])
        for fitted in per_quantity_families
    ]
    start = 1
    for candidate, candidate_slopes in zip(candidates, slopes, strict=True):
        stop = start + candidate_slopes.shape[2]
        candidate_weights = weights[start:stop]
        # The axes are fold (f), control (p), candidate (c), stage (s) and quantity (q).
        by_stage = candidate_slopes.reshape(FOLD_COUNT, -1, *candidate_weights.shape)
        stacked_slopes = np.einsum("fpcsq,csq->fpq", by_stage, candidate_weights)
        control_means = candidate.regression.control_means
        fitted_families.append(
            FittedFamily(candidate.family, control_means, stacked_slopes, slice(None))
        )
        start = stop
    return fitted_families


def estimate_tail_sd(
    residuals: np.ndarray, fitted_families: list[FittedFamily], leverage: np.ndarray
) -> np.ndarray:
    """Estimate ``StackedFit.tail_sd`` from (quantity, draw) residuals and (quantity,) leverages."""
    quantity_count, sample_count = residuals.shape
    fold_offsets = np.zeros((FOLD_COUNT, quantity_count))
    for fitted in fitted_families:
        fold_offsets[:, fitted.quantity_indices] += fitted.fold_offsets
    jackknife_sd = fold_offsets.std(axis=0) * np.sqrt((FOLD_COUNT - 1) * sample_count)
    residual_sd = inflate_for_kurtosis(residuals.std(axis=1), *compute_square_statistics(residuals))
    return np.hypot(LEVERAGE_WEIGHT * leverage * residual_sd, JACKKNIFE_WEIGHT * jackknife_sd)
