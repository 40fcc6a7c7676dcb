"""Prepare the requested quantities for estimates of their sds, quantiles and correlations."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pymc_stein.core.marginals.moments import add_coordinate_level_sets
from pymc_stein.core.marginals.quantity_samples import ColumnEstimate, QuantitySamples
from pymc_stein.core.stats.plain_mean import QuantityMetadata
from pymc_stein.pipeline.controls import ControlRequest
from pymc_stein.pipeline.quantities.level_set_builder import LevelSetBuilder
from pymc_stein.pipeline.quantities.request import QuantityRequest
from pymc_stein.pipeline.scored_draws import ScoredPosterior
from pymc_stein.results.report import Report
from pymc_stein.runtime.columns import ColumnValues


class MarginalEstimator:
    """The requested quantities, and one estimator for the means of any function of them."""

    def __init__(self, scored: ScoredPosterior, request: QuantityRequest) -> None:
        self.scored = scored
        self.quantities = request.evaluate_quantities(scored, for_means=False)
        self.template = self.quantities.template
        self.mean_estimator = ControlRequest.from_defaults(scored.context).build_estimator(scored)

    def build_samples(self, quantile_columns: np.ndarray | None = None) -> QuantitySamples:
        """Build the input of ``core.marginals``.

        Only the column indices ``quantile_columns``, by default all, get the level maps that
        probabilities and quantiles use.
        """
        validated = self.mean_estimator.validated
        builder = LevelSetBuilder(self.quantities, self.scored.draws, validated)
        metadata = builder.build_metadata()
        is_requested = np.full(self.quantities.values.shape[2], quantile_columns is None)
        if quantile_columns is not None:
            is_requested[quantile_columns] = True
        level_maps = builder.build_column_level_maps(is_requested)
        samples = QuantitySamples(
            self.quantities.values[..., :],
            metadata,
            level_maps,
            validated.resample_indices(),
            self.estimate_columns,
        )
        return replace(samples, metadata=add_coordinate_level_sets(samples))

    def build_moment_samples(self) -> QuantitySamples:
        """Build samples for means, sds and correlations, which need no level maps."""
        return self.build_samples(np.empty(0, int))

    def estimate_columns(self, values: ColumnValues, metadata: QuantityMetadata) -> ColumnEstimate:
        estimates = self.mean_estimator.estimate_means(values, metadata)
        return ColumnEstimate(estimates.mean, estimates.mcse, estimates.get_plain_mean)

    def build_report(
        self, title: str, mcse: np.ndarray, table: pd.DataFrame | None = None
    ) -> Report:
        """Build the report from each column's largest ``mcse``, and a ``table`` of diagnostics."""
        return self.scored.build_report(
            title,
            self.mean_estimator.validated.screening,
            self.quantities.generate_notes(mcse),
            quantities=self.quantities.variables.values(),
            table=table,
        )
