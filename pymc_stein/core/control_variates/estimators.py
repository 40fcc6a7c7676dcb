"""The cross-fitted, least-squares and interpolating estimators, for the draws of one mode."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pymc_stein.core.control_variates.families.kernel import compute_interpolation_weights
from pymc_stein.core.control_variates.options import ZvcvOptions
from pymc_stein.core.control_variates.partial_sums import ResidualSums
from pymc_stein.core.control_variates.stacking import CHUNK_DRAW_COUNT, StackedFit, StackingFitter
from pymc_stein.core.draws import Draws, flatten_chains, to_chain_major, to_quantity_major
from pymc_stein.core.operator.polynomials import make_control_function
from pymc_stein.core.regression.crossfit import compute_fold_edges
from pymc_stein.core.regression.least_squares import MIN_CHUNK_ROWS, InterceptRegression
from pymc_stein.core.stats.mcse import inflate_for_low_ess
from pymc_stein.core.stats.plain_mean import (
    MIN_EVENT_COUNT,
    PerQuantityRecord,
    PlainMean,
    QuantityMetadata,
    make_column_slices,
)
from pymc_stein.core.whitening import Whitening
from pymc_stein.runtime.columns import ColumnValues
from pymc_stein.runtime.slicing import compute_stride, make_chunk_slices, make_segment_slices
from pymc_stein.runtime.threads import map_in_threads

# Slopes fitted on this many draws have negligible error. They are applied to all the draws.
MAX_FITTED_DRAWS = 16_000
ELEMENTS_PER_SEGMENT = 2_000_000  # Each thread holds this many for its segment of draws.
MAX_SEGMENT_DRAWS = 50_000  # Longer segments would leave a thread idle.


@dataclass(frozen=True)
class LeastSquaresFit:
    """Least-squares slopes fitted on a subsample.

    The cross products from ``compute_sums`` correct its intercept to that of all the draws.

    Attributes
    ----------
    order, standardization
        The arguments of ``make_control_function``.
    whitener
        Makes the subsample's centered controls orthonormal, shape (rank, control).
    slopes
        Shape (quantity, control).
    """

    order: int | None
    standardization: Whitening
    whitener: np.ndarray
    slopes: np.ndarray

    def compute_sums(
        self, values: np.ndarray, draws: Draws, _fold_edges: np.ndarray, _weights: object
    ) -> ResidualSums:
        """Subtract the controls from (quantity, draw) ``values``, and summarize the residuals."""
        evaluate_controls = make_control_function(draws, self.order, self.standardization)
        residuals = values.copy()
        cross_products = 0.0
        for rows in make_chunk_slices(draws.sample_count, len(self.whitener), MIN_CHUNK_ROWS):
            controls = evaluate_controls(rows)
            residuals[:, rows] -= self.slopes @ controls
            design = np.vstack([np.ones(controls.shape[1]), self.whitener @ controls])
            cross_products += design @ np.vstack([design, residuals[:, rows]]).T
        sums = ResidualSums.from_residuals(residuals, draws.chain_count)
        return replace(sums, cross_products=cross_products)


@dataclass(frozen=True)
class FittedControls:
    """Everything needed to subtract some quantities' controls from a segment, on any worker.

    Attributes
    ----------
    coordinate_masks
        A mask of the smooth coordinates that give controls, then a mask of those that vary.
    plain
        The plain means, whose ``mean`` and ``sd`` standardize the quantities.
    value_range
        Each quantity's minimum and maximum over the training draws, shape (2, quantity).
    is_unreliable
        A mask of the rare events and the quantities with infinite variance. Their MCSE is at least
        that of the plain mean.
    is_improvable
        A mask of the quantities that have controls.
    fit
        The controls of those quantities, or ``None`` if there are none.
    """

    coordinate_masks: tuple[np.ndarray, np.ndarray]
    plain: PlainMean
    value_range: np.ndarray
    is_unreliable: np.ndarray
    is_improvable: np.ndarray
    fit: StackedFit | LeastSquaresFit | None = None

    def standardize_values(self, values: np.ndarray) -> np.ndarray:
        """Standardize the improvable (chain, draw, quantity) ``values``, as (quantity, draw)."""
        rows = to_quantity_major(values)[self.is_improvable]
        plain = self.plain[self.is_improvable]
        return (rows - plain.mean[:, None]) / plain.sd[:, None]

    def compute_sums(
        self,
        draws: Draws,
        values: np.ndarray,
        start: int,
        chain_length: int,
        weights: np.ndarray | None = None,
    ) -> ResidualSums:
        """Summarize the standardized residuals of one segment.

        Parameters
        ----------
        draws, values
            The segment's draws, and its values of shape (chain, draw, quantity).
        start, chain_length
            The index of its first draw in each chain, and the length of the whole chains. Together
            they determine each draw's fold.
        weights
            Weights of shape (chain, draw), or ``None``.
        """
        if self.fit is None:
            return ResidualSums()
        chain_starts = chain_length * np.arange(draws.chain_count)[:, None]
        flat_indices = (chain_starts + start + np.arange(draws.draw_count)).ravel()
        fold_edges = flat_indices.searchsorted(compute_fold_edges(draws.chain_count * chain_length))
        control_mask, varying_mask = self.coordinate_masks
        draws = draws.restrict_smooth(control_mask).restrict_smooth(varying_mask)
        return self.fit.compute_sums(self.standardize_values(values), draws, fold_edges, weights)


@dataclass(frozen=True)
class ModeEstimate(PerQuantityRecord):
    """The estimates from the draws of one mode, with and without control variates.

    ``batch_errors`` has shape (quantity, batch), and the other fields have shape (quantity,).
    """

    mean: np.ndarray
    mcse: np.ndarray
    batch_errors: np.ndarray
    plain_mean: np.ndarray
    plain_mcse: np.ndarray
    plain_ess: np.ndarray

    @classmethod
    def from_plain(cls, plain: PlainMean) -> Self:
        """Return the estimate without control variates, in arrays that may be overwritten."""
        return cls(
            mean=plain.mean.copy(),
            mcse=plain.conservative_mcse,
            batch_errors=plain.batch_errors.copy(),
            plain_mean=plain.mean,
            plain_mcse=plain.mcse,
            plain_ess=plain.ess,
        )


class Estimator(ABC):
    """Estimates means from the draws of one mode.

    Parameters
    ----------
    draws, options
        The mode's draws, and the validated arguments.
    control_mask
        A mask of the smooth coordinates that give control variates.
    correction_weights
        Weights that sum to one and correct biased draws, shape (chain × draw,), or ``None``.

    Attributes
    ----------
    has_safeguards
        Whether the draws are validated, quantities whose controls cannot be fitted reliably get
        their plain mean, and estimates are clipped to the range of the drawn values.
    stride
        The regression is fitted on every ``stride``-th draw.
    input_draws, draws
        The draws as given, and with the unused and the constant coordinates conditioned on.
    epsilon
        The relative rounding error of the positions and scores.
    """

    has_safeguards = False
    stride = 1

    def __init__(
        self,
        draws: Draws,
        options: ZvcvOptions,
        control_mask: np.ndarray,
        correction_weights: np.ndarray | None,
    ) -> None:
        is_varying = draws.find_varying_coordinates()
        self.input_draws = draws
        self.options = options
        self.is_corrected = correction_weights is not None
        self.coordinate_masks = (control_mask, is_varying[control_mask])
        self.min_ess = draws.restrict_smooth(is_varying).min_ess
        self.draws = draws.restrict_smooth(control_mask).restrict_smooth(is_varying[control_mask])
        self.draw_weights = draws.weights
        if correction_weights is not None:
            chain_weights = correction_weights.reshape(draws.chain_count, -1)
            self.draw_weights = draws.sample_count * chain_weights
        self.epsilon = float(np.finfo(np.float32).eps) if was_float32(self.draws) else 1e-14
        if self.draws.dim:
            self.prepare_controls()

    @abstractmethod
    def prepare_controls(self) -> None:
        """Build the controls and factor their Gram matrices, once for all quantities."""

    @abstractmethod
    def fit_regression(
        self, standardized: np.ndarray, metadata: QuantityMetadata
    ) -> tuple[StackedFit | LeastSquaresFit, ResidualSums]:
        """Fit (quantity, draw) values, and summarize the residuals at the training draws."""

    def fit_controls(
        self, values: np.ndarray, metadata: QuantityMetadata, plain: PlainMean
    ) -> tuple[FittedControls, ResidualSums]:
        """Fit controls to the quantities that they can improve.

        Parameters
        ----------
        values
            The values at every ``stride``-th draw, shape (chain, draw, quantity).
        metadata, plain
            The quantities' metadata, and their plain means over all the draws.

        Returns
        -------
        tuple
            The fitted controls, and the residuals' sums at the training draws.
        """
        rows = to_quantity_major(values)
        value_range = np.array([rows.min(axis=1), rows.max(axis=1)])
        low, high = value_range
        minority_count = np.minimum(plain.mean, 1 - plain.mean) * self.draws.sample_count
        is_rare_event = metadata.is_event & (minority_count < MIN_EVENT_COUNT)
        is_unreliable = is_rare_event | np.isinf(plain.mcse)
        is_varying = (high - low > 8 * np.spacing(np.abs(high))) & (plain.sd > 0)
        is_improvable = is_varying & (self.draws.dim > 0)
        if self.has_safeguards:
            # Selecting by the observed count corrects counts that are high by chance and keeps
            # those that are low, which biases probabilities down. So it applies only to level-set
            # controls, which need several draws on each side of the threshold.
            has_level_sets = np.array([bool(sets) for sets in metadata.level_sets], bool)
            is_improvable &= ~(is_rare_event & has_level_sets) & ~np.isinf(plain.mcse)
        controls = FittedControls(
            self.coordinate_masks, plain, value_range, is_unreliable, is_improvable
        )
        if not is_improvable.any():
            return controls, ResidualSums()
        standardized = controls.standardize_values(to_chain_major(rows, len(values)))
        fit, sums = self.fit_regression(standardized, metadata[is_improvable])
        return replace(controls, fit=fit), sums

    def sum_over_segments(
        self, controls: FittedControls, values: ColumnValues, columns: slice
    ) -> ResidualSums:
        """Summarize the residuals of the quantities ``columns`` over all the draws in memory.

        Each segment's controls are evaluated once for all those quantities.
        """
        draws = self.input_draws

        def sum_segment(segment: slice) -> ResidualSums:
            weights = None if self.draw_weights is None else self.draw_weights[:, segment]
            segment_values = values[:, segment][..., columns]
            return controls.compute_sums(
                draws[:, segment], segment_values, segment.start, draws.draw_count, weights
            )

        elements_per_draw = len(controls.is_unreliable) + draws.dim
        segment_size = int(
            np.clip(ELEMENTS_PER_SEGMENT // elements_per_draw, CHUNK_DRAW_COUNT, MAX_SEGMENT_DRAWS)
        )
        segments = make_segment_slices(0, draws.draw_count, draws.chain_count, segment_size)
        return sum(map_in_threads(sum_segment, segments), ResidualSums())

    def compute_estimates(
        self, controls: FittedControls, plain: PlainMean, sums: ResidualSums
    ) -> ModeEstimate:
        """Compute means and MCSEs from ``plain`` and ``sums``, which cover all the mode's draws."""
        estimate = ModeEstimate.from_plain(plain)
        if controls.fit is None:
            return estimate
        is_improvable = controls.is_improvable
        center = controls.plain.mean[is_improvable]
        sd = controls.plain.sd[is_improvable]
        value_range = controls.value_range[:, is_improvable]
        plain_mean = plain.mean[is_improvable]
        plain_mcse = estimate.mcse[is_improvable]
        sample_count = sum(segment.weight for segment in sums.segment_means)
        estimate.batch_errors[is_improvable] = sums.batch_sums * sd[:, None] / sample_count

        # ``shift`` and ``mcse`` start in units of ``sd``.
        shift, mcse = sums.compute_mean_and_mcse()
        if isinstance(controls.fit, LeastSquaresFit) and np.ndim(sums.cross_products):
            gram, products = np.hsplit(sums.cross_products, [len(sums.cross_products)])
            shift = np.linalg.solve(gram, products)[0]
        mean = center + shift * sd

        max_mcse = np.hypot(plain_mcse, mean - plain_mean) / sd
        # For any quantity, the slowest coordinate determines what the chains have not explored.
        ess = np.minimum(plain.ess[is_improvable], self.min_ess)
        if isinstance(controls.fit, StackedFit):
            extent = np.abs(value_range - center).max(axis=0) / sd
            mcse = controls.fit.add_unobserved_error(mcse, max_mcse, extent, sample_count, ess)
        if self.is_corrected:
            # The residuals do not show the remaining bias, so the whole correction counts as error.
            mcse = np.hypot(mcse, shift)
        mcse = inflate_for_low_ess(mcse, max_mcse, ess) * sd
        rounding_error = self.epsilon * (np.abs(mean) + 10 * sd)
        min_mcse = np.where(controls.is_unreliable[is_improvable], plain_mcse, rounding_error)
        mcse = np.maximum(mcse, min_mcse)

        # The variance can look finite on the training draws, and infinite on all the draws.
        is_infinite = np.isinf(plain_mcse)
        if self.has_safeguards:
            mean = np.where(is_infinite, plain_mean, mean.clip(*value_range))
        estimate.mean[is_improvable] = mean
        estimate.mcse[is_improvable] = np.where(is_infinite, np.inf, mcse)
        return estimate

    def finalize_estimates(
        self, values: ColumnValues, metadata: QuantityMetadata, estimate: ModeEstimate
    ) -> ModeEstimate:
        """Return ``estimate`` with each event's probability clipped to [0, 1]."""
        mean = np.where(metadata.is_event, estimate.mean.clip(0, 1), estimate.mean)
        return replace(estimate, mean=mean)


def was_float32(draws: Draws) -> bool:
    """Return whether the positions or the scores were rounded to float32, by their first draws."""
    first_draws = [draws.x[:, :8], draws.score[:, :8]]
    return draws.dim > 0 and any((array.astype(np.float32) == array).all() for array in first_draws)


class CrossFitEstimator(Estimator):
    """The default estimator: each fold uses control variates fitted on the other folds."""

    has_safeguards = True

    def prepare_controls(self) -> None:
        self.stride = compute_stride(
            self.draws.chain_count, self.draws.draw_count, MAX_FITTED_DRAWS
        )
        self.stacking = StackingFitter(self.draws[:, :: self.stride], self.options)

    def fit_regression(
        self, standardized: np.ndarray, metadata: QuantityMetadata
    ) -> tuple[StackedFit, ResidualSums]:
        results = map_in_threads(
            lambda batch: self.stacking.fit_controls(standardized[batch], metadata[batch]),
            make_column_slices(to_chain_major(standardized, 1)),
        )
        residuals, fits = zip(*results, strict=True)
        weights = None if self.draw_weights is None else self.draw_weights[:, :: self.stride]
        fit = StackedFit.concatenate_fits(fits)
        sums = ResidualSums.from_residuals(np.vstack(residuals), self.draws.chain_count, weights)
        return fit, sums


class LeastSquaresEstimator(Estimator):
    """The classical ZV-CV estimator: the intercept of one regression on all the draws."""

    def prepare_controls(self) -> None:
        x, _ = self.draws.flat_arrays
        self.standardization = Whitening.fit_diagonal(x)
        self.regression = InterceptRegression(
            make_control_function(self.draws, self.options.order, self.standardization),
            self.draws.sample_count,
            None if self.draw_weights is None else self.draw_weights.ravel(),
            self.options.compute_gram,
        )

    def fit_regression(
        self, standardized: np.ndarray, metadata: QuantityMetadata
    ) -> tuple[LeastSquaresFit, ResidualSums]:
        slopes, pseudo_values = self.regression.fit_values(standardized)
        fit = LeastSquaresFit(
            self.options.order, self.standardization, self.regression.whitener, slopes
        )
        return fit, ResidualSums.from_residuals(pseudo_values, self.draws.chain_count)


class InterpolatingEstimator(CrossFitEstimator):
    """The classical control functional estimator, which interpolates the values.

    An interpolant has no residuals, so its MCSE is derived from the cross-fitted estimate.
    """

    has_safeguards = False
    interpolation_weights: np.ndarray | None = None

    def prepare_controls(self) -> None:
        super().prepare_controls()
        self.interpolation_weights = compute_interpolation_weights(self.draws, self.options)

    def finalize_estimates(
        self, values: ColumnValues, metadata: QuantityMetadata, estimate: ModeEstimate
    ) -> ModeEstimate:
        """Replace the cross-fitted mean by the interpolant's; add the difference to the MCSE."""
        if self.interpolation_weights is not None:
            offsets = (
                flatten_chains(values[..., columns]) - estimate.mean[columns]
                for columns in make_column_slices(values)
            )
            difference = np.concatenate([self.interpolation_weights @ batch for batch in offsets])
            mcse = np.hypot(estimate.mcse, difference)
            estimate = replace(estimate, mean=estimate.mean + difference, mcse=mcse)
        return super().finalize_estimates(values, metadata, estimate)


ESTIMATORS: dict[str, type[Estimator]] = {
    "cross-fitted": CrossFitEstimator,
    "least squares": LeastSquaresEstimator,
    "interpolating": InterpolatingEstimator,
}
