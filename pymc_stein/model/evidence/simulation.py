"""Simulate from priors, and reject the draws outside their transforms' range."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph import Variable, ancestors, vectorize_graph
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pymc_stein.graphs.evaluate.batched import to_plain_tensors
from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.graphs.inspect import get_op_name, is_random
from pymc_stein.graphs.substitute import substitute_variables
from pymc_stein.model.evidence.priors import Prior, Values

MAX_VALUE_COUNT = 5_000_000
MAX_LOOPED_DRAW_COUNT = 10_000


class Simulation(NamedTuple):
    """The accepted draws of each variable, and the counts of draws.

    ``tested_count`` draws reached the last prior. ``degenerate_count`` draws were rounded to a
    bound or a tie, so it is not known whether they are in range.
    """

    values: Values
    draw_count: int
    tested_count: int
    accepted_count: int
    degenerate_count: int


class Sampler(NamedTuple):
    """A compiled prior: ``draw(count, *parent_values)`` returns a (count, ...) array."""

    draw: Callable[..., np.ndarray]
    is_vectorized: bool


def simulate_priors(
    priors: Sequence[Prior],
    truncated: Collection[Prior],
    max_draw_count: int,
    rng: np.random.Generator,
) -> Simulation:
    """Draw ``priors``, parents first, and keep the draws in range of the ``truncated`` ones."""
    samplers = [compile_sampler(prior, rng) for prior in priors]
    element_count = sum(math.prod(prior.shape) for prior in priors)
    draw_count = min(max_draw_count, MAX_VALUE_COUNT // max(element_count, 1))
    if not all(sampler.is_vectorized for sampler in samplers):
        draw_count = min(draw_count, MAX_LOOPED_DRAW_COUNT)
    values: dict[Variable, np.ndarray] = {}
    accepted_count = draw_count
    tested_count = draw_count
    degenerate_count = 0
    for prior, sampler in zip(priors, samplers, strict=True):
        tested_count = accepted_count
        if not accepted_count:
            return Simulation({}, draw_count, 0, 0, degenerate_count)
        with np.errstate(all="ignore"):
            values[prior.rv] = sampler.draw(accepted_count, *(values[rv] for rv in prior.parents))
        if prior in truncated:
            if accepted_count > 1 and (values[prior.rv] == values[prior.rv][0]).all():
                raise ValueError(f"All {accepted_count} draws of {prior.rv.name!r} are equal.")
            is_accepted, is_degenerate = classify_draws(prior, values)
            values = {rv: rows[is_accepted] for rv, rows in values.items()}
            accepted_count = int(is_accepted.sum())
            degenerate_count += int(is_degenerate.sum())
    return Simulation(values, draw_count, tested_count, accepted_count, degenerate_count)


def classify_draws(prior: Prior, values: Values) -> tuple[np.ndarray, np.ndarray]:
    """Return (row,) masks of the ``values`` that have a position, and an infinite position."""

    def build_stages(distribution: Variable, value: Variable) -> list[Variable]:
        stages = [value]
        for transform in prior.transforms:
            stages.append(transform.forward(stages[-1], *distribution.owner.inputs))
        return stages

    rows = values[prior.rv]
    stages = prior.compile_function(build_stages)(rows, values)
    table = np.hstack([stage.reshape(len(rows), -1) for stage in stages])
    return ~np.isnan(table).any(axis=1), np.isinf(table).any(axis=1)


def replace_generators(graph: Variable) -> Variable:
    """Copy ``graph`` with new random generators, so that the model's keep their state."""
    generators = [
        variable for variable in ancestors([graph]) if isinstance(variable.type, RandomType)
    ]
    # PyMC does not advance a generator behind the conversion that lowering named dims leaves.
    converted = [
        variable
        for variable in generators
        if variable.owner and get_op_name(variable.owner.op) == "XRNGToRNG"
    ]
    copies = {variable: pytensor.shared(np.random.default_rng(0)) for variable in converted}
    copies |= {
        variable: copy.deepcopy(variable) for variable in generators if variable.owner is None
    }
    return substitute_variables([graph], copies)[0]


def compile_sampler(prior: Prior, rng: np.random.Generator) -> Sampler:
    """Compile a sampler of ``prior``, which takes rows of values of its parents."""
    inputs, distribution = prior.build_detached_graph()
    graph = replace_generators(to_plain_tensors([distribution])[0])

    def compile_graph(arguments: list[Variable], output: Variable) -> Callable[..., np.ndarray]:
        with set_graph_flags():
            return pm.compile(
                arguments,
                output,
                random_seed=int(rng.integers(2**32)),
                mode=Mode("py", "fast_compile"),
                on_unused_input="ignore",
                allow_input_downcast=True,
            )

    rv, *other_rvs = filter(is_random, ancestors([graph]))
    if other_rvs or not isinstance(rv.owner.op, RandomVariable):
        draw_one = compile_graph(inputs, graph)

        def draw_in_loop(count: int, *parents: np.ndarray) -> np.ndarray:
            return np.array([draw_one(*(rows[k] for rows in parents)) for k in range(count)])

        return Sampler(draw_in_loop, is_vectorized=False)

    # A zero added to a parameter gives the draws a batch axis, even if there are no parents.
    zero = pt.scalar(dtype="int8")
    generator, size, parameter, *parameters = rv.owner.inputs
    arguments = [generator, size, parameter + zero, *parameters]
    node = rv.owner.clone_with_new_inputs(arguments, strict=False)
    (graph,) = substitute_variables([graph], {rv: node.outputs[rv.index]})
    batched = {
        variable: pt.tensor(dtype=variable.dtype, shape=(None, *variable.type.shape))
        for variable in (zero, *inputs)
    }
    draw_all = compile_graph(list(batched.values()), vectorize_graph(graph, batched))

    def draw_vectorized(count: int, *parents: np.ndarray) -> np.ndarray:
        return draw_all(np.zeros(count, "int8"), *parents)

    return Sampler(draw_vectorized, is_vectorized=True)
