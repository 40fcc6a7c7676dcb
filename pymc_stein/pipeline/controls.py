"""Resolve the arguments that choose control variates, and build the estimator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike

from pymc_stein.core.control_variates.options import ZvcvOptions
from pymc_stein.core.draws import Draws, flatten_chains, validate_weights
from pymc_stein.core.mean_estimator import MeanEstimator
from pymc_stein.core.operator.user_basis import evaluate_basis_controls
from pymc_stein.errors import SteinError
from pymc_stein.groups.labels import align_to_draws
from pymc_stein.groups.read import select_names
from pymc_stein.model.quantities.basis import BasisExpressions, BasisFunctions
from pymc_stein.model.smoothness import REASON_DISCRETE, REASON_NO_GRADIENT
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scored_draws import ScoredDraws, ScoredPosterior
from pymc_stein.pipeline.scoring.score_arrays import ScoreMetadata

MAX_LISTED_VARIABLES = 5


@dataclass(frozen=True)
class ControlRequest:
    """The control variates to use. The last three attributes are arguments of ``zvcv``."""

    model: pm.Model | None
    options: ZvcvOptions
    control_vars: str | Sequence[str] | None = None
    basis: BasisExpressions | None = None
    weights: xr.DataArray | ArrayLike | None = None

    @classmethod
    def from_defaults(cls, context: PosteriorContext) -> Self:
        return cls(context.model, ZvcvOptions.from_arguments(backend=context.evaluation.backend))

    @property
    def supports_partitions(self) -> bool:
        """Whether partitions can be summed separately: no term is normalized over all draws."""
        if self.weights is not None:
            return False
        if self.options.estimator_name == "least squares":
            return self.basis is None
        return self.options.estimator_name == "cross-fitted"

    def build_estimator(self, scored: ScoredPosterior) -> MeanEstimator:
        """Validate the draws, and factor their control variates."""
        control_mask = self.select_coordinates(scored)[scored.metadata.is_smooth]
        return MeanEstimator(
            self.prepare_draws(scored),
            self.options,
            control_mask,
            warmup_count=scored.context.warmup_count,
            has_divergences=scored.context.divergence_count > 0,
        )

    def select_coordinates(self, scored: ScoredDraws) -> np.ndarray:
        """Return the (coordinate,) mask of the coordinates that give control variates."""
        metadata = scored.metadata
        if self.control_vars is None:
            return metadata.is_smooth
        free_draws = scored.draws[metadata.free_names]
        names = select_names(free_draws, self.control_vars, None, "control_vars", "a free variable")
        is_selected = metadata.is_smooth & np.isin(metadata.variable_names, names)
        if not is_selected.any():
            raise SteinError(
                f"No variable in control_vars has a score: for {names[0]!r}, "
                f"{metadata.conditioned.get(names[0])}. Name a variable with a gradient, or leave "
                "control_vars out."
            )
        return is_selected

    def prepare_draws(self, scored: ScoredDraws) -> Draws:
        """Return the arrays of ``scored``, with the user's weights and basis controls."""
        draws = scored.arrays
        weights = self.weights
        if isinstance(weights, xr.DataArray):
            weights = align_to_draws("weights", weights, scored.draws).values
        if weights is not None:
            draws = replace(draws, weights=validate_weights(weights, draws.x, draws))
        if self.basis is not None:
            draws = replace(draws, basis=self.evaluate_basis(scored, self.basis))
        return draws

    def evaluate_basis(self, scored: ScoredDraws, basis: BasisExpressions) -> np.ndarray:
        """Evaluate the control variates of ``basis``, with shape (chain, draw, control)."""
        draws = scored.arrays
        functions = BasisFunctions(self.model, scored.draws, basis)
        variable_names = scored.metadata.variable_names
        indices = [
            index for name in functions.names for index in np.flatnonzero(variable_names == name)
        ]
        x = draws.position[:, indices]
        is_smooth = scored.metadata.is_smooth[indices]
        score_indices = draws.coordinate_indices[indices][is_smooth]
        score = np.full_like(x, np.nan)
        score[:, is_smooth] = flatten_chains(draws.score)[:, score_indices]
        is_used = self.select_coordinates(scored)[indices]
        controls = evaluate_basis_controls(functions, x, score, is_used)
        return controls.reshape(draws.chain_count, draws.draw_count, -1)


def require_gradient(metadata: ScoreMetadata) -> None:
    """Raise ``SteinError`` if every free variable is discrete or has no gradient."""
    reasons = metadata.conditioned
    no_gradient = (REASON_DISCRETE, REASON_NO_GRADIENT)
    if all(reasons.get(name) in no_gradient for name in metadata.free_names):
        listed = islice(reasons.items(), MAX_LISTED_VARIABLES)
        causes = "; ".join(f"for {name!r}, {reason}" for name, reason in listed)
        raise SteinError(
            f"No variable has a score ({causes}), so there are no control variates. Use the "
            "plain means of az.summary, or give the model a gradient. pm.stein_thin still works."
        )
