"""Probe the log density near the draws for discontinuities and incorrect gradients.

Most branches of a graph are constant, like PyMC's support checks under a transform, or leave the
density continuous, like a kink. So the search samples segments along which a branch changes,
locates the change by bisection, and tests whether the log density jumps there. The draws only
determine the region to search. Stein's identity is not tested, since a biased sampler fails it too.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
from pytensor.graph import Variable, ancestors

from pymc_stein.graphs.evaluate.batched import BatchedFunction
from pymc_stein.graphs.smoothness.branches import BranchAnalysis, build_branch_checksum
from pymc_stein.graphs.smoothness.value_and_gradient import ValueAndGradient, evaluate_or_nan
from pymc_stein.runtime.slicing import ELEMENTS_PER_CHUNK, make_chunk_slices, subsample_evenly
from pymc_stein.runtime.threads import map_column_chunks

# Each random start gives three segments. More of them find discontinuities of a smaller extent.
RANDOM_START_COUNT = 96
EXTREME_START_COUNT = 192
SEGMENTS_PER_BRANCH = 32
OPAQUE_SEGMENT_COUNT = 64
GRADIENT_CHECK_COUNT = 7
SCALE_DRAW_COUNT = 400
# A smaller jump in the log density does not affect an estimate.
MIN_JUMP = 1e-4
# A discontinuity this far below the lowest log density of the draws affects negligible mass.
NEGLIGIBLE_LOGP_DROP = 30.0
# Rounding noise is measured at this many points on each side of a crossing.
NOISE_POINT_COUNT = 16
# The draws from which the posterior mass beyond a branch is estimated.
MASS_DRAW_COUNT = 4000
# In a tail, the density at a threshold is up to this many times the mass beyond it, per sd.
MAX_HAZARD_RATE = 10

# The two ends of line segments, each with shape (segment, coordinate).
Segments = tuple[np.ndarray, np.ndarray]
# Maps points of shape (point, coordinate) to an array of shape (point, ...).
PointFunction = Callable[[np.ndarray], np.ndarray]


class EvaluatedPoints(NamedTuple):
    """Points along each of several segments, with the log density and the score there.

    ``x`` and ``score`` have shape (point, segment, coordinate), and ``logp`` (point, segment, 1).
    """

    x: np.ndarray
    logp: np.ndarray
    score: np.ndarray


class DiscontinuityFinder:
    """Searches the region of the draws for discontinuities of a log density.

    Parameters
    ----------
    density : ValueAndGradient
        The log density.
    free_inputs : set of Variable
        The inputs along which to search.
    x : ndarray of shape (draw, coordinate)
        Positions at which ``logp`` and ``score`` are finite.
    logp : ndarray of shape (draw,)
    score : ndarray of shape (draw, coordinate)
    """

    def __init__(
        self,
        density: ValueAndGradient,
        free_inputs: set[Variable],
        x: np.ndarray,
        logp: np.ndarray,
        score: np.ndarray,
    ) -> None:
        self.density = density
        self.free_inputs = free_inputs
        self.x = x
        self.logp = logp
        self.score = score
        self.free_mask = density.make_coordinate_mask(free_inputs)
        self.min_logp = logp.min() - NEGLIGIBLE_LOGP_DROP - 2 * self.free_mask.sum()
        self.rng = np.random.default_rng(0)
        self.extreme_indices = map_column_chunks(
            lambda chunk: [chunk.argmin(axis=0), chunk.argmax(axis=0)], x
        )
        # Unlike density.terms, the inlined graph has no OpFromGraph that could hide a branch.
        graph = density.function.graph
        self.inputs = graph.inputs[: len(density.inputs)]
        original_inputs = {
            clone: original
            for clone, original in zip(self.inputs, density.inputs, strict=True)
            if original in free_inputs
        }
        self.branches = BranchAnalysis(graph.outputs[:1], original_inputs)
        self.bisection_count = int(-0.6 * np.log2(density.epsilon))

    def find_discontinuous(self) -> set[Variable]:
        """Find the inputs that are involved in a discontinuity near the draws."""
        segments = self.sample_segments(self.free_mask)
        discontinuous = self.find_branch_jumps(segments) | self.find_undefined_regions(segments)
        if opaque_inputs := self.branches.opaque_inputs - discontinuous:
            discontinuous |= self.find_opaque_jumps(opaque_inputs)
        return discontinuous

    def find_wrong_gradients(self) -> set[Variable]:
        """Find the inputs along which finite differences contradict the score at most draws."""
        inputs = [variable for variable in self.density.inputs if variable in self.free_inputs]
        draw_indices = self.rng.integers(len(self.x), size=GRADIENT_CHECK_COUNT)
        x = self.x[draw_indices]
        sd = subsample_evenly(self.x, SCALE_DRAW_COUNT).std(axis=0)
        mean_abs_score = np.abs(subsample_evenly(self.score, SCALE_DRAW_COUNT)).mean(axis=0)
        scale = np.minimum(sd, 1 / (1e-300 + mean_abs_score))
        masks = np.array([self.density.make_coordinate_mask({variable}) for variable in inputs])
        masks = masks[:, None]
        # One random direction for each input and draw, with shape (input, draw, coordinate).
        steps = 0.01 * scale * self.rng.choice([-1, 1], x.shape) * masks
        steps /= np.sqrt(np.maximum(masks.sum(axis=-1, keepdims=True), 1))
        points = x + np.array([steps, -steps])
        logp = self.evaluate_logp(points.reshape(-1, len(scale)))
        forward, backward = logp.reshape(points.shape[:3])
        # logp(x + step) - logp(x - step) ≈ 2 step · score(x)
        expected = 2 * np.where(masks, steps * self.score[draw_indices], 0).sum(axis=-1)
        tolerance = 0.01 * np.abs(expected) + self.estimate_rounding_error(self.logp[draw_indices])
        is_wrong = (np.abs(forward - backward - expected) > tolerance).mean(axis=1) > 0.5
        return set(compress(inputs, is_wrong))

    def sample_segments(self, coordinate_mask: np.ndarray) -> Segments:
        """Sample segments that start at draws and vary only the coordinates in ``coordinate_mask``.

        A segment ends at twice the distance of its start from the median, at another draw, or at
        its start plus the difference between two draws.
        """
        x = self.x
        extreme_indices = subsample_evenly(
            np.unique(self.extreme_indices[:, coordinate_mask]), EXTREME_START_COUNT
        )
        random_indices = self.rng.integers(len(x), size=RANDOM_START_COUNT)
        first_draws, second_draws = x[self.rng.integers(len(x), size=(2, RANDOM_START_COUNT))]
        starts = x[np.concatenate([extreme_indices, np.tile(random_indices, 3)])]
        outward_count = len(extreme_indices) + RANDOM_START_COUNT
        outward_ends = 2 * starts[:outward_count] - np.median(x[random_indices], axis=0)
        shifted_ends = x[random_indices] + first_draws - second_draws
        ends = np.concatenate([outward_ends, first_draws, shifted_ends])
        return starts, np.where(coordinate_mask, ends, starts)

    def find_branch_jumps(self, segments: Segments) -> set[Variable]:
        """Find the inputs of the branches at whose changes along ``segments`` the density jumps."""
        starts, ends = segments
        has_changed = self.detect_branch_changes(starts, ends)
        if not has_changed.any():
            return set()
        # Bisection evaluates only the branches that change, as the rest may be far slower.
        is_active = has_changed.any(axis=0)
        active_branches = list(compress(self.branches.branch_origins, is_active))
        segments_by_branch = [
            subsample_evenly(np.flatnonzero(column), SEGMENTS_PER_BRANCH)
            for column in has_changed.T[is_active]
        ]
        segment_indices = np.concatenate(segments_by_branch)
        branch_indices = np.repeat(
            np.arange(len(active_branches)), [len(indices) for indices in segments_by_branch]
        )
        compute_checksums = self.compile_checksums(active_branches)
        crossings = self.bisect_segments(
            lambda points: compute_checksums(points)[np.arange(len(points)), branch_indices],
            (starts[segment_indices], ends[segment_indices]),
        )
        is_jump = self.has_jump(crossings)
        if is_jump.any():
            min_jumps = self.compute_min_jumps(compute_checksums)
            is_jump = self.has_jump(crossings, min_jumps[branch_indices])
        jumping_branches = {active_branches[index] for index in branch_indices[is_jump]}
        # Every input of a discontinuity counts, but not those of a constant check combined with it.
        origins = {
            origin
            for branch in jumping_branches
            for origin in self.branches.branch_origins[branch]
            if origin in active_branches
        }
        return set().union(*(self.branches.dependencies[origin] for origin in origins))

    def compute_min_jumps(self, compute_checksums: PointFunction) -> np.ndarray:
        """Compute the smallest jump that can bias an estimate, with shape (branch,).

        The bias is proportional to the jump and to the density at it. So a small mismatch between
        two formulas of one function is negligible where few draws cross from one to the other.
        """
        checksums = compute_checksums(subsample_evenly(self.x, MASS_DRAW_COUNT))
        crossing_counts = (checksums != np.median(checksums, axis=0)).sum(axis=0)
        # Three more draws give an upper confidence bound where the count is zero.
        mass = (crossing_counts + 3) / len(checksums)
        return MIN_JUMP / np.minimum(MAX_HAZARD_RATE * mass, 1)

    def find_undefined_regions(self, segments: Segments) -> set[Variable]:
        """Find the inputs of discontinuities without a branch, such as that of ``sqrt(x)`` at 0."""
        starts, ends = segments

        def is_undefined(points: np.ndarray) -> np.ndarray:
            return np.isinf(self.evaluate_logp(points))

        indices = subsample_evenly(np.flatnonzero(is_undefined(ends)), SEGMENTS_PER_BRANCH)
        if not len(indices):
            return set()
        inside, outside = self.bisect_segments(is_undefined, (starts[indices], ends[indices]))
        is_jump = self.has_jump((inside, outside))
        is_unexplained = is_jump & ~self.detect_branch_changes(inside, outside).any(axis=1)
        if not is_unexplained.any():
            return set()
        terms = self.density.terms
        function = BatchedFunction(self.density.inputs, terms, rewrite="never")
        term_values = self.evaluate_function(function, outside[is_unexplained], len(terms))
        undefined_terms = list(compress(terms, ~np.isfinite(term_values).all(axis=0)))
        return self.free_inputs & set(ancestors(undefined_terms))

    def find_opaque_jumps(self, opaque_inputs: set[Variable]) -> set[Variable]:
        """Find those of ``opaque_inputs`` that cause a jump inside a scan or a user's Op."""
        inputs = [variable for variable in self.density.inputs if variable in opaque_inputs]
        discontinuous = set()
        # Several inputs share a call, since each call of a scan is slow however few its points.
        batch_size = max(ELEMENTS_PER_CHUNK // (OPAQUE_SEGMENT_COUNT * self.x.shape[1]), 1)
        for first_index in range(0, len(inputs), batch_size):
            batch = inputs[first_index : first_index + batch_size]
            masks = [self.density.make_coordinate_mask({variable}) for variable in batch]
            segments_by_input = [
                [
                    subsample_evenly(points, OPAQUE_SEGMENT_COUNT)
                    for points in self.sample_segments(mask)
                ]
                for mask in masks
            ]
            starts, ends = map(np.vstack, zip(*segments_by_input, strict=True))
            for segment_index in self.find_unexplained_segments(starts, ends):
                discontinuous.add(batch[segment_index // OPAQUE_SEGMENT_COUNT])
        return discontinuous

    def find_unexplained_segments(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the indices of the segments from ``starts`` to ``ends`` that contain a jump.

        Each bisection step keeps the half whose change in log density differs more from the
        integral of the score. A segment is dropped once the score explains both halves.
        """
        indices = np.arange(len(starts))
        x = np.array([starts, ends])
        logp, score = self.evaluate_density(np.vstack([starts, ends]))
        points = EvaluatedPoints(x, logp.reshape(2, -1, 1), score.reshape(x.shape))
        for _ in range(self.bisection_count):
            points = self.insert_midpoints(points)
            starts, _, ends = points.x
            logp = points.logp[..., 0]
            slope = (points.score * (ends - starts) / 2).sum(axis=-1, where=ends != starts)
            # The error of the trapezoidal rule on each half, with shape (2, segment).
            excess = np.abs(np.diff(logp, axis=0) - (slope[:-1] + slope[1:]) / 2)
            excess = np.where(np.isinf(logp[1]), np.array([[np.inf], [0]]), excess)
            excess = np.nan_to_num(excess, nan=np.inf)
            keeps_first_half = (excess[0] >= excess[1])[:, None]
            is_unexplained = excess.max(axis=0) > MIN_JUMP + self.estimate_rounding_error(logp[0])
            points = EvaluatedPoints._make(
                np.where(keeps_first_half, array[:2], array[1:])[:, is_unexplained]
                for array in points
            )
            indices = indices[is_unexplained]
            if not len(indices):
                return indices
        return indices[self.has_jump((points.x[0], points.x[1]))]

    def insert_midpoints(self, endpoints: EvaluatedPoints) -> EvaluatedPoints:
        """Evaluate the midpoint of each segment, and insert it between the two ``endpoints``."""
        x = endpoints.x.mean(axis=0)
        logp, score = self.evaluate_density(x)
        return EvaluatedPoints._make(
            np.array([start, midpoint, end])
            for (start, end), midpoint in zip(endpoints, (x, logp[:, None], score), strict=True)
        )

    def bisect_segments(self, classify_points: PointFunction, segments: Segments) -> Segments:
        """Shrink each of ``segments`` around a point where ``classify_points`` changes value."""
        inside, outside = segments
        inside_class = classify_points(inside)
        for _ in range(self.bisection_count):
            midpoints = (inside + outside) / 2
            is_inside = (classify_points(midpoints) == inside_class)[:, None]
            inside = np.where(is_inside, midpoints, inside)
            outside = np.where(is_inside, outside, midpoints)
        return inside, outside

    def has_jump(self, crossings: Segments, min_jump: float | np.ndarray = MIN_JUMP) -> np.ndarray:
        """Return whether the log density jumps across each (segment, coordinate) crossing.

        A jump exceeds ``min_jump`` plus the change that the slope and rounding error explain.
        """
        inside, outside = crossings
        inside_logp, inside_score = self.evaluate_density(inside)
        outside_logp, outside_score = self.evaluate_density(outside)
        max_logp = np.maximum(inside_logp, outside_logp)
        max_abs_score = np.nan_to_num(np.fmax(np.abs(inside_score), np.abs(outside_score)))
        smooth_change = (max_abs_score * np.abs(outside - inside)).sum(axis=1)
        change = np.abs(inside_logp - outside_logp)
        excess = np.where(
            np.isinf(change),
            np.inf,
            change - min_jump - self.estimate_rounding_error(max_logp) - 4 * smooth_change,
        )
        is_jump = (excess > 0) & (max_logp > self.min_logp)
        finite_jumps = np.flatnonzero(is_jump & np.isfinite(excess))
        elements_per_crossing = 2 * NOISE_POINT_COUNT * inside.shape[1]
        for chunk in make_chunk_slices(len(finite_jumps), elements_per_crossing, min_row_count=1):
            indices = finite_jumps[chunk]
            noise = self.measure_noise(inside[indices], outside[indices])
            is_jump[indices] = excess[indices] > noise
        return is_jump

    def measure_noise(self, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
        """Bound the rounding error of the log density beside each (segment, coordinate) crossing.

        Where large terms cancel, as in ``gammaln(n + y) - gammaln(n)``, the error is far above the
        precision of the result. Third differences on one side remove the smooth part and leave
        that error. Their median ignores other jumps nearby, and is about 3 standard deviations.
        """
        # As a fraction of the segment before bisection, the step is epsilon ** (1 / 3).
        step = (outside - inside) * 2.0**self.bisection_count * self.density.epsilon ** (1 / 3)
        offsets = np.multiply.outer(np.arange(NOISE_POINT_COUNT), step)
        points = np.array([inside - offsets, outside + offsets])
        logp = self.evaluate_logp(points.reshape(-1, points.shape[-1])).reshape(points.shape[:-1])
        differences = np.nan_to_num(np.abs(np.diff(logp, 3, axis=1)), posinf=0)
        return 4 * np.median(differences, axis=1).max(axis=0)

    def estimate_rounding_error(self, logp: np.ndarray) -> np.ndarray:
        """Bound the rounding error of ``logp``, assuming that no large terms cancel."""
        return 100 * self.density.epsilon * (1 + np.abs(logp))

    def detect_branch_changes(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Flag the branches that differ between ``starts`` and ``ends``, as (segment, branch)."""
        if not self.branches.branch_origins:
            return np.zeros((len(starts), 0), dtype=bool)
        return np.abs(self.checksum_function(starts) - self.checksum_function(ends)) > 0

    @cached_property
    def checksum_function(self) -> PointFunction:
        """The function that computes the checksums of all branches."""
        return self.compile_checksums(list(self.branches.branch_origins))

    def compile_checksums(self, branches: list[Variable]) -> PointFunction:
        """Compile a function from points to the checksums of ``branches``, as (point, branch)."""
        checksums = [build_branch_checksum(branch) for branch in branches]
        function = BatchedFunction(self.inputs, checksums, rewrite="never")
        return lambda points: self.evaluate_function(function, points, len(branches))

    def evaluate_logp(self, points: np.ndarray) -> np.ndarray:
        return self.evaluate_density(points)[0]

    def evaluate_density(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate the log density, -inf where it is undefined, and the score at ``points``.

        ``points`` and the score have shape (point, coordinate), and the log density (point,).
        """
        # The columns are the log density, the offset, and the coordinates of the score.
        outputs = self.evaluate_function(self.density.function, points, 2 + points.shape[1])
        logp = outputs[:, 0]
        score = outputs[:, 2:]
        return np.where(np.isfinite(logp), logp, -np.inf), score

    def evaluate_function(
        self, function: BatchedFunction, points: np.ndarray, column_count: int
    ) -> np.ndarray:
        """Evaluate ``function`` at ``points``, as (point, column_count); NaN where it raises."""
        return evaluate_or_nan(function, column_count, *self.density.split_inputs(points))
