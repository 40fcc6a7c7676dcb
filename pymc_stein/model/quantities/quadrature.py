"""Compute expectations under many univariate distributions from their log densities alone.

Each array holds one distribution per element. A log density maps points of shape
``(BLOCK_SIZE, *shape)`` to values of that shape. Where the probabilities do not add up to one, or
the sum does not converge, the result is NaN.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

PointFunction: TypeAlias = Callable[[np.ndarray], np.ndarray]

BLOCK_SIZE = 8
# Refinement stops at the first relative error. A result is accepted up to the second.
TARGET_ERROR = 1e-6
MAX_ERROR = 1e-5
NEGLIGIBLE_MASS = 1e-12
# In units of the distribution's scale: the integration range, and the start of its far tail.
MAX_DISTANCE = 1e14
TAIL_DISTANCE = 1e12
# The double-exponential rule's variable. This range spans distances from 2e-9 to 1e39 scales.
NODE_RANGE = (-3.25, 4.75)
INITIAL_STEP = 0.25
MAX_REFINEMENT_COUNT = 7
MAX_TERM_COUNT = 2**15


class Expectation(NamedTuple):
    """An expected value, and the mean absolute deviation against which its error is measured."""

    value: np.ndarray
    absolute_deviation: np.ndarray


class QuadratureRule(NamedTuple):
    """Nodes and their quadrature weights, each of shape ``(BLOCK_SIZE, *shape)``."""

    nodes: np.ndarray
    weights: np.ndarray


@np.errstate(all="ignore")
def integrate_density(
    log_density: PointFunction,
    start: np.ndarray,
    integrand: PointFunction,
    breakpoints: Sequence[np.ndarray] = (),
) -> Expectation:
    """Compute ``E[integrand(y)]`` for continuous ``y`` by double-exponential quadrature.

    ``start`` is a point near each distribution's mass, and has the result's shape. ``integrand``
    must be smooth except at ``breakpoints``, which broadcast against ``start``.
    """
    center, scale = locate_mass(log_density, start)
    lower, upper = find_support(log_density, center, scale)
    inner_edges = [np.clip(point, lower, upper) for point in breakpoints]
    edges = np.sort([lower, center, *inner_edges, upper], axis=0)
    reference = integrand(center)
    # The mass, the signed and the absolute deviation, and the far tail's part of the last.
    totals = np.zeros((4, *start.shape))
    for level in range(MAX_REFINEMENT_COUNT + 1):
        previous_mass, previous_deviation = totals[:2]
        totals = totals / 2
        for nodes, weights in generate_rules(edges, center, scale, level):
            masses = np.where(weights > 0, weights * evaluate_density(log_density, nodes), 0)
            deviations = masses * (integrand(nodes) - reference)
            tail = np.abs(deviations) * (np.abs(nodes - center) > TAIL_DISTANCE * scale)
            totals += [term.sum(axis=0) for term in (masses, deviations, abs(deviations), tail)]
        mass, deviation, absolute_deviation, tail_deviation = totals
        unit = np.maximum(absolute_deviation, np.finfo(float).tiny)
        error = np.maximum(
            np.abs(mass - previous_mass), np.abs(deviation - previous_deviation) / unit
        )
        is_divergent = tail_deviation > MAX_ERROR * unit
        if not ((error > TARGET_ERROR) & ~is_divergent).any():
            break
    is_valid = (np.maximum(error, np.abs(mass - 1)) <= MAX_ERROR) & ~is_divergent
    return Expectation(np.where(is_valid, reference + deviation / mass, np.nan), absolute_deviation)


@np.errstate(all="ignore")
def sum_probabilities(
    log_probability: PointFunction, start: np.ndarray, integrand: PointFunction
) -> Expectation:
    """Compute ``E[integrand(y)]`` for integer ``y``, summing outwards from ``start``."""
    center = np.round(start)
    reference = integrand(center)
    totals = np.zeros((3, *start.shape))
    offsets = np.arange(BLOCK_SIZE // 2)
    for distance in range(0, MAX_TERM_COUNT // 2, len(offsets)):
        nodes = np.add.outer(np.concatenate([distance + offsets, -1 - distance - offsets]), center)
        masses = evaluate_density(log_probability, nodes)
        deviations = masses * (integrand(nodes) - reference)
        totals += [term.sum(axis=0) for term in (masses, deviations, abs(deviations))]
        mass, deviation, absolute_deviation = totals
        is_complete = mass >= 1 - MAX_ERROR
        is_complete &= masses.sum(axis=0) * (1 + distance) ** 2 <= TARGET_ERROR**1.5
        if is_complete.all():
            break
    is_valid = is_complete & (mass <= 1 + MAX_ERROR)
    return Expectation(np.where(is_valid, reference + deviation / mass, np.nan), absolute_deviation)


def evaluate_density(log_density: PointFunction, points: np.ndarray) -> np.ndarray:
    """Return the density at ``points``, with zero wherever the log density is not finite."""
    return np.nan_to_num(np.exp(log_density(points)), copy=False, posinf=0)


def locate_mass(log_density: PointFunction, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a point inside each distribution's support, and the distance to most of its mass."""
    distances = 4.0 ** np.arange(-18, 14)
    unit = np.where(start == 0, 1, np.abs(start))
    best_offset = np.zeros(start.shape)
    best_log_mass = np.full(start.shape, -np.inf)
    for block in np.concatenate([distances, -distances]).reshape(-1, BLOCK_SIZE):
        offsets = np.multiply.outer(block, unit)
        log_masses = log_density(start + offsets) + np.log(np.abs(offsets))
        for offset, log_mass in zip(offsets, log_masses, strict=True):
            is_better = np.isfinite(log_mass) & (log_mass > best_log_mass)
            best_offset = np.where(is_better, offset, best_offset)
            best_log_mass = np.where(is_better, log_mass, best_log_mass)
    is_inside = np.isfinite(log_density(np.broadcast_to(start, offsets.shape))[0])
    return np.where(is_inside, start, start + best_offset), np.abs(best_offset)


def find_support(log_density: PointFunction, center: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the bounds, of shape ``(2, *shape)``, of the interval of finite log density.

    The search divides the floats' ordinal numbers, so it resolves a bound at zero exactly.
    """
    probe_count = BLOCK_SIZE // 2
    inside = to_ordinal(np.stack([center, center]))
    outside = to_ordinal(center + np.multiply.outer([-MAX_DISTANCE, MAX_DISTANCE], scale))
    inside_density = np.full(inside.shape, np.inf)
    while True:
        step = outside // (probe_count + 1) - inside // (probe_count + 1)
        width = np.abs(from_ordinal(outside) - from_ordinal(inside))
        is_open = (np.abs(step) > 1) & (inside_density * width > NEGLIGIBLE_MASS)
        if not is_open.any():
            return from_ordinal(inside)
        probes = inside + np.multiply.outer(np.arange(1, probe_count + 1), step)
        points = from_ordinal(probes).reshape(BLOCK_SIZE, *center.shape)
        for probe, value in zip(probes, log_density(points).reshape(probes.shape), strict=True):
            is_finite = np.isfinite(value)
            outside = np.where(is_open & ~is_finite, probe, outside)
            is_open &= is_finite
            inside = np.where(is_open, probe, inside)
            inside_density = np.where(is_open, np.exp(value), inside_density)


def to_ordinal(values: np.ndarray) -> np.ndarray:
    """Map float64 values to int64 so that adjacent floats become adjacent integers."""
    return np.abs(values).view(np.int64) * np.where(values < 0, -1, 1)


def from_ordinal(ordinals: np.ndarray) -> np.ndarray:
    """Invert `to_ordinal`."""
    return np.abs(ordinals).view(np.float64) * np.sign(ordinals)


def generate_rules(
    edges: np.ndarray, center: np.ndarray, scale: np.ndarray, level: int
) -> Iterator[QuadratureRule]:
    """Yield the nodes that refinement ``level`` adds in each interval between ``edges``.

    Nodes cluster at both ends of an interval, on ``scale`` at the end nearer to ``center``.
    """
    step = INITIAL_STEP / 2**level
    grid = np.arange(*NODE_RANGE, step)
    blocks = (grid[1::2] if level else grid).reshape(-1, BLOCK_SIZE)
    for left, right in pairwise(edges):
        near = np.where(left >= center, left, right)
        far = np.where(left >= center, right, left)
        length = right - left
        unit = np.minimum(scale, length)
        for block in blocks:
            ratio = np.multiply.outer(np.exp(np.pi / 2 * np.sinh(block)), unit / length)
            nodes = np.where(
                ratio < 1,
                near + (far - near) * ratio / (1 + ratio),
                far - (far - near) / (1 + ratio),
            )
            weights = np.multiply.outer(step * np.pi / 2 * np.cosh(block), length)
            weights *= ratio / (1 + ratio) ** 2
            yield QuadratureRule(
                np.where(length > 0, nodes, near), np.where(length > 0, weights, 0)
            )
