"""Build the log density and its gradient as functions of a flat position."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType

from pymc_stein import internals
from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.batched import to_plain_tensors
from pymc_stein.graphs.evaluate.options import EvalOptions
from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.graphs.inspect import find_dependents, is_continuous
from pymc_stein.graphs.smoothness.value_and_gradient import ValueAndGradient
from pymc_stein.model.unconstrained import UnconstrainedSpace
from pymc_stein.model.variables import make_symbolic_input

# Above this fraction of unique draws, skipping the repeats saves less than the copies cost.
MAX_UNIQUE_FRACTION = 0.8


class DensityValues(NamedTuple):
    """The log density evaluated at many positions.

    Attributes
    ----------
    logp : ndarray of shape (draw,)
        The log density in the unconstrained space, including the log-Jacobian.
    score : ndarray of shape (draw, coordinate)
        The gradient of ``logp``.
    sampler_logp : ndarray of shape (draw,)
        The log density in the sampler's space, which lacks the transforms that we add.
    """

    logp: np.ndarray
    score: np.ndarray
    sampler_logp: np.ndarray


class PositionInputs(NamedTuple):
    """Symbolic inputs for the positions of the free variables.

    Attributes
    ----------
    inputs : list of TensorVariable
        A tensor of static shape for each variable.
    replacements : dict
        Maps each value variable in ``logp_kwargs`` to its input, with the variable's named dims.
    logp_kwargs : dict
        The arguments ``rvs_to_values`` and ``rvs_to_transforms`` of PyMC's logp functions.
    """

    inputs: list[TensorVariable]
    replacements: dict[Variable, Variable]
    logp_kwargs: dict[str, Any]


class LogDensity(ValueAndGradient):
    """A model's log density in an unconstrained space, including the log-Jacobian.

    Parameters
    ----------
    space : UnconstrainedSpace
    shapes : sequence of tuple
        The shape of each variable's position.
    evaluation : EvalOptions

    Attributes
    ----------
    placeholder_inputs : list of TensorVariable
        The inputs of the variables whose prior is not in the log density, as with BART.
    is_complete : bool
        Whether every term is known, which requires no simulator and no placeholder.
    """

    def __init__(
        self, space: UnconstrainedSpace, shapes: Sequence[tuple[int, ...]], evaluation: EvalOptions
    ) -> None:
        self.space = space
        inputs, terms, added_jacobian = build_logp_terms(space, shapes)
        # A simulator has no density. Its term is dropped, and its inputs get no score.
        simulated_terms = [term for term in terms if is_simulated(term)]
        exact_terms = [term for term in terms if term not in simulated_terms]
        with set_graph_flags():
            stabilized_terms = iter(internals.rewrite_pregrad(exact_terms))
        terms = [
            pt.zeros(()) if term in simulated_terms else next(stabilized_terms) for term in terms
        ]
        require_deterministic_logp(terms)

        # PyMC 5 lists an observed variable again each time that it is predicted.
        unique_rvs = dict.fromkeys([*space.model.observed_RVs, *space.variables])
        terms_by_rv = dict(zip(unique_rvs, terms, strict=False))
        inputs_by_rv = dict(zip(space.variables, inputs, strict=True))
        # BART has no density either: its step method supplies the prior.
        placeholder_rvs = [
            rv
            for rv, shape in zip(space.variables, shapes, strict=True)
            if all(shape) and is_placeholder(rv, inputs_by_rv[rv], terms_by_rv)
        ]
        self.placeholder_inputs = [inputs_by_rv[rv] for rv in placeholder_rvs]
        self.is_complete = not (simulated_terms or placeholder_rvs)

        placeholder_ancestors = set(ancestors(placeholder_rvs))
        fixed_inputs = set(ancestors(simulated_terms))
        fixed_inputs.update(inputs_by_rv[rv] for rv in inputs_by_rv if rv in placeholder_ancestors)
        super().__init__(inputs, shapes, terms, added_jacobian, fixed_inputs, evaluation)

    def __call__(self, x: np.ndarray, progress: str | None = None) -> DensityValues:
        """Evaluate at the (draw, coordinate) positions ``x``. ``progress`` labels the bar."""
        needs_evaluation = find_changed_draws(x)
        if not needs_evaluation.all():
            unique_values = self(x[needs_evaluation], progress)
            source_indices = needs_evaluation.cumsum() - 1
            return DensityValues(*(array[source_indices] for array in unique_values))
        logp = np.empty(len(x))
        added_jacobian = np.empty(len(x))
        score = np.empty(x.shape)
        buffers = [logp, added_jacobian, *self.split_inputs(score)]
        self.function(*self.split_inputs(x), progress=progress, out=buffers)
        with np.errstate(invalid="ignore"):
            return DensityValues(logp, score, logp - added_jacobian)


def find_changed_draws(x: np.ndarray) -> np.ndarray:
    """Return a (draw,) mask of the (draw, coordinate) positions ``x`` that need evaluating.

    A sampler that rejects a proposal repeats its draw. Repeats are masked out only if they are
    frequent enough to save time.
    """
    # Two coordinates are enough to rule out frequent repeats cheaply.
    is_changed = np.append(True, (x[1:, :2] != x[:-1, :2]).any(axis=1))
    if is_changed.mean() < MAX_UNIQUE_FRACTION:
        is_changed[1:] = (x[1:] != x[:-1]).any(axis=1)
    if is_changed.mean() >= MAX_UNIQUE_FRACTION:
        return np.ones_like(is_changed)
    return is_changed


def make_position_inputs(
    space: UnconstrainedSpace, shapes: Sequence[tuple[int, ...]]
) -> PositionInputs:
    """Make a symbolic input for each variable of ``space``, whose positions have ``shapes``."""
    rvs_to_values = {rv: space.model.rvs_to_values[rv] for rv in space.model.observed_RVs}
    inputs = []
    replacements = {}
    for rv, position, shape in zip(space.variables, space.position_variables, shapes, strict=True):
        value = position.type(rv.name)
        rvs_to_values[rv] = value
        tensor_input, replacements[value] = make_symbolic_input(value, shape)
        inputs.append(tensor_input)
    logp_kwargs = {"rvs_to_values": rvs_to_values, "rvs_to_transforms": space.transforms}
    return PositionInputs(inputs, replacements, logp_kwargs)


def build_logp_terms(
    space: UnconstrainedSpace, shapes: Sequence[tuple[int, ...]]
) -> tuple[list[TensorVariable], list[TensorVariable], TensorVariable]:
    """Build the terms of the log density in ``space``, whose positions have ``shapes``.

    Returns
    -------
    inputs : list of TensorVariable
        The position of each variable.
    terms : list of TensorVariable
        A scalar for each observed variable, free variable and Potential, in that order.
    added_jacobian : TensorVariable
        The total log-Jacobian of the transforms that ``space`` has and the model does not.
    """
    model = space.model
    inputs, replacements, logp_kwargs = make_position_inputs(space, shapes)
    rvs_to_values = logp_kwargs["rvs_to_values"]
    jacobians = [
        transform.log_jac_det(rvs_to_values[rv], *rv.owner.inputs)
        for rv, transform in space.transforms.items()
        if transform is not None and type(transform) is not type(model.rvs_to_transforms[rv])
    ]
    graphs = [
        *internals.transformed_conditional_logp(list(rvs_to_values), **logp_kwargs),
        *internals.replace_rvs_by_values([*model.potentials, *jacobians], **logp_kwargs),
    ]
    tensors = to_plain_tensors(
        internals.replace_vars_in_graphs(graphs, replacements), model.check_bounds
    )
    totals = [tensor.sum() for tensor in tensors]
    term_count = len(totals) - len(jacobians)
    return inputs, totals[:term_count], pt.add(pt.zeros(()), *totals[term_count:])


def is_simulated(term: Variable) -> bool:
    """Return whether ``term`` depends on a ``pm.Simulator``."""
    return any(
        variable.owner and isinstance(variable.owner.op, internals.SimulatorRV)
        for variable in ancestors([term])
    )


def is_placeholder(rv: Variable, value: Variable, terms_by_rv: Mapping[Variable, Variable]) -> bool:
    """Return whether the density of a continuous ``rv``, other than ``Flat``, ignores ``value``.

    The outputs of one node have a joint density, which may be in the term of any of them. That of
    a partly observed multivariate variable is in the term of its observed part.
    """
    is_flat = isinstance(getattr(rv.owner.op, "core_op", rv.owner.op), internals.FlatRV)
    terms = [terms_by_rv[output] for output in rv.owner.outputs if output in terms_by_rv]
    return (
        is_continuous(rv)
        and not is_flat
        and find_dependents(toposort(terms), [value]).isdisjoint(terms)
    )


def require_deterministic_logp(terms: Sequence[Variable]) -> None:
    """Raise `SteinError` if any of the ``terms`` depends on a random number generator."""
    if any(isinstance(variable.type, RandomType) for variable in ancestors(terms)):
        raise SteinError(
            "The model's log density is random, as with pm.Minibatch, so the draws have no "
            "score. Pass a model of the same variables on the full data."
        )
