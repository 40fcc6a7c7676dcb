"""Posterior means with zero-variance control variates, on arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from pymc_stein.core.checks.bias import FALSE_POSITIVE_RATE
from pymc_stein.core.checks.modes import Mode
from pymc_stein.core.checks.screening import Screening, ValidatedDraws, validate_draws
from pymc_stein.core.control_variates.estimators import ESTIMATORS, FittedControls, ModeEstimate
from pymc_stein.core.control_variates.options import Method, Order, Penalty, ZvcvOptions
from pymc_stein.core.control_variates.partial_sums import ResidualSums
from pymc_stein.core.draws import Draws, get_sample_shape, validate_draw_values, validate_weights
from pymc_stein.core.kernel.base_kernel import Kernel
from pymc_stein.core.kernel.preconditioner import Preconditioner
from pymc_stein.core.operator.user_basis import Basis, evaluate_basis_controls
from pymc_stein.core.stats.plain_mean import (
    PlainMean,
    QuantityMetadata,
    is_event,
    make_column_slices,
)
from pymc_stein.core.stats.zero_mean import compute_t_pvalues
from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.runtime.columns import ColumnValues
from pymc_stein.runtime.threads import limit_blas_threads, map_in_threads

QUANTITIES_PER_PASS = 512  # Their slopes take up to 50 MB.
PROGRESS_TITLE = "Fitting control variates"
# Pairs of a maximum number of jumps in all the quantities, and the number of interacting
# coordinates for each jump. Six reduce the variance 2.5 times more than none, in 3 times the time.
INTERACTION_COUNTS = ((60, 6), (200, 3), (1200, 1))

# Sums over draws that are not in memory. Given a slice of the quantities and their controls in each
# mode, it returns each mode's plain means and residual sums.
PartitionMapper = Callable[
    [slice, Sequence[FittedControls]], Sequence[tuple[PlainMean, ResidualSums]]
]


@dataclass(frozen=True)
class ArrayEstimate:
    """Estimates of posterior means, with their Monte Carlo standard errors.

    Attributes
    ----------
    mean, mcse
        Arrays with the shape of one draw's values.
    screening
        The outcome of the checks on the draws.
    batch_errors
        Each batch of draws' contribution to the error, shape (quantity, batch). They show how the
        errors of different quantities are correlated.
    """

    mean: np.ndarray
    mcse: np.ndarray
    screening: Screening = field(default_factory=Screening)
    batch_errors: np.ndarray = field(default_factory=lambda: np.empty((0, 0)), repr=False)

    @property
    def burn_in(self) -> int:
        """The number of draws dropped from the start of each chain."""
        return self.screening.burn_in

    @property
    def corrected(self) -> bool:
        """Whether the draws were found to be biased."""
        return self.screening.corrected

    @property
    def mode_masses(self) -> tuple[float, ...]:
        """The estimated posterior mass of each mode."""
        return self.screening.mode_masses


def zvcv(
    values: ArrayLike,
    x: ArrayLike,
    score: ArrayLike,
    *,
    logp: ArrayLike | None = None,
    method: Method = "polynomial",
    order: Order = "auto",
    penalty: Penalty = "auto",
    control_vars: Sequence[int] | None = None,
    basis: Basis | None = None,
    weights: ArrayLike | None = None,
    kernel: Kernel = "imq",
    preconditioner: Preconditioner = "whiten",
    stein_order: int = 1,
    smooth: ArrayLike | None = None,
    backend: Backend = None,
) -> ArrayEstimate:
    """Estimate the posterior mean of ``values`` with control variates.

    Parameters
    ----------
    values
        The quantities at each draw. Their shape starts with that of the draws.
    x, score, logp, smooth, backend
        As in :func:`thin`.
    method, order, penalty, weights, kernel, preconditioner, stein_order
        As in :func:`pymc_stein.zvcv`.
    control_vars
        The indices of the dims that give control variates; by default, all.
    basis
        A function from one symbolic position, a vector, to PyTensor expressions of it.

    Returns
    -------
    ArrayEstimate
        ``mean`` and ``mcse`` have the shape of one draw's values.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(1000, 2))
    >>> zvcv(x**2, x, -x).mean.round(8)
    array([1., 1.])
    """
    options = ZvcvOptions.from_arguments(
        method, order, penalty, kernel, preconditioner, stein_order, backend
    )
    draws = Draws.from_arrays(x, score, logp, smooth)
    flat_values = validate_draw_values("values", values, x, draws)
    has_score = np.ones(draws.dim, bool) if smooth is None else np.asarray(smooth)
    control_mask = has_score & make_dim_mask(control_vars, len(has_score))
    if weights is not None:
        draws = replace(draws, weights=validate_weights(weights, x, draws))
    if basis is not None:
        positions = np.reshape(np.asarray(x, float), (draws.sample_count, -1))
        scores = np.reshape(np.asarray(score, float), (draws.sample_count, -1))
        controls = evaluate_basis_controls(basis, positions, scores, control_mask)
        draws = replace(draws, basis=controls.reshape(draws.chain_count, draws.draw_count, -1))
    event_mask = is_event(np.reshape(np.asarray(values), flat_values.shape), axis=(0, 1))
    control_variates = ControlVariates(draws, options, control_mask[has_score])
    result = control_variates(flat_values, QuantityMetadata.from_events(event_mask))
    shape = np.shape(values)[len(get_sample_shape(np.asarray(x))) :]
    return replace(result, mean=result.mean.reshape(shape), mcse=result.mcse.reshape(shape))


def make_dim_mask(indices: Sequence[int] | None, dim: int) -> np.ndarray:
    """Make a mask of length ``dim`` that selects ``indices``, or everything for ``None``."""
    if indices is None:
        return np.ones(dim, bool)
    mask = np.zeros(dim, bool)
    try:
        mask[np.asarray(indices)] = True
    except IndexError as error:
        raise SteinError(
            f"control_vars={indices!r} must hold indices of the {dim} dims: {error}"
        ) from error
    return mask


class ControlVariates:
    """Validates the draws and factors their control variates once. Call it on any values.

    Parameters
    ----------
    draws, options
        The draws, and the validated arguments.
    control_mask
        A mask of the smooth coordinates that give control variates, shape (dim,).

    Attributes
    ----------
    validated
        The draws after burn-in, with their modes and any bias corrections.
    estimators
        One estimator per mode.
    """

    @limit_blas_threads()
    def __init__(self, draws: Draws, options: ZvcvOptions, control_mask: np.ndarray) -> None:
        options.check_size(draws, int(control_mask.sum()))
        estimator_class = ESTIMATORS[options.estimator_name]
        # 1. Drop the burn-in, find the modes, and check each mode for bias.
        if estimator_class.has_safeguards:
            self.validated = validate_draws(draws)
        else:
            self.validated = ValidatedDraws(draws)
        # 2. Build each mode's control variates.
        modes = zip(
            self.validated.split_by_mode(draws), self.validated.correction_weights, strict=True
        )
        self.estimators = [
            estimator_class(mode_draws, options, control_mask, correction_weights)
            for mode_draws, correction_weights in modes
        ]

    @limit_blas_threads()
    def __call__(
        self,
        values: ColumnValues,
        metadata: QuantityMetadata,
        plain: PlainMean | None = None,
        mapper: PartitionMapper | None = None,
    ) -> ArrayEstimate:
        """Estimate the posterior mean of each quantity.

        Parameters
        ----------
        values, metadata
            The values, shape (chain, draw, quantity), and what is known about each quantity.
        plain
            Their plain means over these draws, if already computed.
        mapper
            If given, these draws are a subsample, and ``mapper`` sums over the full set.
        """
        metadata = assign_interaction_counts(metadata)
        mode_values = list(self.validated.split_by_mode(values))
        mode_plain_means = []
        for estimator, drawn_values in zip(self.estimators, mode_values, strict=True):
            draws = estimator.input_draws
            if plain is not None and draws is self.validated.draws:
                mode_plain_means.append(plain)
            else:
                mode_plain_means.append(PlainMean.from_values(drawn_values, metadata, draws))

        estimate_batch = partial(
            self.estimate_columns, mode_values, mode_plain_means, metadata, mapper
        )
        if mapper is None and all(estimator.stride == 1 for estimator in self.estimators):
            # Every draw is a training draw, so small batches of quantities run in parallel.
            batches = make_column_slices(values)
            results = list(map_in_threads(estimate_batch, batches, title=PROGRESS_TITLE))
        else:
            # A pass over the draws is expensive, so each serves many quantities.
            starts = range(0, values.shape[2], QUANTITIES_PER_PASS)
            batches = [slice(start, start + QUANTITIES_PER_PASS) for start in starts]
            results = list(map_in_threads(estimate_batch, batches, 1, PROGRESS_TITLE))

        screening = self.validated.screening
        estimates = []
        for mode, estimator in enumerate(self.estimators):
            estimate = ModeEstimate.concatenate_records([result[mode] for result in results])
            may_be_biased = mapper and estimator.has_safeguards and not estimator.is_corrected
            if may_be_biased and has_significant_shift(estimate):
                screening = replace(screening, corrected=True)
                mcse = np.hypot(estimate.mcse, estimate.mean - estimate.plain_mean)
                estimate = replace(estimate, mcse=mcse)
            estimates.append(estimator.finalize_estimates(mode_values[mode], metadata, estimate))
        # 6. Weight the modes by their masses.
        return combine_mode_estimates(self.validated.modes, estimates, screening)

    def estimate_columns(
        self,
        mode_values: Sequence[ColumnValues],
        mode_plain_means: Sequence[PlainMean],
        metadata: QuantityMetadata,
        mapper: PartitionMapper | None,
        columns: slice,
    ) -> list[ModeEstimate]:
        """Estimate the means of the quantities ``columns`` within each mode."""
        modes = list(zip(self.estimators, mode_values, mode_plain_means, strict=True))
        # 3. Regress the quantities on the control variates, at the training draws.
        fits = [
            estimator.fit_controls(
                values[:, :: estimator.stride][..., columns], metadata[columns], plain[columns]
            )
            for estimator, values, plain in modes
        ]
        mapped_sums = mapper(columns, [controls for controls, _ in fits]) if mapper else None
        estimates = []
        for mode, (estimator, values, plain) in enumerate(modes):
            controls, sums = fits[mode]
            batch_plain = plain[columns]
            # 4. Sum the residuals over all the draws, unless they are biased: more would not help.
            if mapped_sums and not estimator.is_corrected:
                batch_plain, sums = mapped_sums[mode]
            elif estimator.stride > 1:
                sums = estimator.sum_over_segments(controls, values, columns)
            # 5. Convert the sums to means and MCSEs.
            estimates.append(estimator.compute_estimates(controls, batch_plain, sums))
        return estimates


def assign_interaction_counts(metadata: QuantityMetadata) -> QuantityMetadata:
    """Set ``interaction_counts`` from the total number of jumps, which bounds the run time."""
    jump_count = sum(
        max(len(level_sets), int(is_indicator))
        for level_sets, is_indicator in zip(metadata.level_sets, metadata.is_event, strict=True)
    )
    counts = [count for max_jumps, count in INTERACTION_COUNTS if jump_count <= max_jumps]
    interaction_counts = np.full(len(metadata.is_event), max(counts, default=0))
    return replace(metadata, interaction_counts=interaction_counts)


def has_significant_shift(estimate: ModeEstimate) -> bool:
    """Return whether the controls, whose expectation is zero, moved a mean beyond its error.

    The full set of draws can reveal a bias that was too small for the check on a subsample.
    """
    shift = estimate.mean - estimate.plain_mean
    t_statistics = shift / (np.hypot(estimate.plain_mcse, estimate.mcse) + 1e-300)
    pvalues = compute_t_pvalues(t_statistics, estimate.plain_ess)
    return bool(pvalues.min() < FALSE_POSITIVE_RATE / len(shift))


def combine_mode_estimates(
    modes: Sequence[Mode], estimates: Sequence[ModeEstimate], screening: Screening
) -> ArrayEstimate:
    """Average the ``estimates`` by the masses of their ``modes``, whose errors add to the MCSE."""
    means = np.array([estimate.mean for estimate in estimates])
    mcses = np.array([estimate.mcse for estimate in estimates])
    batch_errors = np.array([estimate.batch_errors.T for estimate in estimates])
    masses, log_mass_mcses = np.array([(mode.mass, mode.log_mass_mcse) for mode in modes]).T
    mean = means[0] + masses @ (means - means[0])
    if screening.missed_modes:
        # The modes that were found are then a sample of all the modes, with a sampling error.
        log_mass_mcses = np.hypot(log_mass_mcses, (1 - masses @ masses) ** -0.5)
    error_terms = np.vstack([mcses, log_mass_mcses[:, None] * (means - mean)])
    mcse = np.hypot.reduce(np.tile(masses, 2)[:, None] * error_terms)
    return ArrayEstimate(mean, mcse, screening, batch_errors.T @ masses)
