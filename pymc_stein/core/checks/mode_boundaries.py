"""Find the boundaries between modes, whose relative masses the scores do not determine."""

import numpy as np

from pymc_stein.core.whitening import Whitening

WINDOW_COUNT = 100  # More windows find narrower boundaries, and more false positives.
MIN_DRAWS_PER_WINDOW = 15
MIN_DENSITY_RATIO = 4.0  # Smaller ratios arise by chance.
POWER_ITERATIONS = 10


def compute_boundary_indicators(x: np.ndarray) -> np.ndarray:
    """Compute a (boundary, draw) mask of the (draw, dim) positions above each mode boundary.

    The search covers each coordinate, and the first principal component of the standardized draws.
    """
    traces = list(x.T)
    if x.shape[1] > 1:
        standardized = Whitening.fit_diagonal(x).whiten_position(x)
        component = standardized @ standardized[0]
        for _ in range(POWER_ITERATIONS):
            direction = component @ standardized / (np.linalg.norm(component) + 1e-300)
            component = standardized @ direction
        traces.append(component)
    indicators = [trace > boundary for trace in traces for boundary in find_mode_boundaries(trace)]
    return np.reshape(indicators, (-1, len(x))).astype(bool)


def find_mode_boundaries(trace: np.ndarray) -> list[float]:
    """Find the values where the density of a (draw,) ``trace`` is far below a peak on each side."""
    distinct = np.unique(trace)
    # The windows have equal counts, so the density is inversely proportional to their widths.
    edges = distinct[:: max(len(distinct) // WINDOW_COUNT, MIN_DRAWS_PER_WINDOW)]
    widths = np.diff(edges)
    min_left_width = np.minimum.accumulate(widths)
    min_right_width = np.minimum.accumulate(widths[::-1])[::-1]
    is_sparse = widths > MIN_DENSITY_RATIO * np.maximum(min_left_width, min_right_width)
    sparse_indices = np.flatnonzero(is_sparse)
    if not len(sparse_indices):
        return []
    segments = np.split(sparse_indices, np.flatnonzero(np.diff(sparse_indices) > 1) + 1)
    widest_indices = [segment[widths[segment].argmax()] for segment in segments]
    return [edges[index] + widths[index] / 2 for index in widest_indices]
