"""Thin to a tolerance, measured against the moments that the control variates give."""

from collections.abc import Sequence
from decimal import ROUND_CEILING, Context
from numbers import Real

import numpy as np

from pymc_stein.core.marginals.moments import estimate_means_and_sds
from pymc_stein.core.thinning.accuracy import MarginalMoments
from pymc_stein.core.thinning.thin import ThinningRequest
from pymc_stein.core.thinning.tolerance import find_smallest_selection
from pymc_stein.errors import SteinError
from pymc_stein.groups.labels import make_row_labels
from pymc_stein.pipeline.marginals import MarginalEstimator
from pymc_stein.pipeline.quantities.request import QuantityRequest
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.pipeline.thinning import ThinningResult, build_thinning_inputs


def check_tolerance(tolerance: object, draws: int | None) -> None:
    """Raise ``SteinError`` unless ``tolerance`` is positive and ``draws`` is not also given."""
    if draws is not None:
        raise SteinError(
            f"tolerance={tolerance!r} chooses the number of draws, but draws={draws!r} is also "
            "given. Give one of them, but not both."
        )
    if (
        isinstance(tolerance, bool)
        or not isinstance(tolerance, Real)
        or not 0 < float(tolerance) < np.inf
    ):
        raise SteinError(
            f"tolerance={tolerance!r} is not a positive number of posterior standard deviations. "
            "Give one such as 0.02."
        )


def thin_to_tolerance(
    scored: ScoredPosterior,
    thinning: ThinningRequest,
    names: Sequence[str] | None,
    tolerance: float,
) -> ThinningResult:
    """Select about the fewest draws whose means and sds of ``names`` are within ``tolerance``."""
    request = QuantityRequest.from_names(scored.context, names or scored.metadata.free_names)
    marginals = MarginalEstimator(scored, request)
    values, mcse = estimate_means_and_sds(marginals.build_moment_samples()).swapaxes(0, 1)
    moments = MarginalMoments(values, mcse)
    relative_mcse = moments.to_sd_units(moments.mcse).max(axis=0)
    worst_label = make_row_labels(marginals.template)[relative_mcse.argmax()]
    if np.isinf(relative_mcse.max()):
        raise SteinError(
            f"The standard deviation of {worst_label} has an infinite MCSE, because its tail is "
            f"too heavy, so tolerance={tolerance:g} cannot be met. Leave it out of var_names, or "
            "give draws instead."
        )

    inputs = build_thinning_inputs(scored, names)
    # The estimator has already run the checks on these draws.
    inputs.validated = marginals.mean_estimator.validated
    selection = find_smallest_selection(thinning, inputs, moments, tolerance)
    if selection.tolerance > tolerance:
        # Rounded up to two digits, so that the printed value is accepted.
        attainable = float(Context(2, ROUND_CEILING).create_decimal(selection.tolerance))
        cause = ""
        if scored.context.divergence_count:
            cause = "After divergences, no error is taken as less than the plain mean's. "
        raise SteinError(
            f"No selection of these draws is reliably within tolerance={tolerance:g}. The best "
            f"that can be reached is about {attainable:g}, and the least precise marginal is "
            f"{worst_label}. {cause}Use that tolerance, choose fewer variables with var_names, or "
            "sample for longer."
        )
    return ThinningResult.from_indices(
        selection.indices, inputs.validated.screening, inputs, moments
    )
