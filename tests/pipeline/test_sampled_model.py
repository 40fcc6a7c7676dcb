"""A passed model is verified against idata, and only its pm.Data values may have changed."""

import copy
import gc
import logging
import pickle
import warnings
import weakref

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pymc_stein
from pymc_stein import SteinError
from pymc_stein.groups import chunked
from pymc_stein.groups.container import replace_groups
from pymc_stein.model.density import LogDensity
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scoring import nutpie_scores
from pymc_stein.pipeline.scoring.sampled_model import require_sampled_model
from tests.support.helpers import get_groups, make_container, make_dataset
from tests.support.slope_model import (
    EXPECTED_SLOPE,
    PRECISION,
    X,
    Y,
    build_compound_fit,
    build_idata,
    build_model,
    overwrite_stored_data,
    set_new_rows,
)


def remove_model_fingerprints(idata):
    """Remove the attributes that version 0.4.0 did not write."""
    for name in ("graph_fingerprint", "data_fingerprint"):
        idata["stein_scores"].attrs.pop(name, None)


@pytest.fixture
def partition_draws(monkeypatch):
    pytest.importorskip("dask")
    for name in ("MAX_EAGER_BYTES", "MAX_LOADABLE_BYTES", "PARTITION_BYTES"):
        monkeypatch.setattr(chunked, name, 4000)

    def chunk_posterior(idata):
        groups = get_groups(idata)
        return make_container(**groups | {"posterior": groups["posterior"].chunk(draw=100)})

    return chunk_posterior


@pytest.mark.parametrize("has_fingerprints", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        pm.zvcv,
        pm.stein_thin,
        pymc_stein.summary,
        pymc_stein.correlation,
        pymc_stein.burn_in,
        pymc_stein.stein_weights,
    ],
)
def test_stored_scores_reject_another_prior(function, has_fingerprints):
    idata = build_idata(has_logp=False)
    pymc_stein.compute_scores(idata, build_model())
    if not has_fingerprints:
        remove_model_fingerprints(idata)
    with pytest.raises(SteinError, match=r"idata\.stein_scores"):
        function(idata, build_model(prior_scale=1.05))


def test_stored_scores_reject_another_prior_of_a_discrete_variable(rng):
    def build_indicator_model(probability):
        with pm.Model() as model:
            pm.Normal("x")
            pm.Bernoulli("z", probability)
        return model

    draws = {"x": rng.normal(size=400), "z": rng.integers(2, size=400)}
    idata = make_container(posterior=make_dataset(draws))
    pymc_stein.compute_scores(idata, build_indicator_model(0.5))
    assert pymc_stein.burn_in(idata, build_indicator_model(0.5)) == 0
    with pytest.raises(SteinError, match=r"idata\.stein_scores"):
        pymc_stein.burn_in(idata, build_indicator_model(0.4))


def test_ksd_warns_when_stored_scores_show_another_prior():
    idata = build_idata(has_logp=False)
    pymc_stein.compute_scores(idata, build_model())
    with pytest.warns(UserWarning, match="not the model that was sampled"):
        pymc_stein.ksd(idata, build_model(prior_scale=0.3))


def test_changed_data_give_the_results_of_the_fitted_data():
    model = build_model()
    expected_ksd = pymc_stein.ksd(build_idata(), model)
    expected_draws = pm.stein_thin(build_idata(), model, 20).posterior["slope"]
    x = set_new_rows(model)
    idata = build_idata()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert pymc_stein.ksd(idata, model) == pytest.approx(expected_ksd)
    np.testing.assert_array_equal(
        pm.stein_thin(idata, model, 20).posterior["slope"], expected_draws
    )
    prediction = pm.zvcv(idata, model, lambda mu: mu).mean["fn"]
    np.testing.assert_allclose(prediction, EXPECTED_SLOPE * x)
    np.testing.assert_array_equal(prediction["row"], range(100, 105))


def test_changed_data_are_restored_once(monkeypatch):
    model = build_model()
    idata = build_idata()
    set_new_rows(model)
    pymc_stein.burn_in(idata, model)
    monkeypatch.setattr(LogDensity, "__init__", None)
    assert pymc_stein.burn_in(idata, model) == 0


def test_changed_data_stay_in_the_model_after_an_error():
    model = build_model()
    x = set_new_rows(model)
    with pytest.raises(SteinError, match="NaN"):
        pm.zvcv(build_idata(), model, lambda slope: pm.math.log(-(slope**2)))
    np.testing.assert_array_equal(model["x"].get_value(), x)
    assert model.coords["row"] == tuple(range(100, 105))
    assert model.dim_lengths["row"].get_value() == 5


def test_weights_target_the_current_data():
    model = build_model()
    idata = build_idata()
    y = Y + 0.1 * X
    pm.set_data({"y_data": y}, model)
    weights = np.exp(idata["posterior"]["slope"] * (X @ (y - Y)))
    mean = pm.zvcv(idata, model, weights=weights).mean["slope"]
    assert mean == pytest.approx(X @ y / PRECISION)


def test_changed_data_resize_a_free_variable(rng):
    with pm.Model(coords={"site": list("abc")}) as model:
        offset = pm.Data("offset", 1.0)
        effect = pm.Normal("effect", offset, dims="site")
        pm.Normal("y", effect, observed=pm.Data("y_data", Y[:3], dims="site"), dims="site")
    expected = (1 + Y[:3]) / 2
    draws = rng.normal(expected, 0.5**0.5, (1000, 3))
    idata = make_container(
        posterior=make_dataset({"effect": draws}, model),
        sample_stats=make_dataset({"lp": -((draws - expected) ** 2).sum(axis=1)}),
        constant_data=xr.Dataset({"offset": ("offset_dim_0", [1.0])}),
        observed_data=xr.Dataset({"y": ("site", Y[:3])}, {"site": list("abc")}),
    )
    pm.set_data({"offset": 3.0, "y_data": [0.0, 0.0]}, model, coords={"site": list("uv")})
    np.testing.assert_allclose(pymc_stein.summary(idata, model)["mean"], expected)


def test_changed_data_of_a_dims_model_are_restored():
    pmd = pytest.importorskip("pymc.dims")
    with pm.Model(coords={"row": range(len(X))}) as model:
        mu = pmd.Normal("slope") * pmd.Data("x", X, dims=("row",))
        pmd.Normal("y", mu, 1, observed=pmd.Data("y_data", Y, dims=("row",)), dims=("row",))
    set_new_rows(model)
    assert pm.zvcv(build_idata(), model).mean["slope"] == pytest.approx(EXPECTED_SLOPE)


def test_changed_data_need_stored_scores_after_a_compound_step():
    model, idata = build_compound_fit()
    pm.set_data({"x": X + 1}, model)
    with pytest.raises(SteinError, match=r"'x' differ.*compute_scores"):
        pm.zvcv(idata, model)
    pm.set_data({"x": X}, model)
    pymc_stein.compute_scores(idata, model)
    pm.set_data({"x": X + 1}, model)
    sampled = require_sampled_model(PosteriorContext.from_arguments(idata, model), model)
    np.testing.assert_array_equal(sampled["x"].get_value(), X)


def test_chunked_draws_restore_data_and_reject_another_prior(partition_draws):
    model = build_model()
    idata = partition_draws(build_idata())
    assert chunked.is_chunked(chunked.load_if_small(get_groups(idata)["posterior"]))
    x = set_new_rows(model)
    for _ in ("from the model", "from stored scores"):
        prediction = pm.zvcv(idata, model, lambda mu: mu).mean["fn"]
        np.testing.assert_allclose(prediction, EXPECTED_SLOPE * x)
        pymc_stein.compute_scores(idata, model)
    for function in (pm.zvcv, pm.stein_thin):
        with pytest.raises(SteinError, match=r"idata\.stein_scores"):
            function(idata, build_model(prior_scale=0.3))


class Scenario:
    """A model and its draws, with an independent record of which calls must succeed."""

    def __init__(self, has_logp):
        self.has_logp = has_logp
        self.idata = build_idata(has_logp)
        self.model = build_model()
        self.is_same_graph = True
        self.has_scores = False
        self.has_fingerprints = False
        if not has_logp:
            self.store_scores()

    def has_fitted_data(self):
        stored = self.idata["constant_data"]["x"], self.idata["observed_data"]["y"]
        current = self.model["x"].get_value(), self.model["y_data"].get_value()
        return any(np.array_equal(x, X) and np.array_equal(y, Y) for x, y in (stored, current))

    def store_scores(self):
        if self.is_same_graph and self.has_fitted_data():
            pymc_stein.compute_scores(self.idata, self.model)
            self.has_scores = True
            self.has_fingerprints = True

    def rebuild_model(self, **constants):
        self.model = build_model(**constants)
        self.is_same_graph = not constants

    def edit_data_in_place(self):
        self.model["y_data"].get_value(borrow=True)[:] += self.model["x"].get_value()

    def reset_data(self):
        pm.set_data({"x": X, "y_data": Y}, self.model, coords={"row": range(len(X))})

    def reload_as_old_version(self):
        self.idata = pickle.loads(pickle.dumps(self.idata))
        self.has_fingerprints = False
        if self.has_scores:
            remove_model_fingerprints(self.idata)

    def assert_correct_or_rejected(self):
        options = {"fn": lambda mu: mu, "order": 1, "extend_inferencedata": False}
        if self.is_same_graph and (self.has_fingerprints or self.has_fitted_data()):
            mean = pm.zvcv(self.idata, self.model, **options).mean["fn"]
            np.testing.assert_allclose(mean, EXPECTED_SLOPE * self.model["x"].get_value())
        else:
            with pytest.raises(SteinError, match="Pass the model that was sampled"):
                pm.zvcv(self.idata, self.model, **options)


CHANGES = {
    "resize data": lambda scenario: set_new_rows(scenario.model),
    "edit data in place": Scenario.edit_data_in_place,
    "reset data": Scenario.reset_data,
    "overwrite stored data": lambda scenario: overwrite_stored_data(scenario.idata, scenario.model),
    "store scores": Scenario.store_scores,
    "reload as old version": Scenario.reload_as_old_version,
    "rebuild": Scenario.rebuild_model,
    "change prior": lambda scenario: scenario.rebuild_model(prior_scale=0.3),
    "change constant": lambda scenario: scenario.rebuild_model(noise_scale=1.5),
}


@pytest.mark.slow
@settings(max_examples=15)
@given(st.booleans(), st.lists(st.sampled_from(list(CHANGES)), min_size=3, max_size=5))
@example(True, ["store scores", "resize data", "overwrite stored data", "reload as old version"])
@example(True, ["resize data", "overwrite stored data", "reset data"])
@example(False, ["change prior", "resize data", "overwrite stored data", "rebuild", "resize data"])
def test_any_changes_give_sampled_posterior_or_raise(has_logp, changes):
    scenario = Scenario(has_logp)
    for change in changes:
        CHANGES[change](scenario)
        scenario.assert_correct_or_rejected()


def test_cache_ignores_a_replaced_buffer():
    model = build_model()
    idata = build_idata()
    expected = pymc_stein.log_evidence(idata, model, random_seed=0).value
    model["y_data"].get_value(borrow=True)[:] += 1
    pm.set_data({"y_data": Y}, model)
    assert pymc_stein.log_evidence(idata, model, random_seed=0).value == pytest.approx(expected)


def test_cache_frees_idata_referenced_by_model():
    model = build_model()
    model.idata = build_idata()
    set_new_rows(model)
    pymc_stein.burn_in(model.idata, model)
    reference = weakref.ref(model.idata)
    del model
    gc.collect()
    assert reference() is None


def test_compute_scores_result_shares_no_array_with_idata():
    idata = build_idata()
    scores = pymc_stein.compute_scores(idata, build_model())
    expected = copy.deepcopy(get_groups(idata)["stein_scores"])
    for name in ("position", "score", "logp", "smooth"):
        scores[name].values[:] = 0
    xr.testing.assert_identical(get_groups(idata)["stein_scores"], expected)


@pytest.mark.parametrize(
    ("error", "level"), [(SteinError("no draws"), "DEBUG"), (RuntimeError("a bug"), "ERROR")]
)
def test_nutpie_cache_failure_is_logged_and_keeps_the_draws(monkeypatch, caplog, error, level):
    def raise_error(*_):
        raise error

    idata = build_idata()
    replace_groups(
        idata, {"sample_stats": make_dataset({"lp": np.zeros(8), "gradient": np.zeros(8)})}
    )
    monkeypatch.setattr(pm, "sample", lambda **_: idata)
    monkeypatch.setattr(nutpie_scores, "cache_sampler_scores", raise_error)
    with caplog.at_level(logging.DEBUG, "pymc_stein"):
        returned = nutpie_scores.sample_and_cache_scores(
            build_model(), (), {"nuts_sampler": "nutpie"}
        )
    assert returned is idata
    assert [record.levelname for record in caplog.records] == [level]


def wrap_as_hssm(**attributes):
    """Build a mock of HSSM's model classes, which derive from a base in the package hssm."""
    base = type("HSSMBase", (), {"__module__": "hssm.base"})
    return type("UserSubclass", (base,), attributes)()


def test_hssm_object_without_bambi_resolves_to_pymc_model():
    mean = pm.zvcv(build_idata(), wrap_as_hssm(pymc_model=build_model())).mean["slope"]
    assert mean == pytest.approx(EXPECTED_SLOPE)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_hssm_object_resolves_to_bambi_model():
    bmb = pytest.importorskip("bambi")
    pd = pytest.importorskip("pandas")
    model = bmb.Model("y ~ x + (1|g)", pd.DataFrame({"x": X + 3, "y": Y, "g": list("abc") * 4}))
    model.set_alias({"Intercept": "v_Intercept", "x": "v_x"})
    # HSSM keeps the offsets, unlike Bambi's default.
    idata = model.fit(150, tune=150, chains=2, cores=1, omit_offsets=False, random_seed=0)
    wrapper = wrap_as_hssm(model=model, pymc_model=model.backend.model)
    scores = pymc_stein.compute_scores(idata, wrapper)
    assert scores.attrs["compared_with"] == "log density"
    assert pymc_stein.burn_in(idata, wrapper) == pymc_stein.burn_in(idata)
