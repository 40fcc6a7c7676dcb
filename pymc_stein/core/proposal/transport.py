"""Fit a density of the continuous coordinates: invertible layers on a base density."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy

from pymc_stein.core.proposal.layers import AffineLayer, CouplingLayer, Layer
from pymc_stein.core.proposal.tabulated import TabulatedConditional, fit_conditionals
from pymc_stein.runtime.slicing import subsample_evenly

MAX_SCALE_PARENTS = 3
MAX_LOCATION_PARENTS = 3
PROBE_COORDINATE_COUNT = 200
NEWTON_STEPS = 5
DRAWS_PER_DIM = 4
MIN_DRAWS_FOR_NONLINEAR = 200
# To justify its cost, a layer must reduce the log ratios' standard deviation by this factor.
MAX_SD_RATIO = 0.97


@dataclass(frozen=True)
class Transport:
    """A normalizing flow from positions ``x`` to base points ``u``, both (point, dim).

    Attributes
    ----------
    coordinate_order
        The permutation that precedes the layers, with shape (dim,).
    layers
        The invertible maps, in order from ``x`` to ``u``.
    base_conditionals
        The density of each coordinate of ``u``. If empty, the base is a standard Gaussian.
    """

    coordinate_order: np.ndarray
    layers: tuple[Layer, ...] = ()
    base_conditionals: Sequence[TabulatedConditional] = ()

    def to_base(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ``u`` and the (point,) values of ``log |du/dx|``."""
        u = x[:, self.coordinate_order]
        total_log_jacobian = np.zeros(len(x))
        for layer in self.layers:
            u, log_jacobian = layer.forward(u)
            total_log_jacobian += log_jacobian
        return u, total_log_jacobian

    def compute_base_logp(self, u: np.ndarray) -> np.ndarray:
        if not self.base_conditionals:
            return -(np.einsum("ij,ij->i", u, u) + u.shape[1] * np.log(2 * np.pi)) / 2
        terms = [
            conditional.compute_logp(u, coordinate)
            for coordinate, conditional in enumerate(self.base_conditionals)
        ]
        return np.sum(terms, axis=0)

    def compute_logp(self, x: np.ndarray) -> np.ndarray:
        u, log_jacobian = self.to_base(x)
        return log_jacobian + self.compute_base_logp(u)

    def transform_uniform(self, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map (point, dim) ``uniforms`` to samples, and return those and their log density."""
        if self.base_conditionals:
            u = np.zeros(uniforms.shape, order="F")
            logp = np.zeros(len(u))
            for index, conditional in enumerate(self.base_conditionals):
                u[:, index], conditional_logp = conditional.compute_quantile(u, uniforms[:, index])
                logp += conditional_logp
        else:
            u = scipy.special.ndtri(uniforms)
            logp = self.compute_base_logp(u)
        for layer in reversed(self.layers):
            u, log_jacobian = layer.backward(u)
            logp += log_jacobian
        return u[:, self.coordinate_order.argsort()], logp


@dataclass(frozen=True)
class TransportFitState:
    """A partly fitted ``transport``, and the draws mapped to its base space.

    Attributes
    ----------
    u, score
        The training positions and their scores, with shape (draw, dim).
    validation_points, validation_logp
        The validation positions, with shape (point, dim), and the unnormalized posterior log
        density of each, with shape (point,).
    """

    transport: Transport
    u: np.ndarray
    score: np.ndarray
    validation_points: np.ndarray
    validation_logp: np.ndarray

    @cached_property
    def log_ratio_statistics(self) -> tuple[float, float]:
        """The median and a robust standard deviation of ``log(p / q)`` at the validation points."""
        log_ratios = self.validation_logp - self.transport.compute_base_logp(self.validation_points)
        log_ratios = np.nan_to_num(log_ratios, nan=1e9, posinf=1e9)
        median = np.median(log_ratios)
        # As in bridge sampling, a few large ratios matter, but less than proportionally.
        return median, np.sqrt(np.mean(np.arcsinh(log_ratios - median) ** 2))

    def append_layer(self, layer: Layer) -> Self:
        validation_points, log_jacobian = layer.forward(self.validation_points)
        return type(self)(
            transport=replace(self.transport, layers=(*self.transport.layers, layer)),
            u=layer.forward(self.u)[0],
            score=layer.transform_score(self.u, self.score),
            validation_points=validation_points,
            validation_logp=self.validation_logp - log_jacobian,
        )

    def select_better(self, candidate: Self) -> Self:
        """Return ``candidate`` if its log ratios vary less, and otherwise ``self``.

        A candidate with a higher median is rejected, because its mass has moved off the draws.
        """
        median, sd = self.log_ratio_statistics
        candidate_median, candidate_sd = candidate.log_ratio_statistics
        if candidate_sd < MAX_SD_RATIO * sd and candidate_median < median + sd:
            return candidate
        return self

    def fit_tabulated_base(self) -> Self:
        conditionals = fit_conditionals(self.u, self.score)
        return replace(self, transport=replace(self.transport, base_conditionals=conditionals))

    def append_whitening(self) -> Self:
        """Append a dense affine layer, or return ``self`` if none can be fitted."""
        if len(self.u) >= DRAWS_PER_DIM * self.u.shape[1]:
            with suppress(np.linalg.LinAlgError, ValueError):
                return self.append_layer(AffineLayer.fit_dense(self.u, self.score))
        return self

    def append_coupling(self, parent_count: int, scale_count: int, is_initial: bool) -> Self:
        layer = CouplingLayer.from_scores(self.u, self.score, parent_count, scale_count, is_initial)
        return self.append_layer(layer)

    def optimize_coupling(self, parent_count: int, scale_count: int) -> Self:
        """Append an initial coupling layer and then Newton steps, while they improve the fit."""
        best = self.select_better(self.append_coupling(parent_count, scale_count, is_initial=True))
        for _ in range(NEWTON_STEPS):
            candidate = best.append_coupling(parent_count, scale_count, is_initial=False)
            if best.select_better(candidate) is best:
                break
            best = candidate
        return best


def fit_transport(
    x: np.ndarray,
    score: np.ndarray,
    validation_points: np.ndarray,
    validation_logp: np.ndarray,
    variable_sizes: np.ndarray | None,
) -> Transport:
    """Fit several transports, and return the one that is best at the validation points.

    Parameters
    ----------
    x, score
        The training positions and scores, with shape (draw, dim).
    validation_points, validation_logp
        Other positions, with shape (point, dim), and their (point,) unnormalized log density.
        They only select among the fits.
    variable_sizes
        The size of each coordinate's variable, with shape (dim,). If ``None``, the fit is Gaussian.
    """
    dim = x.shape[1]

    def build_standardized_state(order: np.ndarray) -> TransportFitState:
        state = TransportFitState(
            Transport(order),
            x[:, order],
            score[:, order],
            validation_points[:, order],
            validation_logp,
        )
        return state.append_layer(AffineLayer.fit_diagonal(state.u))

    baseline = build_standardized_state(np.arange(dim))
    if variable_sizes is None or len(x) < MIN_DRAWS_FOR_NONLINEAR:
        return baseline.select_better(baseline.append_whitening()).transport
    order, scale_count, parent_count = order_hyperparameters(
        baseline.u, baseline.score, variable_sizes
    )
    reordered = build_standardized_state(order)

    def fit_couplings(state: TransportFitState) -> TransportFitState:
        """Fit the children given all hyperparameters, then each of those given the earlier ones."""
        if dim > 1:
            state = state.select_better(state.append_coupling(1, 1, is_initial=True))
        for count in range(min(parent_count, dim - 1), 0, -1):
            state = state.optimize_coupling(count, min(scale_count, count))
        return state.select_better(state.append_whitening())

    with np.errstate(all="ignore"):
        best = fit_couplings(reordered)
        # Whitening first helps with strong correlations, but mixes the levels of a hierarchy.
        whitened = reordered.append_whitening()
        if whitened is not reordered:
            best = best.select_better(fit_couplings(whitened))
        # Without a hierarchy, coordinates adjacent in the model are the most likely parents.
        for state in (baseline, best):
            best = best.select_better(state.fit_tabulated_base())
        return best.transport


def order_hyperparameters(
    u: np.ndarray, score: np.ndarray, variable_sizes: np.ndarray
) -> tuple[np.ndarray, int, int]:
    """Find the coordinates that act as scales or locations of others, in small variables if any.

    Parameters
    ----------
    u, score
        Standardized positions and their scores, with shape (draw, dim).
    variable_sizes
        The size of each coordinate's variable, with shape (dim,).

    Returns
    -------
    order
        A permutation of the coordinates: the scales, then the locations, then the others.
    scale_count, parent_count
        The number of scales, and the number of scales and locations together.
    """
    dim = u.shape[1]
    is_eligible = variable_sizes**2 <= variable_sizes.max()
    if not is_eligible.any():
        is_eligible[:] = True
    probe_indices = subsample_evenly(np.arange(dim), PROBE_COORDINATE_COUNT)
    saturated = np.tanh(u / 3)

    def rank_by_influence(targets: np.ndarray) -> np.ndarray:
        """Sort the eligible coordinates by their squared covariance with (draw, probe) targets."""
        targets = np.tanh(targets / (5 * np.abs(targets).mean(axis=0) + 1e-12))
        influence = (saturated.T @ (targets - targets.mean(axis=0))) ** 2
        influence[probe_indices, np.arange(len(probe_indices))] = 0
        ranking = np.argsort(-influence.sum(axis=1))
        return ranking[is_eligible[ranking]]

    residual = score[:, probe_indices] + u[:, probe_indices]
    location_indices = rank_by_influence(residual)
    probed = u[:, probe_indices]
    if len(u) >= DRAWS_PER_DIM * dim and dim <= PROBE_COORDINATE_COUNT:
        design = np.column_stack([np.ones(len(u)), u])
        residual -= design @ np.linalg.lstsq(design.T @ design, design.T @ residual)[0]
    scale_indices = rank_by_influence(residual * probed)[:MAX_SCALE_PARENTS]
    distinct_indices = list(dict.fromkeys([*scale_indices, *location_indices]))
    parent_indices = distinct_indices[: MAX_SCALE_PARENTS + MAX_LOCATION_PARENTS]
    order = np.append(parent_indices, np.setdiff1d(np.arange(dim), parent_indices))
    return order, len(scale_indices), len(parent_indices)
