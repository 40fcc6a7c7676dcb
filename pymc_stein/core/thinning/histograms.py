"""Summarize draws that exceed memory for thinning, as sums that add across partitions."""

from dataclasses import dataclass

import numpy as np

from pymc_stein.core.checks.bias_controls import BiasControls
from pymc_stein.core.checks.modes import Mode
from pymc_stein.core.checks.screening import ValidatedDraws
from pymc_stein.core.checks.weighted_sample import WeightedSample
from pymc_stein.core.draws import Draws, to_quantity_major
from pymc_stein.core.thinning.marginal_kernel import Histograms
from pymc_stein.core.whitening import Whitening
from pymc_stein.runtime.columns import ColumnValues

# Bins are uniform in arcsinh, so that they are narrow in the bulk and still cover a heavy tail.
BIN_COUNT = 1024
ARCSINH_RANGE = 6.0


@dataclass(frozen=True)
class ModeControls:
    """The control variates that refine the weights within one mode.

    Attributes
    ----------
    is_varying
        The (dim,) mask of the coordinates that vary within the mode.
    whitening, families
        The whitening of those coordinates, and the control variates on the whitened draws.
    """

    mode: Mode
    is_varying: np.ndarray
    whitening: Whitening
    families: list[BiasControls]

    def compute_sums(self, draws: Draws) -> list[np.ndarray]:
        """Sum each family's control variates over the draws, averaging over the mode's chains."""
        mode_draws = draws[self.mode.chain_indices].restrict_smooth(self.is_varying)
        x, score = self.whitening.whiten_transposed(*mode_draws.flat_arrays, float)
        return [
            family.compute_sums(x, score, slice(None))[0] / mode_draws.chain_count
            for family in self.families
        ]


class HistogramPlan:
    """The bins and control variates for all post-burn-in draws, fitted on a subsample.

    Attributes
    ----------
    mode_controls
        The control variates of each mode.
    base_weights
        The (chain, draw) weights of the subsample before refinement, uniform within each mode.
    centers, scales
        The median of each marginal and its mean absolute deviation from it, as (marginal,).
    """

    def __init__(
        self, validated: ValidatedDraws, sample: WeightedSample, marginals: ColumnValues
    ) -> None:
        draws_by_mode = validated.split_by_mode(validated.draws)
        self.mode_controls = [
            ModeControls(
                mode, draws.find_varying_coordinates(), check.whitening, check.refinement_families
            )
            for mode, draws, check in zip(
                validated.modes, draws_by_mode, validated.bias_checks, strict=True
            )
        ]
        self.base_weights = validated.combine_mode_weights(
            np.full(check.draws.sample_count, 1 / check.draws.sample_count)
            for check in validated.bias_checks
        )
        values = sample.take_rows(marginals)
        self.centers = np.median(values, axis=0)
        self.scales = np.abs(values - self.centers).mean(axis=0)
        self.scales[self.scales == 0] = 1

    def compute_sums(self, draws: Draws, marginals: np.ndarray) -> np.ndarray:
        """Compute the sums of one partition, whose ``marginals`` are (chain, draw, marginal).

        The result is one vector, so that partitions can be added: the mass of each bin, the first
        moment of each bin, then the sums of each mode's control variates.
        """
        weights = np.repeat(self.base_weights.sum(axis=1), draws.draw_count)
        histograms = np.empty((2, len(self.centers), BIN_COUNT))
        masses, moments = histograms
        for index, values in enumerate(to_quantity_major(marginals)):
            standardized = (values - self.centers[index]) / self.scales[index]
            bin_positions = (np.arcsinh(standardized) / ARCSINH_RANGE + 1) * (BIN_COUNT / 2)
            bin_indices = bin_positions.clip(0, BIN_COUNT - 1).astype(int)
            masses[index] = np.bincount(bin_indices, weights, BIN_COUNT)
            moments[index] = np.bincount(bin_indices, weights * standardized, BIN_COUNT)
        sums = [histograms.ravel()]
        for controls in self.mode_controls:
            sums.extend(controls.compute_sums(draws))
        return np.concatenate(sums)

    def build_histograms(
        self, means: np.ndarray, validated: ValidatedDraws, sample: WeightedSample
    ) -> Histograms:
        """Build the histograms from the total of ``compute_sums``, divided by the chain length."""
        histogram_size = BIN_COUNT * len(self.centers)
        control_counts = [
            family.control_count for controls in self.mode_controls for family in controls.families
        ]
        split_indices = np.cumsum([histogram_size, histogram_size, *control_counts])[:-1]
        masses, moments, *control_means = np.split(means, split_indices)
        family_means = iter(control_means)
        refined_weights = validated.combine_mode_weights(
            check.compute_refinement_weights(
                [next(family_means) for _ in check.refinement_families]
            )
            for check in validated.bias_checks
        )
        bin_means = (moments / np.maximum(masses, 1e-300)).reshape(-1, BIN_COUNT)
        return Histograms(
            centers=self.centers[:, None] + self.scales[:, None] * bin_means,
            masses=masses.reshape(-1, BIN_COUNT),
            weight_adjustments=sample.take_rows(refined_weights - self.base_weights),
        )
