"""Draws with their scores, which estimation and thinning start from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_stein.core.checks.screening import Screening
from pymc_stein.core.draws import Draws
from pymc_stein.groups.fingerprints import make_fingerprinter, make_fingerprinter_from_scores
from pymc_stein.groups.labels import stack_columns
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.reporting import build_report
from pymc_stein.pipeline.scoring.score_arrays import ScoreMetadata
from pymc_stein.pipeline.scoring.sources import get_scores
from pymc_stein.results.report import Report
from pymc_stein.runtime.columns import ColumnsView

MAX_EXPONENT = 700  # exp overflows soon after this.


@dataclass(frozen=True, eq=False)
class ScoredDraws:
    """Draws in memory: their labeled variables, and their positions and scores as ``arrays``."""

    draws: xr.Dataset
    arrays: Draws
    metadata: ScoreMetadata

    def find_position_scales(self) -> dict[str, str]:
        """Map each free variable whose position is its value to "plain", or its log to "log"."""
        last_index = np.array([self.arrays.sample_count - 1])
        (last_position,) = self.arrays.take_rows(last_index).position
        scales = {}
        for name in self.metadata.free_names:
            value = np.sort(self.draws[name].values[-1, -1], axis=None)
            position = np.sort(last_position[self.metadata.variable_names == name])
            if len(value) != len(position):
                continue
            candidates = {"plain": position, "log": np.exp(position.clip(max=MAX_EXPONENT))}
            for scale, expected in candidates.items():
                if np.allclose(value, expected, rtol=1e-6, atol=0):
                    scales[name] = scale
        return scales

    def stack_marginals(self, names: Sequence[str] | None) -> tuple[ColumnsView, list[int]]:
        """Stack the variables ``names``, by default the free ones, as (chain, draw, element).

        Also return each variable's element count.
        """
        variables = [self.draws[name] for name in names or self.metadata.free_names]
        return stack_columns(variables), [variable[0, 0].size for variable in variables]


@dataclass(frozen=True, eq=False)
class ScoredPosterior(ScoredDraws):
    """Every ``stride``-th draw of ``context``, with scores. Only Dask needs a stride above 1."""

    context: PosteriorContext
    stride: int = 1

    @classmethod
    def from_context(cls, context: PosteriorContext, is_weighted: bool = False) -> Self:
        """Load and score the draws. Drop early warm-up at which the model overflows."""
        context = context.load_draws()
        scores = get_scores(context, is_weighted)
        start = scores.count_overflowed_draws(context.warmup_count)
        draws = context.draws.isel(draw=slice(start, None))
        context = replace(context, draws=draws, warmup_count=context.warmup_count - start)
        return cls(draws, scores.to_draws(start), scores.metadata, context)

    def build_report(
        self,
        title: str,
        screening: Screening,
        notes: Iterable[str] = (),
        *,
        quantities: Iterable[xr.DataArray] = (),
        table: pd.DataFrame | None = None,
    ) -> Report:
        """Build the report on these draws. See :func:`reporting.build_report`."""
        return build_report(
            title,
            self.context,
            self.metadata,
            screening,
            notes,
            sample=self.draws,
            quantities=quantities,
            table=table,
        )

    def make_fingerprinter(self) -> Callable[[xr.Dataset], xr.Dataset]:
        """Return a function that marks a result group as computed from this posterior."""
        if self.context.is_chunked:
            return make_fingerprinter(self.context.draws, self.metadata.free_names)
        return make_fingerprinter_from_scores(self.metadata)
