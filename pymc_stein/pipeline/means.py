"""Estimate the means of the requested quantities, and label them as an ``Estimate``."""

import numpy as np

from pymc_stein.core.mean_estimator import MeanEstimates, MeanEstimator
from pymc_stein.core.stats.mcse import MIN_RELIABLE_ESS
from pymc_stein.core.stats.plain_mean import QuantityMetadata
from pymc_stein.pipeline.controls import ControlRequest, require_gradient
from pymc_stein.pipeline.quantities.level_set_builder import LevelSetBuilder
from pymc_stein.pipeline.quantities.request import QuantityRequest, QuantityValues
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.results.estimate import Estimate


def estimate_means(
    scored: ScoredPosterior, request: QuantityRequest, controls: ControlRequest
) -> Estimate:
    """Estimate the means of the requested quantities from draws that are all in memory."""
    require_gradient(scored.metadata)
    quantities = request.evaluate_quantities(scored, for_means=True)
    estimator = controls.build_estimator(scored)
    metadata = attach_level_sets(scored, quantities, estimator)
    estimates = estimator.estimate_means(quantities.values, metadata)
    return build_estimate(scored, quantities, estimator, estimates)


def attach_level_sets(
    scored: ScoredPosterior, quantities: QuantityValues, estimator: MeanEstimator
) -> QuantityMetadata:
    """Return the quantities' metadata, with level sets if the estimator's options use them."""
    if not estimator.options.is_default:
        return quantities.metadata
    return LevelSetBuilder(quantities, scored.draws, estimator.validated).build_metadata()


def build_estimate(
    scored: ScoredPosterior,
    quantities: QuantityValues,
    estimator: MeanEstimator,
    estimates: MeanEstimates,
) -> Estimate:
    """Label ``estimates`` like ``quantities``, and add the plain means and the report."""
    plain = estimates.get_plain_mean()
    notes = list(quantities.generate_notes(estimates.mcse))
    if estimator.draws.weights is not None:
        ess = plain.ess[plain.sd > 0].min(initial=estimator.draws.min_ess)
        if ess < MIN_RELIABLE_ESS:
            notes.append(
                f"With the weights, the ESS is {ess:.0f} (under {MIN_RELIABLE_ESS}). Use more "
                "draws, or draws from a model closer to this one."
            )
    report = scored.build_report(
        "ZVCV from", estimates.screening, notes, quantities=quantities.variables.values()
    )
    statistics = [estimates.mean, estimates.mcse, plain.mean, plain.mcse]
    return Estimate.from_columns(
        quantities.template,
        np.where(quantities.is_undefined, np.nan, statistics),
        report,
        (estimates.batch_errors, plain.batch_errors),
    )
