"""Test a sampler, and a model's own draws, against the prior."""

from collections.abc import Callable, Mapping
from math import isqrt
from numbers import Integral
from typing import Any

import numpy as np

from pymc_stein.core.diagnostics.goodness_of_fit import SIGNIFICANCE_LEVEL
from pymc_stein.core.diagnostics.joint_ranks import adjust_pvalues, compute_joint_pvalues
from pymc_stein.errors import SteinError
from pymc_stein.internals import find_observations
from pymc_stein.model.front_ends.model_lookup import AnyModel, find_model
from pymc_stein.model.simulate.joint import JointSimulator, ZeroDensityError, require_generative
from pymc_stein.model.simulate.replaceable_data import make_data_replaceable
from pymc_stein.model.simulate.step_methods import build_step, check_stale_data
from pymc_stein.results.tests import JointTest
from pymc_stein.runtime.progress import show_progress, track_progress

MIN_DRAW_COUNT = 200
MAX_ELEMENTS = 5e7
# A variable that moved in a smaller fraction of the steps counts as untested.
MIN_MOVE_FRACTION = 0.01


@show_progress
def joint_test(
    model: AnyModel = None,
    *,
    step: Any = None,
    draws: int = 5000,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
) -> JointTest:
    """Test a sampler by the joint distribution of parameters and data (Geweke, 2004).

    A step that preserves ``p(θ | y)``, followed by new data ``y ~ p(y | θ)``, preserves
    ``p(θ, y)``. So in chains that start at prior draws, ``θ`` must still follow the prior, and each
    term of the log density must keep its distribution.

    Parameters
    ----------
    model
        A model with proper priors; by default, that of the ``with`` block. It is left unchanged.
        Only the shape of its observed data matters, and the test has most power with few.
    step
        A step method, its class, a list of those, or a function of the model that returns any of
        them. Variables without one get what ``pm.sample`` would assign. Tuning is off.
    draws
        How many steps to take, over all chains.
    random_seed
        Seeds the model's draws and each step's ``rng``.
    progressbar
        Whether to show a bar.

    Returns
    -------
    JointTest
        ``pvalue`` is small if something is wrong, and ``off`` names the variables that show it.

    Examples
    --------
    >>> result = joint_test(model, step=pm.Metropolis, draws=500, random_seed=0, progressbar=False)
    >>> result.off
    {}
    """
    if (model := find_model(model, None)) is None:
        raise SteinError("There is no model to test. Pass it, or call this in its `with` block.")
    if not isinstance(draws, Integral) or draws < MIN_DRAW_COUNT:
        raise SteinError(f"draws={draws!r} is not allowed. Use an integer from {MIN_DRAW_COUNT}.")
    model = model.root
    require_generative(model)
    observations = find_observations(model)
    model_rng, step_rng, tie_rng = np.random.default_rng(random_seed).spawn(3)
    chain_count = isqrt(2 * draws)
    step_count = draws // chain_count

    with make_data_replaceable(model) as (model_view, containers), np.errstate(all="ignore"):
        sampler = build_step(model_view, step, step_rng)
        methods = " + ".join(dict.fromkeys(type(method).__name__ for method in sampler.methods))
        source = f"Joint test of {methods}, from {chain_count} chains of {step_count} steps"
        simulator = JointSimulator(model_view, containers, model_rng)
        statistic_names = simulator.get_statistic_names(simulator.sample_prior())
        if draws * len(statistic_names) > MAX_ELEMENTS:
            raise SteinError(
                f"{draws:,} draws of {len(statistic_names):,} quantities exceed the limit of "
                f"{MAX_ELEMENTS:,.0f} values. Use fewer draws, or a smaller version of the model."
            )
        try:
            reference = sample_prior_statistics(simulator, draws)
            before, after = run_joint_chains(simulator, sampler.step, chain_count, step_count)
        except ZeroDensityError as error:
            name, cause = error.args
            return JointTest({name: 0.0}, {}, source, (f"{cause} The test stopped there.",))

    statistic_pvalues = compute_joint_pvalues(before, after, reference, tie_rng)
    names = list(dict.fromkeys(rv.name for rv in model.basic_RVs))
    pvalues = adjust_pvalues(
        [adjust_pvalues(statistic_pvalues[statistic_names == name]).min() for name in names]
    )
    if pvalues.min() < SIGNIFICANCE_LEVEL:
        check_stale_data(sampler, observations)
    # The first statistics are the terms of the log density, and the rest are the free values.
    is_changed = (before != after)[..., len(names) :]
    value_names = statistic_names[len(names) :]
    move_fractions = {
        rv.name: float(is_changed[..., value_names == rv.name].any(axis=-1).mean())
        for rv in model.free_RVs
    }
    notes = check_move_fractions(move_fractions)
    return JointTest(dict(zip(names, pvalues.tolist(), strict=True)), move_fractions, source, notes)


def sample_prior_statistics(simulator: JointSimulator, draw_count: int) -> np.ndarray:
    """Compute the test statistics at independent prior draws, with shape (draw, statistic)."""
    iterations = track_progress(range(draw_count), draw_count)
    return np.array([simulator.compute_statistics(simulator.sample_prior()) for _ in iterations])


def run_joint_chains(
    simulator: JointSimulator, step: Callable[..., Any], chain_count: int, step_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the statistics before and after each step, with shape (chain, step, statistic)."""
    before = []
    after = []
    for _ in track_progress(range(chain_count), chain_count, "Testing the sampler"):
        point = simulator.sample_prior()
        for _ in range(step_count):
            before.append(simulator.compute_statistics(point))
            point, _ = step(point)
            after.append(simulator.compute_statistics(point, is_after_step=True))
            point = simulator.resample_data(point)
    shape = chain_count, step_count, -1
    return np.reshape(before, shape), np.reshape(after, shape)


def check_move_fractions(move_fractions: Mapping[str, float]) -> tuple[str, ...]:
    """Return a note on the variables that rarely moved. Raise ``SteinError`` if all did.

    A step that rejects every proposal preserves any distribution, so it would pass untested.
    """
    stuck_names = [name for name, value in move_fractions.items() if value < MIN_MOVE_FRACTION]
    if not stuck_names:
        return ()
    finding = f"The step hardly ever moved {', '.join(map(repr, stuck_names))}"
    hint = "Tuning is off, so give the step a scale that suits the posterior, or use fewer data."
    if len(stuck_names) == len(move_fractions):
        raise SteinError(f"{finding}, so nothing was tested. {hint}")
    return (f"{finding}, which is thus untested. {hint}",)
