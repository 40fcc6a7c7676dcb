"""Compute the mean and the CDF of one new observation, given each draw.

Mixtures and censoring are decomposed into their base distributions. For each of those, PyMC's
formula is compared with quadrature of the log density at a few draws. If the two disagree, or PyMC
has no formula, quadrature is used at every draw.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import toposort

from pymc_stein.graphs.evaluate.batched import RewritePolicy
from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.graphs.inspect import find_dependents, get_scalar_op_name, is_continuous, is_random
from pymc_stein.graphs.substitute import substitute_variables
from pymc_stein.groups.read import SAMPLE_DIMS
from pymc_stein.internals import (
    BaseMixtureRV,
    CensoredRV,
    DiracDeltaRV,
    UndefinedMomentException,
    distribution_mean,
    support_point,
)
from pymc_stein.model.quantities.quadrature import (
    BLOCK_SIZE,
    MAX_ERROR,
    Expectation,
    integrate_density,
    sum_probabilities,
)
from pymc_stein.model.quantities.quantity_graphs import QuantityGraphs, select_check_draws
from pymc_stein.model.variables import get_shapes
from pymc_stein.runtime.threads import map_in_threads

logger = logging.getLogger(__name__)

# Draws × elements that are integrated together: a block of their nodes fits the CPU cache.
BATCH_ELEMENT_COUNT = 8192
# The rounding of a formula that is evaluated in float32.
ROUNDING_ERROR = 1e-6


class UnknownExpectationError(Exception):
    """Neither a formula nor quadrature gives the expectation. The message says why."""


class Integrand(NamedTuple):
    """A function of an observation, which is smooth except at its ``breakpoints``.

    ``function(y, *breakpoints)`` accepts arrays and graphs alike. ``build_formula(rv,
    *breakpoints)``, if given, builds PyMC's closed form of its expectation.
    """

    function: Callable[..., np.ndarray]
    breakpoints: Sequence[Variable] = ()
    build_formula: Callable[..., Variable] | None = None


def clip_values(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Clip ``values``, which may be an array or a graph."""
    if isinstance(values, Variable):
        return pt.clip(values, lower, upper)
    return np.clip(values, lower, upper)


def build_cdf_formula(rv: Variable, bound: Variable) -> Variable:
    """Build PyMC's closed form of ``P(rv ≤ bound)``."""
    return pt.exp(pm.logcdf(rv, bound, warn_rvs=False))


IDENTITY = Integrand(lambda y: y, (), distribution_mean)


def build_indicator(bound: Variable) -> Integrand:
    """Build the integrand whose expectation is ``P(y ≤ bound)``."""
    return Integrand(lambda y, limit: 1.0 * (y <= limit), [bound], build_cdf_formula)


class Conditionals:
    """Conditional expectations, as graphs of placeholders for the model's variables.

    ``bindings`` maps each placeholder to a graph that `QuantityGraphs` can evaluate. Those in
    ``predicted`` stand for new observations. ``draws`` gains a variable for each result of
    quadrature, which the graphs read as an input of that name.
    """

    def __init__(self, model: pm.Model, draws: xr.Dataset) -> None:
        self.model = model
        self.draws = draws
        self.bindings: dict[Variable, Variable] = {}
        self.predicted: list[Variable] = []
        self.integrals: list[Variable] = []
        self.shapes: dict[Variable, tuple[int, ...]] = {}

    def apply_bindings(self, graph: Variable) -> Variable:
        """Return ``graph`` with each placeholder replaced by its binding."""
        return substitute_variables([graph], self.bindings)[0]

    def build_zeros(self, rv: Variable) -> Variable:
        """Build zeros of the type and the current shape of ``rv``."""
        if rv not in self.shapes:
            (self.shapes[rv],) = get_shapes(self.model, [self.apply_bindings(rv)])
        return pt.specify_shape(pt.zeros(self.shapes[rv], rv.dtype), rv.type.shape)

    def find_mediators(self, graph: Variable) -> list[Variable]:
        """Return the new observations on whose values ``graph`` depends."""
        nodes = list(toposort([graph]))
        return [
            variable for variable in self.predicted if graph in find_dependents(nodes, [variable])
        ]

    def build_expectation(self, rv: Variable, integrand: Integrand) -> Variable:
        """Build ``E[integrand(rv)]``, with ``rv`` and the breakpoints broadcast together."""
        op = rv.owner.op
        if isinstance(op, BaseMixtureRV):
            return self.build_mixture_expectation(rv, integrand)
        if isinstance(op, DiracDeltaRV):
            value = rv.owner.inputs[-1] + self.build_zeros(rv).astype("float64")
            return integrand.function(value, *integrand.breakpoints)
        # pymc.dims lowers a censored variable to a clip.
        if isinstance(op, CensoredRV) or get_scalar_op_name(op) == "Clip":
            return self.build_censored_expectation(rv, integrand)
        formula = self.build_formula(rv, integrand)
        if formula is not None and self.is_consistent(rv, integrand, formula):
            return formula
        return self.integrate_at_draws(rv, integrand)

    def build_mixture_expectation(self, rv: Variable, integrand: Integrand) -> Variable:
        """Build ``Σ_k weight_k E[integrand(component_k)]`` for the mixture ``rv``."""
        _, weights, *components = rv.owner.inputs
        support_ndim = components[0].owner.op.ndim_supp
        axis = -1 - support_ndim
        if len(components) == 1:
            breakpoints = [pt.shape_padright(point) for point in integrand.breakpoints]
            expectations = self.build_expectation(
                components[0], integrand._replace(breakpoints=breakpoints)
            )
        else:
            graphs = [self.build_expectation(component, integrand) for component in components]
            expectations = pt.stack(pt.broadcast_arrays(*graphs), axis=axis)
        return (pt.shape_padright(weights, support_ndim) * expectations).sum(axis)

    def build_censored_expectation(self, rv: Variable, integrand: Integrand) -> Variable:
        """Build ``E[integrand(clip(base, lower, upper))]`` for the censored ``rv``."""
        base, lower, upper = rv.owner.inputs
        if integrand.build_formula is build_cdf_formula:
            (bound,) = integrand.breakpoints
            base_cdf = self.build_expectation(base, integrand)
            return pt.where(bound < lower, 0, pt.where(bound >= upper, 1, base_cdf))

        def evaluate_clipped(y: np.ndarray, *points: np.ndarray) -> np.ndarray:
            return integrand.function(clip_values(y, *points[:2]), *points[2:])

        breakpoints = [lower, upper, *integrand.breakpoints]
        return self.build_expectation(base, Integrand(evaluate_clipped, breakpoints))

    @set_graph_flags()
    def build_formula(self, rv: Variable, integrand: Integrand) -> Variable | None:
        """Build PyMC's closed form of the expectation, or return None if it has none."""
        if integrand.build_formula is None:
            return None
        zeros = self.build_zeros(rv)
        breakpoints = [point + zeros for point in integrand.breakpoints]
        try:
            formula = integrand.build_formula(rv, *breakpoints)
        except (NotImplementedError, UndefinedMomentException, TypeError) as error:
            logger.debug("PyMC has no formula for %s: %s", rv.owner.op, error)
            return None
        return self.remove_shape_references(pt.cast(formula, "float64") + zeros)

    def remove_shape_references(self, graph: Variable) -> Variable:
        """Replace the random variables that PyMC leaves in ``graph`` for their shapes."""
        rvs = [
            variable
            for variable in ancestors([graph])
            if is_random(variable) and hasattr(variable, "dtype")
        ]
        return substitute_variables([graph], {rv: self.build_zeros(rv) for rv in rvs})[0]

    def is_consistent(self, rv: Variable, integrand: Integrand, formula: Variable) -> bool:
        """Return whether ``formula`` equals quadrature at a few draws, wherever that converges."""
        draws = select_check_draws(self.draws)
        try:
            batches = list(self.integrate_batches(rv, integrand, draws))
        except UnknownExpectationError as error:
            logger.debug("The formula for %s cannot be checked: %s", rv.owner.op, error)
            return True
        expected = np.concatenate([batch.value for batch in batches])
        absolute_deviation = np.concatenate([batch.absolute_deviation for batch in batches])
        if np.isnan(expected).any():
            logger.debug("The formula for %s cannot be checked at every element.", rv.owner.op)
        formula_graphs = QuantityGraphs(
            self.model, {"value": self.apply_bindings(formula)}, draws, rewrite="auto"
        )
        (actual,) = formula_graphs.evaluate_rows(slice(None))
        is_probability = integrand.build_formula is build_cdf_formula
        tolerance = 10 * MAX_ERROR * absolute_deviation
        tolerance += ROUNDING_ERROR * (1 if is_probability else np.abs(expected))
        is_consistent = (np.isnan(expected) | (np.abs(actual - expected) <= tolerance)).all()
        if not is_consistent:
            logger.debug("PyMC's formula for %s disagrees with its log density.", rv.owner.op)
        return bool(is_consistent)

    def integrate_at_draws(self, rv: Variable, integrand: Integrand) -> Variable:
        """Integrate at every draw, store the values in ``draws``, and return their input."""
        if any(map(self.find_mediators, [rv, *integrand.breakpoints])):
            raise UnknownExpectationError("its parameters depend on another new observation")
        batches = []
        for batch in self.integrate_batches(rv, integrand, self.draws):
            if np.isnan(batch.value).any():
                raise UnknownExpectationError(
                    "quadrature of its log density does not converge, as when the mean does not "
                    "exist or the density is not normalized"
                )
            batches.append(batch.value)
        values = np.concatenate(batches)
        name = f"expectation_{len(self.integrals)}__"
        shape = values.shape[1:]
        dims = [*SAMPLE_DIMS, *(f"{name}{axis}" for axis in range(len(shape)))]
        self.draws = self.draws.assign(
            {name: (dims, values.reshape(self.draws.sizes["chain"], -1, *shape))}
        )
        self.integrals.append(pt.tensor(name, dtype="float64", shape=shape))
        return self.integrals[-1] + self.build_zeros(rv)

    def integrate_batches(
        self, rv: Variable, integrand: Integrand, draws: xr.Dataset
    ) -> Iterator[Expectation]:
        """Compute the expectation for consecutive batches of ``draws``, as (draw, *shape)."""
        if getattr(rv.owner.op, "ndim_supp", 0):
            raise UnknownExpectationError("it is multivariate")
        # At a few draws, rewriting the graphs would take longer than evaluating them.
        rewrite: RewritePolicy = "always" if draws is self.draws else "never"
        start, *breakpoints = self.build_arguments(rv, integrand)
        graphs = {
            str(index): self.apply_bindings(graph)
            for index, graph in enumerate([start, *breakpoints])
        }
        arguments = QuantityGraphs(self.model, graphs, draws, rewrite=rewrite)
        shape = arguments.evaluate_rows(slice(1))[0].shape[1:]
        points = build_points(rv, (BLOCK_SIZE, *shape))
        logp = self.apply_bindings(self.remove_shape_references(build_log_density(rv, points)))
        density = QuantityGraphs(
            self.model, {"logp": logp}, draws, extra_inputs=[points], rewrite=rewrite
        )
        batch_size = max(BATCH_ELEMENT_COUNT // max(np.prod(shape, dtype=int), 1), 1)

        def integrate_batch(first_row: int) -> Expectation:
            rows = slice(first_row, first_row + batch_size)
            starts, *limits = (array.astype(float) for array in arguments.evaluate_rows(rows))
            log_density = partial(evaluate_log_density, density, rows)
            function = partial(apply_integrand, integrand, limits)
            if is_continuous(rv):
                return integrate_density(log_density, starts, function, limits)
            return sum_probabilities(log_density, starts, function)

        first_rows = range(0, arguments.sample_count, batch_size)
        return map_in_threads(integrate_batch, first_rows, 1, "Integrating predictions")

    def build_arguments(self, rv: Variable, integrand: Integrand) -> list[Variable]:
        """Build the starting point and the breakpoints, broadcast to the shape to integrate.

        An axis along which all the elements have one distribution is reduced to length 1.
        """
        logp = build_log_density(rv, build_points(rv, (1,) * rv.ndim))
        start = self.build_start(rv) + self.build_zeros(rv).astype("float64")
        shared_axes = tuple(axis for axis, is_shared in enumerate(logp.broadcastable) if is_shared)
        start = start.max(shared_axes, keepdims=True) if shared_axes else start
        return list(pt.broadcast_arrays(start, *integrand.breakpoints))

    @set_graph_flags()
    def build_start(self, rv: Variable) -> Variable:
        """Build a point near the mass of ``rv``, or zero if PyMC knows none."""
        try:
            return self.remove_shape_references(support_point(rv))
        except NotImplementedError as error:
            logger.debug("PyMC has no support point for %s: %s", rv.owner.op, error)
            return pt.zeros(())


def apply_integrand(
    integrand: Integrand, breakpoints: Sequence[np.ndarray], values: np.ndarray
) -> np.ndarray:
    """Evaluate ``integrand`` at ``values``, given the values of its ``breakpoints``."""
    return integrand.function(values, *breakpoints)


def build_points(rv: Variable, shape: tuple[int, ...]) -> Variable:
    """Build an input of ``shape`` for values of ``rv``."""
    return pt.tensor("points", dtype="float64" if is_continuous(rv) else "int64", shape=shape)


@set_graph_flags()
def build_log_density(rv: Variable, points: Variable) -> Variable:
    """Build the log density of each element of ``rv`` at ``points``."""
    try:
        logp = pm.logp(rv, points, warn_rvs=False)
    except (NotImplementedError, ValueError, TypeError) as error:
        raise UnknownExpectationError(f"PyMC cannot build its log density ({error})") from error
    if logp.ndim != points.ndim:
        raise UnknownExpectationError("its log density is not elementwise")
    return logp


def evaluate_log_density(density: QuantityGraphs, rows: slice, points: np.ndarray) -> np.ndarray:
    """Evaluate at ``points`` of shape (BLOCK_SIZE, draw, *shape), for the draws in ``rows``."""
    try:
        (logp,) = density.evaluate_rows(rows, points.swapaxes(0, 1))
    except (IndexError, ValueError, AssertionError) as error:
        raise UnknownExpectationError(f"its log density fails ({error})") from error
    return logp.swapaxes(0, 1)
