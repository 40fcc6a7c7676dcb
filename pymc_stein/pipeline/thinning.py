"""Select draws from a scored posterior, and build the thinned groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

import numpy as np
import xarray as xr

from pymc_stein.core.checks.screening import Screening
from pymc_stein.core.draws import flatten_chains
from pymc_stein.core.thinning.accuracy import MarginalMoments
from pymc_stein.core.thinning.thin import ThinningInputs, ThinningRequest
from pymc_stein.errors import SteinError
from pymc_stein.groups.thinned import select_group_draws
from pymc_stein.model.model_validation import MODEL_MISMATCH_HINT
from pymc_stein.model.scores import ModelScores
from pymc_stein.model.smoothness import REASON_NO_GRADIENT, REASON_NOT_FINITE, REASON_WRONG_GRADIENT
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.runtime.slicing import FlatView

DEFAULT_THINNED_COUNT = 200
# With these reasons, a variable has a continuous density although it has no usable gradient.
CONTINUOUS_DENSITY_REASONS = (REASON_NO_GRADIENT, REASON_WRONG_GRADIENT, REASON_NOT_FINITE)


@dataclass(frozen=True)
class ThinningResult:
    """A selection of draws.

    Attributes
    ----------
    indices
        Shape (thinned draw,). Indices into the flattened (chain × draw) axis.
    screening
        The results of the checks on all the draws.
    max_mean_error, max_sd_error
        The selection's largest errors over the marginals, in posterior standard deviations.
    """

    indices: np.ndarray
    screening: Screening
    max_mean_error: float
    max_sd_error: float

    @classmethod
    def from_request(
        cls, thinning: ThinningRequest, inputs: ThinningInputs, warmup_count: int
    ) -> Self:
        """Run ``thinning``, and estimate the errors of its selection."""
        indices, screening = thinning(inputs)
        moments = thinning.compute_reference_moments(inputs, warmup_count)
        return cls.from_indices(indices, screening, inputs, moments)

    @classmethod
    def from_indices(
        cls,
        indices: np.ndarray,
        screening: Screening,
        inputs: ThinningInputs,
        moments: MarginalMoments,
    ) -> Self:
        """Estimate the errors of the draws ``indices`` against the reference ``moments``."""
        values, _ = inputs.get_marginals()
        return cls(indices, screening, *moments.estimate_max_errors(FlatView(values)[indices]))

    def describe_errors(self) -> str:
        mean_error, sd_error = np.round([self.max_mean_error, self.max_sd_error], 9)
        return (
            f"Largest errors, in posterior standard deviations: about {mean_error:.2g} in a mean, "
            f"and {sd_error:.2g} in a standard deviation."
        )


def build_thinning_inputs(scored: ScoredPosterior, names: Sequence[str] | None) -> ThinningInputs:
    """Build the input of ``core.thinning``. The marginals of ``names`` are balanced."""
    return ThinningInputs(
        scored.arrays,
        cache(partial(scored.stack_marginals, names)),
        partial(compute_curvature, scored),
        partial(require_continuous_density, scored),
    )


def compute_curvature(scored: ScoredPosterior) -> np.ndarray:
    """Compute the diagonal of the log density's Hessian, with shape (chain, draw, coordinate)."""
    context = scored.context
    if context.model is None:
        raise SteinError(
            "method='regularized' needs second derivatives, which the stored scores do not "
            "hold. Pass the model."
        )
    model = scored.metadata.model or context.model.root
    density = scored.metadata.density
    evaluated = ModelScores(model, scored.draws, context.warmup_count, density=density)
    if not np.allclose(evaluated.score, flatten_chains(scored.arrays.score), rtol=1e-4, atol=1e-4):
        raise SteinError(f"The stored scores are not those of this model. {MODEL_MISMATCH_HINT}")
    return evaluated.compute_curvature().reshape(scored.arrays.x.shape)


def require_continuous_density(scored: ScoredPosterior) -> None:
    """Raise ``SteinError`` unless gradient-free thinning can fit its auxiliary density."""
    for name, reason in scored.metadata.conditioned.items():
        if scored.arrays.logp is None or reason not in CONTINUOUS_DENSITY_REASONS:
            raise SteinError(
                f"method='gradient_free' needs a known, continuous density, which {name!r} "
                f"lacks: {reason}. Use method='balanced'."
            )


def build_thinned_groups(
    scored: ScoredPosterior, result: ThinningResult, names: Sequence[str] | None
) -> dict[str, xr.Dataset]:
    """Take the selected draws from each group, with the report, errors and fingerprints as attrs.

    ``names`` are the variables whose marginals were balanced.
    """
    context = scored.context
    chain_indices, sample_indices = np.divmod(result.indices, scored.arrays.draw_count)
    draw_indices = scored.stride * sample_indices
    groups = select_group_draws(
        context.idata, context.draws, context.warmup_count, chain_indices, draw_indices
    )
    report = scored.build_report(
        f"Kept {len(result.indices):,} of",
        replace(result.screening, burn_in=scored.stride * result.screening.burn_in),
        quantities=[scored.draws[name] for name in names or ()],
    )
    report = replace(report, remarks=(result.describe_errors(), *report.remarks))
    attrs = {
        "report": str(report),
        "largest_mean_error": result.max_mean_error,
        "largest_sd_error": result.max_sd_error,
    }
    add_fingerprints = scored.make_fingerprinter()
    return {name: add_fingerprints(group).assign_attrs(attrs) for name, group in groups.items()}
