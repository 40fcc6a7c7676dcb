"""Build the level sets that control variates follow, from a quantity's graph or its values."""

import logging
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import scipy
import xarray as xr
from pytensor.graph import Variable, ancestors
from pytensor.graph.utils import MissingInputError

from pymc_stein.core.checks.screening import ValidatedDraws
from pymc_stein.core.control_variates.estimators import MAX_FITTED_DRAWS
from pymc_stein.core.level_sets import LevelFunction, LevelSet, MarginalLevelMap
from pymc_stein.core.marginals.ties import is_integer_valued
from pymc_stein.core.stats.plain_mean import QuantityMetadata
from pymc_stein.core.surrogates import EXACT_FIT_TOLERANCE, SurrogateFitter
from pymc_stein.graphs.evaluate.indexing import flatten_per_draw
from pymc_stein.model.quantities.comparisons import find_comparison_margins
from pymc_stein.model.quantities.gradients import ElementLevel, QuantityGradients
from pymc_stein.model.quantities.positions import to_position_graphs
from pymc_stein.model.quantities.quantity_graphs import QuantityGraphs, find_external_inputs
from pymc_stein.model.reordering import restore_sampled_order
from pymc_stein.pipeline.quantities.request import QuantityValues
from pymc_stein.runtime.slicing import compute_stride, subsample_evenly
from pymc_stein.runtime.threads import limit_blas_threads, map_in_threads

logger = logging.getLogger("pymc.stein")

# Each element's gradient is a pass over its whole graph. This many values take about a second.
MAX_GRADIENT_ELEMENTS = 2e8
MAX_POLYNOMIAL_SURROGATES = 300  # Each takes 5 ms. With more, all surrogates are linear.
MAX_THRESHOLDS = 4  # Per quantity. Each threshold has controls for every other.
MAX_MARGIN_ELEMENTS = 2e7  # Of all the comparisons in one quantity, at all the draws.
# In fewer dimensions, polynomials leave a smooth quantity little to gain from its gradient.
MIN_DIM_FOR_SMOOTH = 200
MAX_SMOOTH_ELEMENTS = 16
MIN_EXPLAINED_FRACTION = 0.02  # Of a quantity's variance, for a comparison to be used.
PROBE_DRAW_COUNT = 200
SHAPE_DRAW_COUNT = 20
# Stored scores may come with a model that has changed, or a graph that fails away from the draws.
# PyTensor raises TypeError or NotImplementedError for an Op with no gradient.
GRADIENT_ERRORS = (
    ArithmeticError,
    AssertionError,
    LookupError,
    MissingInputError,
    NotImplementedError,
    TypeError,
    ValueError,
)


class LevelSetBuilder:
    """Build level sets on the subsample of the draws that the control variates are fitted on.

    Parameters
    ----------
    quantities
        The quantities, with their graphs.
    draws
        The posterior variables, with shape (chain, draw, ...).
    validated
        The positions of those draws, and their burn-in.
    """

    def __init__(
        self, quantities: QuantityValues, draws: xr.Dataset, validated: ValidatedDraws
    ) -> None:
        arrays = validated.draws
        start = validated.screening.burn_in
        stride = compute_stride(arrays.chain_count, arrays.draw_count - start, MAX_FITTED_DRAWS)
        self.quantities = quantities
        self.model = None if quantities.graph_model is None else quantities.graph_model.root
        self.draw_slice = slice(start, None, stride)
        self.draws = draws.isel(draw=self.draw_slice)
        self.arrays = arrays[:, self.draw_slice]
        self.coordinate_count = len(self.arrays.coordinate_indices)
        self.gradient_budget = MAX_GRADIENT_ELEMENTS

    @cached_property
    def surrogate_fitter(self) -> SurrogateFitter:
        # Lazy, since the positions may be a copy that only some quantities need.
        return SurrogateFitter(self.arrays.position)

    def build_metadata(self) -> QuantityMetadata:
        """Return the quantities' metadata with the level sets for their means.

        An element gets those of the comparisons at which it jumps, or else its own gradient.
        """
        level_sets: list[tuple[LevelSet, ...]] = []
        for name, variable in self.quantities.variables.items():
            element_count = variable[0, 0].size
            graph = self.quantities.graphs.get(name)
            by_element = []
            if graph is not None and element_count:
                by_element = self.build_threshold_level_sets(variable, graph)
                if not any(by_element) and self.is_gradient_useful(variable):
                    values = self.subsample_values(variable)
                    levels = self.build_element_levels(values, graph, range(element_count))
                    by_element = [(LevelSet(level),) for level in levels.values()]
            level_sets += by_element or [()] * element_count
        return self.quantities.metadata.replace_level_sets(level_sets)

    def build_column_level_maps(self, is_requested: np.ndarray) -> list[MarginalLevelMap | None]:
        """Build the level map for the quantiles of each column in the mask ``is_requested``."""
        level_maps: list[MarginalLevelMap | None] = []
        for name, variable in self.quantities.variables.items():
            values = self.subsample_values(variable)
            mask = is_requested[len(level_maps) : len(level_maps) + values.shape[1]]
            level_maps += self.build_level_maps(values, self.quantities.graphs.get(name), mask)
        return level_maps

    def is_gradient_useful(self, variable: xr.DataArray) -> bool:
        return (
            self.coordinate_count >= MIN_DIM_FOR_SMOOTH
            and variable[0, 0].size <= MAX_SMOOTH_ELEMENTS
            and variable.dtype.kind == "f"
        )

    def subsample_values(self, variable: xr.DataArray) -> np.ndarray:
        """Return a (chain, draw, ...) ``variable`` at the fitted draws, as (draw, element)."""
        values = variable.values[:, self.draw_slice]
        return values.reshape(self.arrays.sample_count, -1).astype(float, copy=False)

    @limit_blas_threads()
    def build_level_maps(
        self, values: np.ndarray, graph: Variable | None, is_requested: np.ndarray
    ) -> list[MarginalLevelMap | None]:
        """Build a level map for each requested column of the (draw, element) ``values``.

        Its level function is the first that applies: one coordinate, an exact linear function, the
        element of ``graph`` itself, or a fitted polynomial.
        """
        fitter = self.surrogate_fitter
        levels = fitter.match_coordinates(values)
        # Constants and integers have no gradient to follow.
        is_eligible = is_requested & (np.ptp(values, axis=0) > 0) & ~is_integer_valued(values[:64])
        unmatched = [index for index in np.flatnonzero(is_eligible) if levels[index] is None]
        if unmatched:
            fitted = self.fit_level_functions(values, graph, list(map(int, unmatched)))
            levels = [fitted.get(index, level) for index, level in enumerate(levels)]
        level_maps: list[MarginalLevelMap | None] = [None] * len(levels)
        for index, level in enumerate(levels):
            if level and is_eligible[index]:
                is_exact = isinstance(level, ElementLevel)
                level_maps[index] = MarginalLevelMap(
                    level, values[:, index], self.arrays.position, is_exact
                )
        return level_maps

    def fit_level_functions(
        self, values: np.ndarray, graph: Variable | None, indices: list[int]
    ) -> dict[int, LevelFunction]:
        """Fit a level function to the columns ``indices`` of the (draw, element) ``values``."""
        fitter = self.surrogate_fitter
        slopes, unexplained_fractions = fitter.fit_linear(values[:, indices])
        levels: dict[int, LevelFunction] = dict(
            zip(indices, map(fitter.make_linear_surrogate, slopes), strict=True)
        )
        nonlinear = [
            index
            for index, fraction in zip(indices, unexplained_fractions, strict=True)
            if fraction > EXACT_FIT_TOLERANCE
        ]
        if nonlinear and (exact_levels := self.build_element_levels(values, graph, nonlinear)):
            levels |= exact_levels
        elif len(nonlinear) <= MAX_POLYNOMIAL_SURROGATES:
            polynomials = map_in_threads(
                lambda index: fitter.fit_polynomial(values[:, index]), nonlinear
            )
            levels |= dict(zip(nonlinear, polynomials, strict=True))
        return levels

    def build_element_levels(
        self, values: np.ndarray, graph: Variable | None, indices: Sequence[int]
    ) -> dict[int, LevelFunction]:
        """Use the elements ``indices`` of ``graph`` as their own level functions.

        Return nothing unless the graph is continuous, fits the remaining budget, and still gives
        the (draw, element) ``values``.
        """
        cost = len(indices) * len(values) * (values.shape[1] + self.coordinate_count)
        if (
            graph is None
            or self.model is None
            or cost > self.gradient_budget
            or find_external_inputs(ancestors([graph]), self.draws)
        ):
            return {}
        try:
            draw_indices = subsample_evenly(np.arange(self.draws.sizes["draw"]), SHAPE_DRAW_COUNT)
            shape_draws = self.draws.isel(draw=draw_indices)
            (position_graph,), shapes = to_position_graphs(self.model, shape_draws, [graph])
            gradients = QuantityGradients(position_graph, shapes, values.std(axis=0))
            probe_positions = subsample_evenly(self.arrays.position, PROBE_DRAW_COUNT)
            probe_values = subsample_evenly(values, PROBE_DRAW_COUNT)
            if gradients.is_valid(probe_positions, probe_values):
                self.gradient_budget -= cost
                return {index: ElementLevel(gradients, index) for index in indices}
        except GRADIENT_ERRORS as error:
            logger.debug("The gradient of %s failed, so it is not used: %r", graph, error)
        return {}

    def build_threshold_level_sets(
        self, variable: xr.DataArray, graph: Variable
    ) -> list[tuple[LevelSet, ...]]:
        """For each element of ``variable``, build the level sets of the comparisons in ``graph``.

        A comparison's margin is the difference of its two sides, so it switches at zero.
        """
        free_rvs = [] if self.model is None else self.model.free_RVs
        external_inputs = find_external_inputs(ancestors([graph], blockers=free_rvs), self.draws)
        margin_graphs = list(find_comparison_margins(graph, [*free_rvs, *external_inputs]))
        margins = self.evaluate_margins(margin_graphs)
        if not margins:
            return []
        is_positive = np.hstack([(part > 0) & np.isfinite(part).all(axis=0) for part in margins])
        matches = match_comparisons(self.subsample_values(variable), is_positive)
        used_indices = list(set().union(*matches))

        level_maps: list[MarginalLevelMap | None] = []
        for values, margin_graph in zip(margins, margin_graphs, strict=True):
            is_used = np.isin(len(level_maps) + np.arange(values.shape[1]), used_indices)
            level_maps += self.build_level_maps(values, margin_graph, is_used)
        level_sets = []
        for indices in matches:
            matched_maps = filter(None, (level_maps[index] for index in indices))
            level_sets.append(tuple(level_map.make_level_set(0.0) for level_map in matched_maps))
        return level_sets

    def evaluate_margins(self, margin_graphs: list[Variable]) -> list[np.ndarray]:
        """Evaluate each graph as (draw, element). Return nothing if they fail or are too large."""
        if not margin_graphs:
            return []
        draws = self.draws if self.model is None else restore_sampled_order(self.model, self.draws)
        try:
            named_graphs = {str(index): graph for index, graph in enumerate(margin_graphs)}
            graphs = QuantityGraphs(self.model, named_graphs, draws)
            last_outputs = graphs.function(*(values[-1:] for values in graphs.input_values))
            element_count = sum(output.size for output in last_outputs) * self.arrays.sample_count
            if not 0 < element_count <= MAX_MARGIN_ELEMENTS:
                return []
            outputs = graphs.evaluate_draws().values()
            return [flatten_per_draw(output).astype(float) for output in outputs]
        except (AssertionError, IndexError, ValueError) as error:
            # A stored Deterministic's graph need not run any more, as after pm.set_data.
            logger.debug(
                "The comparisons %s failed, so they are not used: %r", margin_graphs, error
            )
            return []


def match_comparisons(values: np.ndarray, is_positive: np.ndarray) -> list[list[int]]:
    """Select the comparisons that best explain each quantity, by matching pursuit.

    Parameters
    ----------
    values
        Shape (draw, quantity).
    is_positive
        Shape (draw, comparison). Which side of each comparison a draw is on.

    Returns
    -------
    list
        For each quantity, up to ``MAX_THRESHOLDS`` comparison indices.
    """
    crossed = np.flatnonzero(is_positive.any(axis=0) & ~is_positive.all(axis=0))
    if len(crossed) <= MAX_THRESHOLDS and values.shape[1] == 1:
        return [crossed.tolist()]
    if not len(crossed):
        return [[]] * values.shape[1]
    indicators = is_positive[:, crossed].astype(np.float32)
    regressors = scipy.stats.zscore(indicators) / np.sqrt(len(indicators))
    # Scaled first, since float32 has a narrower range.
    ranges = np.ptp(values, axis=0)
    scaled = (values - values.mean(axis=0)) / np.where(ranges > 0, ranges, 1)
    residuals = scaled.astype(np.float32)
    total_squares = (residuals**2).sum(axis=0)

    matches: list[list[int]] = [[] for _ in total_squares]
    active = np.flatnonzero(total_squares > 0)
    for _ in range(MAX_THRESHOLDS):
        products = regressors.T @ residuals[:, active]
        best = np.abs(products).argmax(axis=0)
        slopes = products[best, np.arange(len(active))]
        is_useful = slopes**2 > MIN_EXPLAINED_FRACTION * total_squares[active]
        active = active[is_useful]
        best = best[is_useful]
        residuals[:, active] -= regressors[:, best] * slopes[is_useful]
        for quantity, comparison in zip(active, crossed[best], strict=True):
            if comparison not in matches[quantity]:
                matches[quantity].append(int(comparison))
    return matches
