"""Compute the position, log density and score of each draw."""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr

from pymc_stein.errors import SteinError, wrap_errors
from pymc_stein.graphs.evaluate.numpy_program import BROADCAST_ERROR_MESSAGE
from pymc_stein.graphs.evaluate.options import DEFAULT_EVALUATION, EvalOptions
from pymc_stein.groups.container import Container, read_group
from pymc_stein.groups.read import read_draws
from pymc_stein.model import model_validation
from pymc_stein.model.density import DensityValues, LogDensity
from pymc_stein.model.front_ends.reparameterization import get_original_graphs
from pymc_stein.model.model_validation import MODEL_MISMATCH_HINT
from pymc_stein.model.reordering import restore_sampled_order
from pymc_stein.model.unconstrained import UnconstrainedSpace
from pymc_stein.model.variables import get_library_hint, get_sampled_variables, read_values
from pymc_stein.runtime.progress import track_progress
from pymc_stein.runtime.slicing import make_chunk_slices, subsample_evenly
from pymc_stein.runtime.threads import map_in_threads

# The limit on draws × coordinates, each of which costs one gradient evaluation.
MAX_CURVATURE_COUNT = 20_000_000
PROBE_DRAW_COUNT = 16
# Stored scores may come from another backend or machine, whose rounding differs.
MIN_SCORE_TOLERANCE = 1e-4


class SamplerScores(NamedTuple):
    """The (draw,) ``logp`` and its (draw, coordinate) gradient, as a sampler recorded them."""

    logp: np.ndarray
    score: np.ndarray

    def verify_scores(self, density: LogDensity, x: np.ndarray) -> DensityValues | None:
        """Return these values if ``density`` reproduces them at a few of the positions ``x``.

        Return ``None`` otherwise, as when the sampler used different transforms.
        """
        if self.score.size != x.size:
            return None
        score = self.score.reshape(x.shape)
        indices = subsample_evenly(np.arange(len(x)), PROBE_DRAW_COUNT)
        expected = density(x[indices])
        score_tolerance = 1e-8 * np.abs(expected.score).mean(axis=0)
        if not (np.abs(expected.score - score[indices]) <= score_tolerance).all():
            return None
        if not np.allclose(expected.logp, self.logp[indices], rtol=1e-10, atol=1e-8):
            return None
        return DensityValues(self.logp, score, self.logp)


class ModelScores:
    """A model evaluated at its draws.

    Parameters
    ----------
    model : pm.Model
    draws : Dataset
        The draws of the free variables, with dims chain and draw.
    warmup_count : int
        The number of leading draws of each chain that are warm-up.
    evaluation : EvalOptions
    density : LogDensity, optional
        The model's density, if it was already built for other draws of the same posterior.
    sampler_scores : SamplerScores, optional
        The sampler's scores, which are reused if the model reproduces them.

    Attributes
    ----------
    variables : list of Variable
        The sampled free variables.
    values : list of ndarray of shape (chain × draw, ...)
        The draws of each variable.
    x, score : ndarray of shape (chain × draw, coordinate)
        The positions, and the gradient of ``logp`` at them.
    logp, sampler_logp : ndarray of shape (chain × draw,)
        The log density in the unconstrained space, and in the sampler's space.
    is_post_warmup, is_on_bound : ndarray of shape (chain × draw,)
        Masks of the draws after warm-up, and of those that were shifted off a bound.
    on_bound_by_variable : list of ndarray of shape (chain × draw,)
        ``is_on_bound`` for each variable.
    """

    def __init__(
        self,
        model: pm.Model,
        draws: xr.Dataset,
        warmup_count: int,
        evaluation: EvalOptions = DEFAULT_EVALUATION,
        density: LogDensity | None = None,
        sampler_scores: SamplerScores | None = None,
    ) -> None:
        if warmup_count and get_original_graphs(model):
            raise SteinError(
                "include_warmup=True, but Bambi stores the intercept of the warm-up for centered "
                "predictors, and that of the posterior for uncentered ones. Leave include_warmup "
                "out."
            )
        self.warmup_count = warmup_count
        # The density's model may be a copy with the data that were fitted.
        model = density.space.model if density else model
        self.load_draws(model, draws)
        space = density.space if density else UnconstrainedSpace(model, self.variables, self.values)
        positions = space.compute_positions(self.values)
        self.density = density or LogDensity(space, positions.shapes, evaluation)
        self.x = positions.x
        self.on_bound_by_variable = positions.on_bound_by_variable
        self.is_on_bound = np.any(self.on_bound_by_variable, axis=0)
        self.logp, self.score, self.sampler_logp = map(
            np.asarray, self._evaluate_density(sampler_scores)
        )
        self.is_post_warmup = np.tile(
            np.arange(draws.sizes["draw"]) >= warmup_count, draws.sizes["chain"]
        )

    def load_draws(self, model: pm.Model, draws: xr.Dataset) -> None:
        """Set ``model``, ``draws``, ``variables`` and ``values``, without recomputing scores."""
        self.draws = restore_sampled_order(model, draws)
        self.model = model
        self.variables = get_sampled_variables(model, draws)
        self.values = read_values(model, self.variables, self.draws)

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the draws or of the density, whichever is greater."""
        has_float32 = any(self.draws[rv.name].dtype == np.float32 for rv in self.variables)
        draw_dtype = "float32" if has_float32 else "float64"
        return max(self.density.epsilon, float(np.finfo(draw_dtype).eps))

    def get_sampler_logp(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density in the sampler's space, and a bound on its rounding error.

        Both have shape (chain × draw,), without warm-up. Draws on a bound have NaN. The bound is
        ``30 ε (|logp| + Σ_k |x_k score_k|)``.
        """

        def sum_scaled_scores(rows: slice) -> np.ndarray:
            with np.errstate(invalid="ignore", over="ignore"):
                terms = np.abs(self.score[rows] * self.x[rows])
                # The comparison is false only for NaN.
                return terms.sum(axis=1, where=terms >= 0)

        chunks = make_chunk_slices(len(self.x), self.x.shape[1], 1)
        sensitivity = np.abs(self.logp) + np.hstack(list(map_in_threads(sum_scaled_scores, chunks)))
        logp = np.where(self.is_on_bound, np.nan, self.sampler_logp)
        return logp[self.is_post_warmup], 30 * self.epsilon * sensitivity[self.is_post_warmup]

    def measure_mismatch(self, stored: xr.Dataset) -> float:
        """Compare with ``stored``, the ``stein_scores`` group of the same draws.

        Return the largest error in position, score or log density, in units of the tolerance, so
        that a value above 1 is a mismatch.
        """
        labels = self.make_coordinate_labels()
        if sorted(labels) != sorted(stored["coordinate"].values):
            return np.inf
        stored = stored.sel(coordinate=labels)
        stored_x = stored["position"].values.reshape(self.x.shape)
        stored_score = stored["score"].values.reshape(self.x.shape)
        stored_logp = stored["logp"].values.ravel()
        logp = self.logp
        score = self.score
        if self.is_on_bound.any():
            # A draw on a bound was shifted by an amount that depends on the other draws.
            logp, score, _ = self.density(stored_x)
        tolerance = max(MIN_SCORE_TOLERANCE, 30 * np.sqrt(self.epsilon))
        position_scale = np.ptp(stored_x, axis=0) + tolerance * (1 + np.abs(stored_x).max(axis=0))
        errors = [(np.abs(self.x - stored_x) / position_scale)[~self.is_on_bound]]
        is_smooth = stored["smooth"].values
        score_scale = np.abs(stored_score).mean(axis=0) + 1 / position_scale
        has_logp = np.isfinite(stored_logp)
        with np.errstate(invalid="ignore"):
            errors.append((np.abs(score - stored_score) / score_scale)[:, is_smooth])
            if has_logp.any():
                # Normalizing constants do not affect the posterior, and vary with PyMC's version.
                logp_differences = (logp - stored_logp)[has_logp]
                rounding_error = 30 * self.epsilon * np.abs(stored_logp[has_logp]).max()
                errors.append(np.ptp(logp_differences) / (10 + rounding_error / tolerance))
        max_error = np.max([np.max(error, initial=0) for error in errors])
        return np.inf if np.isnan(max_error) else float(max_error / tolerance)

    def validate_model(self, idata: Container) -> str:
        """Raise `ModelMismatchError` if ``idata`` was sampled from another model or other data.

        Return what confirmed the model: ``"log density"``, ``"data"``, or ``""`` if nothing could.
        """
        posterior = self.draws.isel(draw=slice(self.warmup_count, None))
        is_confirmed = model_validation.verify_stored_logp(
            read_draws(idata, "sample_stats"), posterior, self.variables, *self.get_sampler_logp()
        )
        if is_confirmed:
            return "log density"
        data_groups: list[Any] = [
            read_group(idata, name) or {} for name in ("constant_data", "observed_data")
        ]
        for group in data_groups:
            model_validation.check_data(self.model, group)
        model_validation.check_deterministics(self.model, posterior.isel(chain=[-1], draw=[-1]))
        return "data" if any(data_groups) else ""

    def check_finite_logp(self) -> None:
        """Raise `SteinError` for a non-finite log density, except in warm-up or on a bound."""
        is_invalid = ~np.isfinite(self.logp) & self.is_post_warmup & ~self.is_on_bound
        if is_invalid.any():
            raise SteinError(
                f"The model's log density is not finite at {is_invalid.sum()} draws, so they are "
                f"not from its posterior. {MODEL_MISMATCH_HINT}{get_library_hint(self.draws)}"
            )

    def compute_curvature(self) -> np.ndarray:
        """Compute the diagonal of the Hessian of ``logp``, as (chain × draw, coordinate).

        It uses forward differences: ``(score_k(x + h_k e_k) − score_k(x)) / h_k``.
        """
        if self.x.size > MAX_CURVATURE_COUNT:
            raise SteinError(
                f"Second derivatives take a gradient for each draw and coordinate: {self.x.size:,}"
                f", and the limit is {MAX_CURVATURE_COUNT:,}. Use method='balanced'."
            )
        score_scale = np.median(np.abs(self.score[self.is_post_warmup]), axis=0)
        step_sizes = np.sqrt(self.density.epsilon) * 10 / np.where(score_scale > 0, score_scale, 1)
        curvature = np.empty_like(self.x)
        shifted_x = self.x.copy()
        for k in track_progress(range(len(step_sizes)), len(step_sizes), "Computing curvatures"):
            shifted_x[:, k] += step_sizes[k]
            score_change = self.density(shifted_x).score[:, k] - self.score[:, k]
            curvature[:, k] = score_change / step_sizes[k]
            shifted_x[:, k] = self.x[:, k]
        return np.nan_to_num(curvature)

    def _evaluate_density(self, sampler_scores: SamplerScores | None) -> DensityValues:
        """Evaluate the density at every draw, unless ``sampler_scores`` can be reused."""
        with wrap_errors("The model fails at some of the draws", MODEL_MISMATCH_HINT):
            try:
                # A draw on a bound was shifted, so the sampler's score is not that of its position.
                if sampler_scores is not None and not self.is_on_bound.any():
                    verified = sampler_scores.verify_scores(self.density, self.x)
                    if verified is not None:
                        return verified
                return self.density(self.x, progress="Computing scores")
            except (AssertionError, ValueError) as error:
                if str(error).startswith(("SpecifyShape", "Runtime broadcasting")):
                    raise SteinError(BROADCAST_ERROR_MESSAGE) from error
                raise

    def make_coordinate_labels(self) -> list[str]:
        """Label each coordinate with its variable and index, such as ``beta[0, 1]``."""
        return [
            f"{rv.name}{list(index) or ''}"
            for rv, shape in zip(self.variables, self.density.shapes, strict=True)
            for index in np.ndindex(shape)
        ]
