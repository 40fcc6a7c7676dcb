"""Find the variables whose gradient Stein's identity cannot use, and the reason for each."""

import numpy as np
from pytensor.graph import Variable

from pymc_stein.graphs.inspect import is_continuous
from pymc_stein.graphs.smoothness.discontinuities import DiscontinuityFinder
from pymc_stein.model.scores import ModelScores
from pymc_stein.model.unconstrained import BOUND_OFFSETS, is_periodic

# These strings are stored in the scores group. Most are compared when it is read, so changing one
# breaks existing files.
REASON_DISCRETE = "it is discrete"
REASON_NO_GRADIENT = "the density has no gradient in it"
REASON_PLACEHOLDER = "its log density is only a placeholder"
REASON_WRONG_GRADIENT = "its gradient disagrees with the density"
REASON_ON_BOUND = "rounding has put some draws on a bound"
REASON_NOT_FINITE = "its gradient is not finite at some draws"
REASON_CONSTANT = "it never moved, so every estimate takes its value as given"
REASON_DISCONTINUITY = "the density has a hard boundary or a jump along it"


def find_conditioned_variables(scores: ModelScores) -> dict[str, str]:
    """Find the variables along which Stein's identity may not hold.

    Returns
    -------
    dict
        Maps each such variable's name to the first ``REASON_*`` string that applies to it.
    """
    scores.check_finite_logp()
    density = scores.density
    reasons = {
        variable: REASON_NO_GRADIENT if is_continuous(variable) else REASON_DISCRETE
        for variable in density.inputs
        if variable not in density.gradients
    }
    reasons |= dict.fromkeys(density.placeholder_inputs, REASON_PLACEHOLDER)

    def record_reason(variables: set[Variable], reason: str) -> None:
        for variable in variables:
            reasons.setdefault(variable, reason)

    transforms = zip(density.inputs, density.space.transforms.values(), strict=True)
    periodic_inputs = {variable for variable, transform in transforms if is_periodic(transform)}
    record_reason(periodic_inputs, REASON_DISCONTINUITY)
    record_reason(find_rounding_affected(scores), REASON_ON_BOUND)
    if len(scores.x) > 1:
        nonempty_inputs = density.find_inputs(np.ones(scores.x.shape[1], bool))
        varying_inputs = density.find_inputs((scores.x != scores.x[0]).any(axis=0))
        record_reason(nonempty_inputs - varying_inputs, REASON_CONSTANT)
    has_finite_score = np.isfinite(scores.score)[scores.is_post_warmup].all(axis=0)
    record_reason(density.find_inputs(~has_finite_score), REASON_NOT_FINITE)

    remaining_inputs = set(density.inputs) - reasons.keys()
    is_usable = scores.is_post_warmup & np.isfinite(scores.logp)
    if remaining_inputs and is_usable.any():
        # A slice avoids copying the arrays.
        rows = slice(None) if is_usable.all() else is_usable
        with np.errstate(all="ignore"):
            finder = DiscontinuityFinder(
                density, remaining_inputs, scores.x[rows], scores.logp[rows], scores.score[rows]
            )
            record_reason(finder.find_discontinuous(), REASON_DISCONTINUITY)
            record_reason(finder.find_wrong_gradients(), REASON_WRONG_GRADIENT)
    return {str(variable.name): reason for variable, reason in reasons.items()}


def find_rounding_affected(scores: ModelScores) -> set[Variable]:
    """Find the inputs with a draw on a bound, and those whose score depends on its offset.

    Rounding has lost the true distance to the bound, so a score that changes with the offset is
    unknown.
    """
    is_on_bound = scores.is_on_bound & scores.is_post_warmup
    if not is_on_bound.any():
        return set()
    density = scores.density
    shifted_x = density.space.compute_positions(scores.values, BOUND_OFFSETS[-1:]).x[is_on_bound]
    is_unchanged = np.isclose(
        density(shifted_x).score, scores.score[is_on_bound], rtol=1e-3, atol=1e-3
    )
    on_bound_inputs = {
        variable
        for variable, mask in zip(density.inputs, scores.on_bound_by_variable, strict=True)
        if (mask & scores.is_post_warmup).any()
    }
    return on_bound_inputs | density.find_inputs(~is_unchanged.all(axis=0))
