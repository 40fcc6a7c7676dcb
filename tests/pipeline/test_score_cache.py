"""A second call reuses the cached scores, unless the model or the draws have changed."""

import gc
import pickle
import weakref
from copy import deepcopy

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.graph import Apply, Op

import pymc_stein
from pymc_stein.model.density import LogDensity
from pymc_stein.pipeline.scoring import score_cache
from tests.support.helpers import USES_DATATREE, make_idata


@pytest.fixture
def density_calls(monkeypatch):
    """Record the name of the method at each construction or evaluation of a LogDensity."""
    calls = []

    def wrap_method(name):
        method = getattr(LogDensity, name)

        def record_call(*arguments, **options):
            calls.append(name)
            return method(*arguments, **options)

        return record_call

    for name in ("__init__", "__call__"):
        monkeypatch.setattr(LogDensity, name, wrap_method(name))
    return calls


@pytest.mark.parametrize(
    "function", [pm.zvcv, pymc_stein.summary, pymc_stein.ksd, pymc_stein.compute_scores]
)
def test_second_call_builds_no_graph_and_evaluates_no_gradient(
    idata, model, density_calls, function
):
    pm.stein_thin(idata, model)
    assert density_calls.count("__init__") == 1
    density_calls.clear()
    function(idata, model)
    assert density_calls == []


def test_cached_result_matches_uncached_result(idata, model):
    first = pm.zvcv(deepcopy(idata), model)
    pm.stein_thin(idata, model)
    assert pm.zvcv(idata, model).to_dataset().identical(first.to_dataset())


class ShiftOp(Op):
    """A custom Op that reads mutable state, which is not part of the graph."""

    def __init__(self, settings):
        self.settings = settings

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(inputs[0] + self.settings["op"])

    def L_op(self, inputs, outputs, output_gradients):
        return output_gradients

    pullback = L_op


class Scenario:
    """A model and its draws, with mutable ``settings`` that the model's closures read."""

    def __init__(self, has_op=False):
        rng = np.random.default_rng(0)
        self.settings = {"logp": 1.0, "bound": 0.0, "op": 0.0}
        self.design, self.y = rng.normal(size=(2, 3))
        lower_bound_transform = pm.distributions.transforms.Interval(
            bounds_fn=lambda *_: (self.settings["bound"], None)
        )
        with pm.Model(coords={"part": list("abc")}) as self.model:
            x = pm.Normal("x", pm.Data("center", np.zeros(3)), dims="part")
            scale = pm.HalfNormal("scale", default_transform=lower_bound_transform)
            pm.CustomDist("custom", logp=lambda value: -self.settings["logp"] * value**2)
            pm.Normal("y", x * pt.constant(self.design), scale, observed=self.y)
            if has_op:
                pm.Potential("shifted", -(ShiftOp(self.settings)(x[0]) ** 2))
        draws = {"x": rng.normal(size=(40, 3)), "custom": rng.normal(size=40)}
        self.idata = make_idata(draws | {"scale": rng.uniform(1, 2, 40)}, self.model)

    def compute_scores(self, idata):
        return pymc_stein.compute_scores(idata, self.model, extend_inferencedata=False)

    def rotate_labels(self):
        posterior = self.idata["posterior"]
        posterior.coords["part"] = np.roll(posterior["part"].values, 1)


def modify_in_place(array):
    array[(-1,) * array.ndim] += 0.5


CHANGES = {
    "set_data": lambda scenario: pm.set_data(
        {"center": scenario.model["center"].get_value() + 1}, scenario.model
    ),
    "data in place": lambda scenario: modify_in_place(
        scenario.model["center"].get_value(borrow=True)
    ),
    "a constant in place": lambda scenario: modify_in_place(scenario.design),
    "observations in place": lambda scenario: modify_in_place(
        scenario.model.rvs_to_values[scenario.model["y"]].data
    ),
    "one draw in place": lambda scenario: modify_in_place(scenario.idata["posterior"]["x"].values),
    "labels": Scenario.rotate_labels,
    "a Potential": lambda scenario: pm.Potential(
        f"p{len(scenario.model.potentials)}", 2 * scenario.model["custom"], scenario.model
    ),
    "closure of a logp": lambda scenario: scenario.settings.update(
        logp=scenario.settings["logp"] + 1
    ),
    "closure of a transform": lambda scenario: scenario.settings.update(
        bound=scenario.settings["bound"] / 2 + 0.3
    ),
}


@pytest.mark.parametrize("change", [*CHANGES, "state of an Op"])
def test_change_invalidates_cache(change, density_calls):
    scenario = Scenario(has_op=change not in CHANGES)
    before = scenario.compute_scores(scenario.idata)
    assert scenario.compute_scores(scenario.idata).identical(before)
    assert density_calls.count("__init__") == 1
    if change in CHANGES:
        CHANGES[change](scenario)
    else:
        scenario.settings.update(op=1.0)
    after = scenario.compute_scores(scenario.idata)
    assert after.identical(scenario.compute_scores(deepcopy(scenario.idata)))
    assert not after["score"].equals(before["score"])


@pytest.mark.slow
@settings(max_examples=6)
@given(st.lists(st.sampled_from(list(CHANGES)), min_size=2, max_size=3))
def test_scores_match_uncached_scores_after_any_changes(changes):
    scenario = Scenario()
    for change in changes:
        scenario.compute_scores(scenario.idata)
        CHANGES[change](scenario)
    assert scenario.compute_scores(scenario.idata).identical(
        scenario.compute_scores(deepcopy(scenario.idata))
    )


def test_mutating_result_does_not_affect_cache():
    scenario = Scenario()
    first = scenario.compute_scores(scenario.idata)
    expected = first.copy(deep=True)
    first["score"].values[:] = 0
    assert scenario.compute_scores(scenario.idata).identical(expected)


def test_cache_is_freed_with_idata_and_not_serialized():
    scenario = Scenario()
    pickle_size = len(pickle.dumps(scenario.idata))
    scenario.compute_scores(scenario.idata)
    reference = weakref.ref(score_cache.get_cache(scenario.idata).scores[1].scores)
    assert len(pickle.dumps(scenario.idata)) < 1.1 * pickle_size
    assert b"pymc_stein." not in pickle.dumps(scenario.idata)
    assert score_cache.get_cache(deepcopy(scenario.idata)).scores is None
    del scenario.idata
    gc.collect()
    assert reference() is None


def test_repeated_draws_are_evaluated_once(rng):
    evaluated_inputs = []

    class RecordingOp(ShiftOp):
        def perform(self, node, inputs, outputs):
            evaluated_inputs.append(float(inputs[0]))
            super().perform(node, inputs, outputs)

    with pm.Model() as model:
        pm.Potential("p", -(RecordingOp({"op": 0.0})(pm.Normal("x")) ** 2) / 2)
    x = np.repeat(rng.normal(size=1000), 20)
    scores = pymc_stein.compute_scores(make_idata({"x": x}), model)
    np.testing.assert_allclose(scores["score"].values.ravel(), -2 * x)
    assert len(evaluated_inputs) < len(x) / 4


def sample_with_nutpie(model, **options):
    pytest.importorskip("nutpie")
    options |= {"tune": 200, "chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
    sampler_options = {} if USES_DATATREE else {"nuts_sampler": "nutpie"}
    return pymc_stein.sample(200, model=model, hooks=None, **sampler_options, **options)


@pytest.mark.slow
def test_nutpie_gradients_are_reused_until_a_draw_changes(model, monkeypatch):
    idata = sample_with_nutpie(model)
    batch_sizes = []
    evaluate_density = LogDensity.__call__
    assert "gradient" not in idata["sample_stats"]
    assert set(idata["sample_stats"].dims) == {"chain", "draw"}

    def record_batch_size(density, x, **options):
        batch_sizes.append(len(x))
        return evaluate_density(density, x, **options)

    monkeypatch.setattr(LogDensity, "__call__", record_batch_size)
    computed = pymc_stein.compute_scores(deepcopy(idata), model)
    cache_entry = score_cache.get_cache(idata).scores
    batch_sizes.clear()
    reused = pymc_stein.compute_scores(idata, model, extend_inferencedata=False)
    assert max(batch_sizes) < 50
    xr.testing.assert_allclose(reused, computed, rtol=1e-9)

    score_cache.cache_scores(idata, cache_entry)
    idata["posterior"]["beta"].values[0, 7] += 1e-3
    changed = pymc_stein.compute_scores(idata, model)
    assert not np.allclose(changed["score"][0, 7], computed["score"][0, 7])


@pytest.mark.slow
def test_nutpie_gradients_in_another_space_are_ignored():
    with pm.Model() as model:
        pm.VonMises("angle", 0, 30)
    idata = sample_with_nutpie(model)
    computed = pymc_stein.compute_scores(deepcopy(idata), model)
    assert pymc_stein.compute_scores(idata, model)["score"].equals(computed["score"])


@pytest.mark.slow
@pytest.mark.skipif(not USES_DATATREE, reason="PyMC 5 never selects nutpie by default")
@pytest.mark.parametrize("has_other_variable", [False, True])
def test_sample_falls_back_when_nutpie_cannot_sample_model(has_other_variable):
    class NonDifferentiableOp(ShiftOp):
        L_op = Op.L_op
        pullback = getattr(Op, "pullback", None)

    with pm.Model() as model:
        pm.Potential("p", -(NonDifferentiableOp({"op": 0.0})(pm.Normal("x")) ** 2))
        if has_other_variable:
            pm.Normal("other")
    assert sample_with_nutpie(model)["posterior"].sizes["draw"] == 200
