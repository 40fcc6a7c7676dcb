"""Test whether draws are from the posterior, and correct them with weights if they are not."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from pymc_stein.core.checks import bias_controls
from pymc_stein.core.checks.bias_controls import BiasControls, RowIndex
from pymc_stein.core.draws import Draws
from pymc_stein.core.ess import compute_ess, compute_weights_ess
from pymc_stein.core.operator.polynomials import count_terms, list_terms, list_univariate_terms
from pymc_stein.core.regression.least_squares import InterceptRegression
from pymc_stein.core.regression.tilting import fit_exponential_tilt
from pymc_stein.core.stats.zero_mean import compute_t_pvalues, compute_zero_mean_pvalues
from pymc_stein.core.whitening import DRAWS_PER_DIM, Whitening
from pymc_stein.errors import SteinError
from pymc_stein.runtime.slicing import FlatView, make_chunk_slices, subsample_evenly
from pymc_stein.runtime.threads import map_in_threads

FALSE_POSITIVE_RATE = 1e-4  # A lower rate misses small biases; a higher one corrects valid runs.
DRAWS_PER_CONTROL = 6  # Fewer draws per control correct more biases, but overfit.
MAX_CONTROLS = 700  # The cost of the Gram matrix is quadratic in this.
# Weights are fitted on a subsample within these limits, and then evaluated at all draws.
MAX_FITTED_ELEMENTS = 1e7
MAX_FITTED_DRAWS = 16_000
MAX_TESTED_ELEMENTS = 5e8  # Above this, the cross terms take seconds.
MIN_CHUNK_ROWS = 32  # Fewer rows make NumPy's inner loops too short.
MAX_OUTLIER_CONTROLS = 16  # Each requires an ESS computation.
MIN_ESS = 20  # A smaller ESS gives no usable variance estimate.
# The limit on the difference between tilted and extrapolated moments, in standard deviations.
MAX_MOMENT_DIFFERENCE = 0.1
MAX_CONSTRAINT_RESIDUAL = 0.1  # In standard deviations of the controls.
MIN_DIM_FOR_DIRECTIONS = 6
MAX_DIM_FOR_DIRECTIONS = 2000


class BiasCorrection(NamedTuple):
    """An exponential tilt, with weights proportional to ``exp(slopes · controls)``.

    ``slopes`` has one entry per control of the first ``family_count`` families, and
    ``expected_error`` ranks alternative corrections.
    """

    expected_error: float
    family_count: int
    slopes: np.ndarray


class ControlMoments(NamedTuple):
    """The means of control variates and of their squares, each with shape (control,)."""

    mean: np.ndarray
    mean_square: np.ndarray


class BiasCheck:
    """A test of ``draws``, by control variates whose means are zero under the posterior.

    Attributes
    ----------
    is_testable
        Whether there are smooth coordinates, and enough draws.
    whitening
        The map to the space in which the controls are evaluated.
    max_controls, max_cross_controls
        Limits on the number of controls in a family, and in one with cross terms.
    has_cross_terms
        Whether the first family has all polynomials of degree 2.
    """

    def __init__(self, draws: Draws) -> None:
        self.draws = draws
        self.is_testable = draws.dim > 0 and draws.sample_count >= 2 * MIN_ESS
        # Chains with a low ESS appear too narrow, by chance, in directions that are fitted to them.
        probed = draws.x[..., subsample_evenly(np.arange(draws.dim), 5)]
        required_ess = min(DRAWS_PER_DIM * draws.dim, draws.sample_count / 4)
        self.has_dense_whitening = (
            draws.dim > 1 and np.median(compute_ess(probed[:, :MAX_FITTED_DRAWS])) >= required_ess
        )
        if self.has_dense_whitening:
            self.whitening = Whitening.from_positions(FlatView(draws.x))
        else:
            self.whitening = Whitening.fit_diagonal(FlatView(draws.x))
        self.max_controls = min(draws.sample_count / DRAWS_PER_CONTROL, MAX_CONTROLS)
        self.max_cross_controls = min(self.max_controls, MAX_TESTED_ELEMENTS / draws.sample_count)
        self.has_cross_terms = count_terms(draws.dim, 2) <= self.max_cross_controls

    def compute_correction_weights(self) -> np.ndarray | None:
        """Compute (chain × draw,) weights that correct a significant bias, or ``None`` if none.

        Raises
        ------
        SteinError
            If the draws are biased and cannot be corrected.
        """
        if not self.is_testable or not self.is_biased():
            return None
        if self.draws.weights is not None:
            raise SteinError(
                "Under these weights the draws are not from the model's posterior: control "
                "variates that must average to zero do not. The weights must be the posterior's "
                "density over that of the draws, and not their logarithms. For draws from "
                "pm.sample, leave them out."
            )
        families: list[BiasControls] = []
        for family in (*self.families, *self.build_higher_order_families()):
            if count_controls(families) + family.control_count <= 2 * self.max_controls:
                families.append(family)
        corrections = self.fit_bias_corrections(families) if families else []
        if not corrections:
            raise SteinError(
                "These draws are not from the model's posterior, and do not reach enough of its "
                "mass to be corrected: control variates that must average to zero do not, under "
                "any weights. That happens with ADVI, Laplace or Pathfinder fits, with chains that "
                "have not converged, and with a model other than the one sampled. Sample this "
                "model with pm.sample until its diagnostics pass."
            )
        best = min(corrections, key=lambda correction: correction.expected_error)
        return self.compute_tilted_weights(families[: best.family_count], best.slopes)

    def is_biased(self) -> bool:
        """Test whether any control's mean differs from zero, allowing for autocorrelation."""
        draws = self.draws
        family_sizes = np.array([family.control_count for family in self.families])
        # One-sided significance levels, with a Bonferroni correction within each family.
        levels = np.repeat(FALSE_POSITIVE_RATE / 2 / family_sizes, family_sizes)
        mean, mean_square = self.control_moments
        sd = np.sqrt((mean_square - mean**2).clip(1e-300))

        # Only the controls that are significant for independent draws need an ESS.
        relative_z = np.abs(mean) * np.sqrt(draws.sample_count) / sd / -scipy.special.ndtri(levels)
        outlier_count = min(np.count_nonzero(relative_z > 1), MAX_OUTLIER_CONTROLS)
        if not outlier_count:
            return False
        outliers = np.argsort(-relative_z)[:outlier_count]
        values = self.evaluate_selected_controls(outliers)
        if draws.weights is not None:
            pvalues = compute_zero_mean_pvalues(values.astype(float))
        else:
            # A slow chain is whitened around its own mean, which overstates a control's ESS.
            ess = np.minimum(compute_ess(values), min(2 * draws.min_ess, draws.sample_count))
            pvalues = compute_t_pvalues(mean[outliers] * np.sqrt(ess) / sd[outliers], ess)
        return bool((pvalues < 2 * levels[outliers]).any())

    def evaluate_selected_controls(self, control_indices: np.ndarray) -> np.ndarray:
        """Evaluate some controls of ``families`` in float32, with shape (chain, draw, control)."""
        family_sizes = [family.control_count for family in self.families]
        family_indices = np.repeat(np.arange(len(family_sizes)), family_sizes)
        required_indices = np.unique(family_indices[control_indices])
        families = [self.families[index] for index in required_indices]
        is_evaluated = np.isin(family_indices, required_indices)
        selection = (is_evaluated.cumsum() - 1)[control_indices]
        chunks = self.map_draw_chunks(
            lambda indices: self.evaluate_controls(families, indices, np.float32)[selection],
            count_controls(families) // 3,
        )
        return np.hstack(list(chunks)).T.reshape(self.draws.chain_count, self.draws.draw_count, -1)

    def fit_bias_corrections(self, families: list[BiasControls]) -> list[BiasCorrection]:
        """Fit a tilt on the first of ``families`` and one on all, and return the acceptable ones.

        Weights can satisfy their constraints and remain biased, as on a curved posterior. So their
        moments must also agree with those that a regression on all the controls extrapolates.
        """
        draw_indices = self.select_fit_indices(families)
        y = self.whitening.whiten_position(FlatView(self.draws.x)[draw_indices])
        controls = self.evaluate_controls(families, draw_indices).T
        extrapolated_mean, extrapolated_sd = compute_weighted_moments(
            y, InterceptRegression(lambda rows: controls[rows].T, len(y)).intercept_weights
        )
        corrections = []
        for family_count in sorted({1, len(families)}):
            constraints = controls[:, : count_controls(families[:family_count])]
            slopes, constraint_residual = fit_exponential_tilt(constraints)
            weights = scipy.special.softmax(constraints @ slopes)
            ess = compute_weights_ess(weights)
            if ess < MIN_ESS or constraint_residual > MAX_CONSTRAINT_RESIDUAL:
                break
            mean, sd = compute_weighted_moments(y, weights)
            difference = np.max(np.abs([mean - extrapolated_mean, sd - extrapolated_sd]) / sd)
            if difference < MAX_MOMENT_DIFFERENCE:
                corrections.append(BiasCorrection(difference + 1 / ess, family_count, slopes))
        return corrections

    @cached_property
    def refinement_families(self) -> list[BiasControls]:
        """Polynomial controls up to degree 2, with and then without cross terms, within limits."""
        dim = self.draws.dim
        families = self.families[:1] if self.has_cross_terms and dim else []
        if 0 < 2 * dim <= self.max_controls:
            terms = list_univariate_terms(dim, 1) + list_univariate_terms(dim, 2)
            families.append(bias_controls.build_polynomial_controls(terms))
        return families

    def compute_refinement_weights(self, means: Sequence[np.ndarray] | None = None) -> np.ndarray:
        """Compute weights that remove the sampling noise of the first two moments.

        Parameters
        ----------
        means
            For each of ``refinement_families``, the (control,) means over a larger set of draws,
            whose noise is to be removed instead.

        Returns
        -------
        numpy.ndarray
            The (chain × draw,) weights of the first family that keeps a quarter of the ESS, or
            uniform weights if none does.
        """
        sample_count = self.draws.sample_count
        for index, family in enumerate(self.refinement_families):
            controls = self.evaluate_controls([family], self.select_fit_indices([family])).T
            if means is None and len(controls) == sample_count:
                slopes, _ = fit_exponential_tilt(controls)
                weights = scipy.special.softmax(controls @ slopes)
            else:
                mean = self.get_family_means(family) if means is None else means[index]
                controls += mean - controls.mean(axis=0)
                slopes, _ = fit_exponential_tilt(controls)
                weights = self.compute_tilted_weights([family], slopes)
            if compute_weights_ess(weights) >= sample_count / 4:
                return weights
        return np.full(sample_count, 1 / sample_count)

    def get_family_means(self, family: BiasControls) -> np.ndarray:
        """Return the (control,) means of ``family`` over all draws, from the cache if possible."""
        if family is self.families[0]:
            return self.control_moments.mean[: family.control_count]
        return self.compute_control_moments([family]).mean

    @cached_property
    def control_moments(self) -> ControlMoments:
        return self.compute_control_moments(self.families)

    @cached_property
    def families(self) -> list[BiasControls]:
        """The families that are tested: one for the first two moments, then Fourier controls."""
        dim = self.draws.dim
        if self.has_cross_terms:
            moment_family = bias_controls.build_quadratic_controls(dim)
        else:
            directions = None
            if self.has_dense_whitening and MIN_DIM_FOR_DIRECTIONS <= dim <= MAX_DIM_FOR_DIRECTIONS:
                directions = bias_controls.find_biased_directions(self.draws, self.whitening)
            moment_family = bias_controls.build_scale_controls(self.draws, directions)
        has_cross_terms = 0 < dim * (dim - 1) <= self.max_cross_controls
        return [moment_family, *bias_controls.build_fourier_controls(dim, has_cross_terms)]

    def build_higher_order_families(self) -> Iterator[BiasControls]:
        """Yield controls of degree 3 and 4: too heavy-tailed to test, but they extrapolate well."""
        dim = self.draws.dim
        for degree in (3, 4):
            if count_terms(dim, degree) <= self.max_cross_controls / 2:
                terms = list_terms(dim, degree)
            else:
                terms = list_univariate_terms(dim, degree)
            yield bias_controls.build_polynomial_controls(terms)

    def select_fit_indices(self, families: Sequence[BiasControls]) -> np.ndarray:
        """Select the flat indices of the draws on which to fit a tilt for ``families``."""
        max_count = min(MAX_FITTED_ELEMENTS // count_controls(families), MAX_FITTED_DRAWS)
        return subsample_evenly(np.arange(self.draws.sample_count), int(max_count))

    def whiten_draws(self, draw_indices: RowIndex, dtype: type) -> tuple[np.ndarray, np.ndarray]:
        """Return the whitened positions and scores at flat ``draw_indices``, as (dim, draw)."""
        x = FlatView(self.draws.x)[draw_indices]
        score = FlatView(self.draws.score)[draw_indices]
        return self.whitening.whiten_transposed(x, score, dtype)

    def evaluate_controls(
        self, families: Sequence[BiasControls], draw_indices: RowIndex, dtype: type = float
    ) -> np.ndarray:
        """Evaluate ``families`` times any importance weights, with shape (control, draw)."""
        y, score = self.whiten_draws(draw_indices, dtype)
        by_family = [family.evaluate(y, score, draw_indices) for family in families]
        controls = np.vstack(by_family) if len(by_family) > 1 else by_family[0]
        if self.draws.weights is None:
            return controls
        return controls * self.draws.weights.ravel()[draw_indices]

    def map_draw_chunks(
        self, function: Callable[[slice], np.ndarray], elements_per_draw: int
    ) -> Iterator[np.ndarray]:
        """Apply ``function``, in threads, to slices of the flat draws that fit the cache."""
        chunks = make_chunk_slices(self.draws.sample_count, elements_per_draw, MIN_CHUNK_ROWS)
        return map_in_threads(function, chunks)

    def compute_control_moments(self, families: Sequence[BiasControls]) -> ControlMoments:
        """Compute the moments of the controls of ``families`` over all draws."""
        is_weighted = self.draws.weights is not None

        def compute_chunk_sums(chunk: slice) -> np.ndarray:
            if is_weighted:
                controls = self.evaluate_controls(families, chunk, np.float32)
                return bias_controls.compute_power_sums(controls)
            y, score = self.whiten_draws(chunk, np.float32)
            return np.hstack([family.compute_sums(y, score, chunk) for family in families])

        elements_per_draw = max(
            family.control_count if is_weighted else family.get_elements_per_draw(self.draws.dim)
            for family in families
        )
        sums = sum(self.map_draw_chunks(compute_chunk_sums, elements_per_draw))
        return ControlMoments(*np.divide(sums, self.draws.sample_count))

    def compute_tilted_weights(
        self, families: Sequence[BiasControls], slopes: np.ndarray
    ) -> np.ndarray:
        """Compute ``softmax(slopes · controls)`` over all draws, with shape (chain × draw,)."""
        offsets = np.cumsum([family.control_count for family in families])[:-1]
        slopes_by_family = np.split(slopes, offsets)

        def compute_log_weights(chunk: slice) -> np.ndarray:
            y, score = self.whiten_draws(chunk, float)
            terms = [
                family.evaluate_combination(family_slopes, y, score, chunk)
                for family, family_slopes in zip(families, slopes_by_family, strict=True)
            ]
            return np.sum(terms, axis=0)

        elements_per_draw = max(family.get_elements_per_draw(self.draws.dim) for family in families)
        chunks = self.map_draw_chunks(compute_log_weights, 2 * elements_per_draw)
        return scipy.special.softmax(np.concatenate(list(chunks)))


def count_controls(families: Sequence[BiasControls]) -> int:
    return sum(family.control_count for family in families)


def compute_weighted_moments(y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the means and standard deviations of (draw, dim) ``y``. ``weights`` sum to one."""
    mean = weights @ y
    return mean, np.sqrt((weights @ (y - mean) ** 2).clip(1e-300))
