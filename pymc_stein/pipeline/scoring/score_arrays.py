"""Positions and scores as arrays, and their conversion to and from the stored group."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pymc as pm
import xarray as xr

from pymc_stein.core.draws import Draws
from pymc_stein.groups.fingerprints import get_fingerprinted_names, make_fingerprinter_from_scores
from pymc_stein.groups.read import SAMPLE_DIMS
from pymc_stein.model.density import LogDensity
from pymc_stein.model.scores import ModelScores


@dataclass(frozen=True, eq=False)
class ScoreMetadata:
    """What each coordinate of the unconstrained space is, and where its scores came from.

    Attributes
    ----------
    coordinate_labels, variable_names
        Shape (coordinate,). Each coordinate's label, and the name of its free variable.
    is_smooth, reasons
        Shape (coordinate,). Whether its score is used, and if not, why.
    attrs
        The fingerprints of the draws, and ``compared_with``: what confirmed the model.
    density
        The density that gave the scores, or ``None`` if they were stored.
    model
        The model that gives these scores. It may be a copy with the data stored in ``idata``.
    data_note
        The report's note, if the model's data have changed since sampling.
    """

    coordinate_labels: np.ndarray
    variable_names: np.ndarray
    is_smooth: np.ndarray
    reasons: np.ndarray
    attrs: dict[str, Any]
    density: LogDensity | None = None
    model: pm.Model | None = None
    data_note: str = ""

    @property
    def free_names(self) -> list[str]:
        return get_fingerprinted_names(self)

    @property
    def conditioned(self) -> dict[str, str]:
        """The variables that have no score, each with the reason."""
        names = self.variable_names[~self.is_smooth]
        reasons = self.reasons[~self.is_smooth]
        return {str(name): str(reason) for name, reason in zip(names, reasons, strict=True)}


@dataclass(frozen=True, eq=False)
class ScoreArrays:
    """Positions and scores of every coordinate.

    Attributes
    ----------
    position, score
        Shape (chain, draw, coordinate). The score of a conditioned variable is NaN.
    logp
        Shape (chain, draw), with the Jacobian. It is NaN if part of the density is unknown.
    """

    position: np.ndarray
    score: np.ndarray
    logp: np.ndarray
    metadata: ScoreMetadata

    @classmethod
    def from_model_scores(
        cls, evaluated: ModelScores, conditioned: Mapping[str, str], attrs: Mapping[str, Any]
    ) -> Self:
        """Reshape ``evaluated``. ``conditioned`` maps each variable with no score to the reason."""
        density = evaluated.density
        sizes = [columns.stop - columns.start for columns in density.input_slices]
        names = np.array([rv.name for rv in evaluated.variables], dtype=object)
        metadata = ScoreMetadata(
            coordinate_labels=np.array(evaluated.make_coordinate_labels(), dtype=object),
            variable_names=names.repeat(sizes),
            is_smooth=np.ones(sum(sizes), bool),
            reasons=np.full(sum(sizes), "", dtype=object),
            attrs=dict(attrs),
        )
        shape = evaluated.draws.sizes["chain"], evaluated.draws.sizes["draw"]
        return cls(
            position=evaluated.x.reshape(*shape, -1),
            score=evaluated.score.reshape(*shape, -1),
            logp=np.where(density.is_complete, evaluated.logp, np.nan).reshape(shape),
            metadata=metadata,
        ).condition_on(conditioned)

    @classmethod
    def from_group(cls, stored: xr.Dataset) -> Self:
        """Load a ``stein_scores`` group."""
        metadata = ScoreMetadata(
            coordinate_labels=stored["coordinate"].values,
            variable_names=stored["variable"].values,
            is_smooth=stored["smooth"].values,
            reasons=stored["reason"].values,
            attrs=dict(stored.attrs),
        )
        return cls(
            stored["position"].values, stored["score"].values, stored["logp"].values, metadata
        )

    def to_group(self, draws: xr.Dataset) -> xr.Dataset:
        """Build the ``stein_scores`` group, with its fingerprints and the labels of ``draws``."""
        dims = (*SAMPLE_DIMS, "coordinate")
        variables = {
            "position": (dims, self.position),
            "score": (dims, self.score),
            "logp": (SAMPLE_DIMS, self.logp),
        }
        coords = {
            "chain": draws["chain"].values,
            "draw": draws["draw"].values,
            "coordinate": self.metadata.coordinate_labels,
            "variable": ("coordinate", self.metadata.variable_names),
            "smooth": ("coordinate", self.metadata.is_smooth),
            "reason": ("coordinate", self.metadata.reasons),
        }
        add_fingerprints = make_fingerprinter_from_scores(self.metadata)
        return add_fingerprints(xr.Dataset(variables, coords, self.metadata.attrs))

    def to_draws(self, start: int = 0) -> Draws:
        """Split the coordinates by smoothness, from draw index ``start`` of each chain on."""
        logp = self.logp[:, start:]
        return Draws.from_arrays(
            self.position[:, start:],
            self.score[:, start:],
            logp if np.isfinite(logp).all() else None,
            self.metadata.is_smooth,
        )

    def condition_on(self, conditioned: Mapping[str, str]) -> Self:
        """Discard the scores of more variables. ``conditioned`` maps each name to the reason."""
        if not conditioned:
            return self
        merged = {**conditioned, **self.metadata.conditioned}
        reasons = np.array([merged.get(name, "") for name in self.metadata.variable_names], object)
        is_smooth = reasons == ""
        return replace(
            self,
            score=np.where(is_smooth, self.score, np.nan),
            metadata=replace(self.metadata, is_smooth=is_smooth, reasons=reasons),
        )

    def replace_metadata(self, **changes: Any) -> Self:
        return replace(self, metadata=replace(self.metadata, **changes))

    def count_overflowed_draws(self, warmup_count: int) -> int:
        """Count the leading draws, up to the last warm-up draw with a non-finite score or logp."""
        warmup_scores = self.score[:, :warmup_count, self.metadata.is_smooth]
        is_finite = np.isfinite(warmup_scores).all(axis=(0, 2))
        if not np.isnan(self.logp).all():
            is_finite &= np.isfinite(self.logp[:, :warmup_count]).all(axis=0)
        return int(np.flatnonzero(~is_finite).max(initial=-1)) + 1
