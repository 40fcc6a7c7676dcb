"""Build the mean of a function of new observations, given the parameters.

Its average over the draws is a posterior predictive mean, with no noise from simulation.
"""

from typing import NoReturn

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import toposort

from pymc_stein.errors import SteinError, wrap_errors
from pymc_stein.graphs.evaluate.batched import to_plain_tensors
from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.graphs.inspect import find_dependents, get_op_name, is_continuous, is_random
from pymc_stein.graphs.substitute import substitute_variables, wrap_like
from pymc_stein.model.quantities.conditionals import (
    IDENTITY,
    Conditionals,
    Integrand,
    UnknownExpectationError,
    build_indicator,
)
from pymc_stein.model.quantities.events import (
    Event,
    Interval,
    build_probability,
    combine_events,
    complement_event,
)
from pymc_stein.model.quantities.new_observations import find_new_observations

PREDICTION_HINT = (
    "fn can average an observed variable, its comparisons with anything that is not observed, and "
    "sums of those. For anything else, call pm.sample_posterior_predictive, and pass a DataArray "
    "computed from its draws."
)
VIEW_OPS = {"DimShuffle", "SpecifyShape", "ViewOp", "Identity"}
SELECTION_OPS = {"Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1", "Reshape", *VIEW_OPS}
UPDATE_OPS = {"IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1"}
# Linear in all of their inputs together; and in any one of them alone.
LINEAR_OPS = {"Add", "Sub", "Neg", "Sum", "CumOp", "Join", "MakeVector"}
PRODUCT_OPS = {"Mul", "Dot"}
# Each comparison, and the one that it becomes when its sides are exchanged.
COMPARISONS = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "EQ": "EQ", "NEQ": "NEQ"}
# What each Op means when its result is boolean.
CONNECTIVES = {"AND": "AND", "Mul": "AND", "OR": "OR", "Add": "OR", "XOR": "XOR"}


def build_predictive_mean(conditionals: Conditionals, name: str, graph: Variable) -> Variable:
    """Average the new observations out of ``graph``, the quantity called ``name``."""
    observations = find_new_observations(conditionals.model, graph)
    if not observations:
        return graph
    with wrap_errors(
        f"{name!r} depends on an observed variable, and its mean is not known", PREDICTION_HINT
    ):
        builder = PredictiveMeanBuilder(conditionals, name)
        lowered = builder.insert_placeholders(graph, observations)
        return conditionals.apply_bindings(builder.build_mean(lowered))


class PredictiveMeanBuilder:
    """Rewrites the quantity ``name`` as its conditional mean, by linearity of expectation.

    Attributes
    ----------
    distributions : dict
        The random variable that each placeholder for a new observation represents.
    random_variables : set
        The variables whose values depend on a new observation.
    means : dict
        The cached results of `build_mean`.
    """

    def __init__(self, conditionals: Conditionals, name: str) -> None:
        self.conditionals = conditionals
        self.name = name
        self.distributions: dict[Variable, Variable] = {}
        self.random_variables: set[Variable] = set()
        self.means: dict[Variable, Variable] = {}

    def insert_placeholders(self, graph: Variable, observations: list[Variable]) -> Variable:
        """Return ``graph`` in plain tensors, with an input for each random variable.

        PyMC would otherwise copy the model's variables when it builds a density. ``observations``
        are in topological order.
        """
        model = self.conditionals.model
        blockers = {*model.basic_RVs, *model.deterministics}
        replacements = {}
        for variable in blockers.intersection(ancestors([graph], blockers)):
            tensor = getattr(variable, "values", variable)
            placeholder = tensor.type()
            self.conditionals.bindings[placeholder] = tensor
            replacements[variable] = wrap_like(placeholder, variable)
        for observation in observations:
            rv = lower_dims(substitute_variables([observation], replacements)[0])
            views = []
            while get_op_kind(rv) in VIEW_OPS:
                views.append(rv)
                rv = rv.owner.inputs[0]
            placeholder = rv.type(observation.name)
            self.distributions[placeholder] = rv
            self.conditionals.predicted.append(placeholder)
            # Once the values are averaged out, only the shape is read.
            self.conditionals.bindings[placeholder] = self.conditionals.build_zeros(rv)
            (viewed,) = substitute_variables(views[:1] or [rv], {rv: placeholder})
            replacements[observation] = wrap_like(viewed, observation)
        return self.record_random_variables(
            lower_dims(substitute_variables([graph], replacements)[0])
        )

    def record_random_variables(self, graph: Variable) -> Variable:
        """Record which variables in ``graph`` depend on new observations, and return it."""
        self.random_variables |= find_dependents(toposort([graph]), self.distributions)
        return graph

    def raise_unsupported(self, variable: Variable) -> NoReturn:
        """Raise `SteinError`, because no rule gives the mean of ``variable``."""
        names = sorted({leaf.name for leaf in ancestors([variable]) if leaf in self.distributions})
        raise SteinError(
            f"{self.name!r} applies {variable.owner.op} to new values of the observed "
            f"{', '.join(map(repr, names))}. {PREDICTION_HINT} To hold an observed variable at "
            "its data, build fn on pm.do(model, {name: data})."
        )

    def build_mean(self, variable: Variable) -> Variable:
        """Build the conditional mean of ``variable``, or return the cached one."""
        if variable not in self.random_variables:
            return variable
        if variable not in self.means:
            self.means[variable] = self.apply_rule(variable)
        return self.means[variable]

    def apply_rule(self, variable: Variable) -> Variable:
        """Build the conditional mean of a random ``variable``, by the rule for its Op."""
        if variable in self.distributions:
            return self.build_expectation(variable, IDENTITY)
        node = variable.owner
        op_name = get_op_kind(variable)
        is_varying = [operand in self.random_variables for operand in node.inputs]
        is_boolean = variable.dtype == "bool"
        if op_name in COMPARISONS:
            return build_probability(self.build_event(variable))
        if is_boolean and op_name == "Invert":
            return 1 - self.build_mean(node.inputs[0])
        if is_boolean and op_name in CONNECTIVES:
            if sum(is_varying) > 1:
                return build_probability(self.build_event(variable))
            first, second = (self.build_mean(operand).astype("float64") for operand in node.inputs)
            if CONNECTIVES[op_name] == "AND":
                return first * second
            return first + second - (2 if op_name == "XOR" else 1) * first * second
        if op_name == "Cast" and (
            is_continuous(variable) or np.can_cast(node.inputs[0].dtype, variable.dtype)
        ):
            return self.build_mean(node.inputs[0])
        if op_name == "Second":
            return pt.second(node.inputs[0], self.build_mean(node.inputs[1]))
        if op_name == "Switch" and is_varying == [True, False, False]:
            if node.inputs[0].dtype != "bool":
                self.raise_unsupported(variable)
            probability, if_true, if_false = map(self.build_mean, node.inputs)
            return probability * if_true + (1 - probability) * if_false
        if not is_linear(variable, is_varying):
            self.raise_unsupported(variable)
        inputs = list(map(self.build_mean, node.inputs))
        if op_name == "Sum":
            return inputs[0].sum(node.op.axis)
        if op_name in UPDATE_OPS:
            inputs[0] = inputs[0].astype("float64")
        return pt.stack(inputs) if op_name == "MakeVector" else node.op(*inputs)

    def build_expectation(self, observation: Variable, integrand: Integrand) -> Variable:
        """Build ``E[integrand(observation)]``, averaged over upstream new observations."""
        conditionals = self.conditionals
        rv = self.distributions[observation]
        for mediator in conditionals.find_mediators(rv):
            # The formula is checked at this value, which unlike zero gives valid parameters.
            typical_value = conditionals.apply_bindings(self.build_mean(mediator)).astype(
                mediator.dtype
            )
            conditionals.bindings[mediator] = pt.specify_shape(typical_value, mediator.type.shape)
        try:
            expectation = conditionals.build_expectation(rv, integrand)
        except UnknownExpectationError as error:
            subject = "mean" if integrand is IDENTITY else "CDF"
            raise SteinError(
                f"{self.name!r} needs the {subject} of the observed {observation.name!r}. PyMC has "
                f"no correct formula for it, and {error}. {PREDICTION_HINT}"
            ) from error
        return self.build_mean(self.record_random_variables(expectation))

    def build_event(self, variable: Variable) -> Event:
        """Express a boolean ``variable`` as an event of one selection of observations."""
        op_name = get_op_kind(variable)
        inputs = variable.owner.inputs
        random_inputs = [operand for operand in inputs if operand in self.random_variables]
        if op_name in COMPARISONS and len(random_inputs) == 1:
            if inputs[0] in self.random_variables:
                return self.build_comparison(op_name, *inputs)
            return self.build_comparison(COMPARISONS[op_name], *inputs[::-1])
        if variable.dtype != "bool" or len(random_inputs) < len(inputs):
            self.raise_unsupported(variable)
        first, *others = map(self.build_event, inputs)
        if op_name == "Invert":
            return complement_event(first)
        if op_name == "DimShuffle":
            op = variable.owner.op
            intervals = [
                Interval(weight, op(lower), op(upper)) for weight, lower, upper in first.intervals
            ]
            return Event(op(first.operand), intervals)
        for other in others:
            if op_name not in CONNECTIVES or not equal_computations(
                [first.operand], [other.operand]
            ):
                self.raise_unsupported(variable)
            first = combine_events(CONNECTIVES[op_name], first, other)
        return first if others else self.raise_unsupported(variable)

    def build_comparison(self, op_name: str, operand: Variable, bound: Variable) -> Event:
        """Build the event ``operand <op_name> bound``, for a key ``op_name`` of `COMPARISONS`."""
        shape = (1,) * operand.ndim
        lower = pt.zeros(shape)
        upper = pt.ones(shape)
        if op_name in ("GT", "GE"):
            lower = self.build_cdf(operand, bound, is_inclusive=op_name == "GT")
        else:
            upper = self.build_cdf(operand, bound, is_inclusive=op_name != "LT")
        if op_name in ("EQ", "NEQ"):
            lower = self.build_cdf(operand, bound, is_inclusive=False)
        event = Event(operand, [Interval(1, lower, upper)])
        return complement_event(event) if op_name == "NEQ" else event

    def build_cdf(self, operand: Variable, bound: Variable, is_inclusive: bool) -> Variable:
        """Build ``P(operand ≤ bound)``, or ``P(operand < bound)`` if not ``is_inclusive``."""
        observation, indices = self.trace_selection(operand)
        rv = self.distributions[observation]
        # Two comparisons of one observation are combined given its parameters.
        mediators = self.conditionals.find_mediators(rv)
        if mediators:
            raise SteinError(
                f"{self.name!r} compares the observed {observation.name!r}, whose distribution "
                f"depends on new values of the observed {mediators[0].name!r}. To hold that at its "
                f"data, build fn on pm.do(model, {{{mediators[0].name!r}: data}}). Otherwise call "
                "pm.sample_posterior_predictive, and pass a DataArray computed from its draws."
            )
        if getattr(rv.owner.op, "ndim_supp", 0):
            raise SteinError(
                f"{self.name!r} compares the multivariate {observation.name!r}, whose marginal CDF "
                f"is not known. {PREDICTION_HINT}"
            )
        bound = pt.cast(bound, "float64")
        if not is_continuous(rv):
            bound = pt.floor(bound) if is_inclusive else pt.ceil(bound) - 1
        elif not is_inclusive:
            # A censored or zero-inflated variable has a point mass.
            bound = bound - 1e-14 * pt.abs(bound) - 1e-300
        has_one_bound_per_element = operand is observation and all(
            bound_broadcasts or not rv_broadcasts
            for bound_broadcasts, rv_broadcasts in zip(
                bound.broadcastable, rv.broadcastable, strict=True
            )
        )
        if has_one_bound_per_element:
            return self.build_expectation(observation, build_indicator(bound))
        # Evaluate each element at each bound, and select the requested pairs.
        bounds = pt.shape_padright(bound.ravel(), rv.ndim)
        table = self.build_expectation(observation, build_indicator(bounds))
        return table.reshape((bound.size, -1))[build_flat_indices(bound), indices]

    def trace_selection(self, variable: Variable) -> tuple[Variable, Variable]:
        """Return the observation that ``variable`` selects from, and the flat indices selected."""
        if variable in self.distributions:
            return variable, build_flat_indices(variable)
        first, *rest = variable.owner.inputs
        if get_op_kind(variable) not in SELECTION_OPS or self.random_variables.intersection(rest):
            self.raise_unsupported(variable)
        observation, indices = self.trace_selection(first)
        return observation, variable.owner.op(indices, *rest)


def is_linear(variable: Variable, is_varying: list[bool]) -> bool:
    """Return whether the Op of ``variable`` is linear in the inputs marked by ``is_varying``."""
    op_name = get_op_kind(variable)
    if op_name in SELECTION_OPS or op_name in ("Alloc", "TrueDiv"):
        return not any(is_varying[1:])
    if op_name == "Switch":
        return not is_varying[0]
    # Arithmetic saturates in a boolean result, except in a cumulative sum.
    if variable.dtype == "bool" and op_name not in ("Join", "MakeVector", "CumOp"):
        return False
    if op_name in UPDATE_OPS:
        return not any(is_varying[2:])
    if op_name in PRODUCT_OPS or is_sparse_product(variable):
        return sum(is_varying) == 1
    return op_name in LINEAR_OPS and getattr(variable.owner.op, "mode", "add") == "add"


def is_sparse_product(variable: Variable) -> bool:
    """Return whether ``variable`` is a matrix product of ``pytensor.sparse``."""
    if not any(hasattr(operand.type, "format") for operand in variable.owner.inputs):
        return False
    from pytensor import sparse

    return isinstance(variable.owner.op, sparse.Dot | sparse.StructuredDot)


def get_op_kind(variable: Variable) -> str:
    """Return the name of the Op of ``variable``, or of the scalar or core Op that it maps."""
    op = variable.owner.op
    if is_random(variable):
        return get_op_name(op)
    return get_op_name(
        op.scalar_op if get_op_name(op) == "Elemwise" else getattr(op, "core_op", op)
    )


@set_graph_flags()
def lower_dims(graph: Variable) -> Variable:
    """Return ``graph`` without the named dims of ``pymc.dims``."""
    has_dims = any(hasattr(variable.type, "dims") for variable in ancestors([graph]))
    return to_plain_tensors([graph], check_bounds=False)[0] if has_dims else graph


def build_flat_indices(like: Variable) -> Variable:
    """Build each element's index in ``like.ravel()``, in the shape of ``like``."""
    indices = pt.arange(like.shape.prod()).reshape(like.shape, ndim=like.ndim)
    return pt.specify_shape(indices, like.type.shape)
