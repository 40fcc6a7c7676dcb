"""The weighted sample that thinned draws or Stein weights must approximate."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy

from pymc_stein.core.checks.mode_boundaries import compute_boundary_indicators
from pymc_stein.core.checks.modes import MAX_MASS_ERROR
from pymc_stein.core.checks.screening import ValidatedDraws
from pymc_stein.core.draws import Draws
from pymc_stein.core.stats.tails import rank_normalize
from pymc_stein.errors import SteinError
from pymc_stein.runtime.columns import ColumnValues
from pymc_stein.runtime.slicing import FlatView

FALSE_POSITIVE_RATE = 1e-3


@dataclass(frozen=True)
class WeightedSample:
    """The draws after the burn-in, weighted by the mass of their mode and corrected for bias.

    Attributes
    ----------
    indices
        The flat indices, among all draws, of those with a positive weight. The shape is (draw,).
    weights
        Their weights, which sum to one.
    post_burn_in
        All draws after the burn-in.
    subset_indices
        The flat indices of the sample within ``post_burn_in``, or ``None`` if it has all of those.
    """

    indices: np.ndarray
    weights: np.ndarray
    post_burn_in: Draws
    subset_indices: np.ndarray | None

    @classmethod
    def from_validated(cls, validated: ValidatedDraws) -> Self:
        """Weight the ``validated`` draws, or raise if the masses of their modes are unknown."""
        if validated.screening.unweighed:
            raise SteinError(
                "The chains are stuck in different modes, and the draws do not determine the "
                "mass of each mode. Use a sampler that crosses between them, such as "
                "pm.sample_smc. If the modes are symmetric, as a mixture's are, order its "
                "components, or keep the chains of one mode with idata.sel(chain=...)."
            )
        by_mode = zip(validated.bias_checks, validated.correction_weights, strict=True)
        weights = validated.combine_mode_weights(
            check.compute_refinement_weights() if correction is None else correction
            for check, correction in by_mode
        )
        burn_in = validated.screening.burn_in
        indices = np.flatnonzero(weights)
        is_included = weights[:, burn_in:].ravel() > 0
        return cls(
            indices=indices,
            weights=weights.ravel()[indices],
            post_burn_in=validated.draws[:, burn_in:].condition_on_constants(),
            subset_indices=None if is_included.all() else np.flatnonzero(is_included),
        )

    @cached_property
    def x(self) -> np.ndarray:
        return self.take_rows(self.post_burn_in.x)

    @property
    def score(self) -> np.ndarray:
        return self.take_rows(self.post_burn_in.score)

    @property
    def conditioned(self) -> np.ndarray:
        return self.take_rows(self.post_burn_in.conditioned)

    def make_flat_view(self, values: ColumnValues) -> FlatView:
        """View the sample's rows of (chain, draw, ...) ``values``, with or without the burn-in."""
        return FlatView(values[:, -self.post_burn_in.draw_count :], self.subset_indices)

    def take_rows(self, values: ColumnValues) -> np.ndarray:
        """Return the sample's rows of (chain, draw, ...) ``values``, with shape (draw, ...)."""
        return self.make_flat_view(values)[:]

    def expand_weights(self, sample_count: int) -> np.ndarray:
        """Return the weights of all ``sample_count`` draws, which are zero outside the sample."""
        return np.bincount(self.indices, self.weights, sample_count)

    def is_misrepresented_by(self, selected_indices: np.ndarray) -> bool:
        """Test whether the sample's rows at ``selected_indices`` approximate it poorly.

        They do if they miss the mass of a mode, or miss the location or scale of a marginal by more
        than a random subset would. Rank normalization makes the test robust to heavy tails.
        """
        selected_count = len(selected_indices)
        weights = np.bincount(selected_indices, minlength=len(self.indices)) / selected_count
        mass_errors = compute_boundary_indicators(self.x) @ (weights - self.weights)
        if (np.abs(mass_errors) > MAX_MASS_ERROR + 1 / selected_count).any():
            return True
        marginals = np.hstack([self.x, self.conditioned]).T
        z_threshold = -scipy.special.ndtri(FALSE_POSITIVE_RATE / 4 / len(marginals))
        max_error_in_sds = z_threshold / np.sqrt(selected_count)
        for marginal in marginals:
            powers = rank_normalize(marginal) ** np.array([[1], [2]])
            powers -= (powers @ self.weights)[:, None]
            sd = np.sqrt(powers**2 @ self.weights)
            if (np.abs(powers @ weights) > max_error_in_sds * sd + 1e-9).any():
                return True
        return False
