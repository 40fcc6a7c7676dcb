"""Invalid input raises a SteinError that names the cause, and leaves idata unchanged."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from pymc.model.transform.optimization import freeze_dims_and_data

import pymc_stein
from pymc_stein import SteinError
from pymc_stein.pipeline.scoring import score_cache
from tests.support.helpers import (
    assert_same_groups,
    copy_groups,
    get_groups,
    make_container,
    make_idata,
)

PUBLIC_FUNCTIONS = [pm.stein_thin, pm.zvcv, pymc_stein.compute_scores]


def assert_rejected(message, idata, *arguments, functions=PUBLIC_FUNCTIONS, **options):
    before = copy_groups(idata)
    for function in functions:
        with pytest.raises(SteinError, match=message):
            function(idata, *arguments, **options)
        assert_same_groups(idata, before)


def copy_with_changes(idata, transform=lambda posterior: posterior, drop_groups=()):
    groups = {name: group for name, group in copy_groups(idata).items() if name not in drop_groups}
    return make_container(**groups | {"posterior": transform(groups["posterior"])})


def test_missing_posterior_is_rejected(idata, model):
    assert_rejected(
        "no posterior group", make_container(prior=get_groups(idata)["posterior"]), model
    )
    with pytest.raises(SteinError, match="whole result"):
        pm.stein_thin(get_groups(idata)["posterior"], model)


def test_missing_or_integer_model_is_rejected(idata):
    assert_rejected("Pass the model", idata)
    assert_rejected("type int.*draws=100", idata, 100)


def test_missing_free_variable_is_rejected(idata, model):
    incomplete = copy_with_changes(idata, lambda posterior: posterior.drop_vars("sigma"))
    assert_rejected("'sigma' is a free variable.*var_names", incomplete, model)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (
            lambda posterior: posterior.assign(
                sigma=posterior["sigma"].where(posterior["draw"] != 7)
            ),
            "'sigma' has 2 NaN",
        ),
        (
            lambda posterior: posterior.assign(sigma=-posterior["sigma"]),
            "'sigma' lie outside its support",
        ),
        (
            lambda posterior: posterior.sel(predictor=["age"]),
            r"'beta' has shape \(2,\) in the model but \(1,\)",
        ),
        (lambda posterior: posterior.isel(draw=slice(0)), "no draws"),
    ],
)
def test_invalid_draws_are_rejected(idata, model, transform, message):
    assert_rejected(message, copy_with_changes(idata, transform), model)


def test_mismatched_model_is_rejected(idata, build_model):
    with pm.Model() as unrelated:
        pm.Normal("other")
    assert_rejected("None of the model's free variables", idata, unrelated)
    assert_rejected("not the one that the sampler stored", idata, build_model(slope_scale=1.0))


def test_changed_data_are_detected_from_any_remaining_group(idata, model):
    original = model["x"].get_value()
    with model:
        pm.set_data({"x": original[::-1]})
    assert pm.zvcv(copy_with_changes(idata), model).variance_reduction["sigma"] > 100
    hint = "put the data back, or call pymc_stein.compute_scores"
    assert_rejected(
        f"'x' differ.*{hint}", copy_with_changes(idata, drop_groups=["sample_stats"]), model
    )
    with model:
        idata = copy_with_changes(idata, drop_groups=["constant_data", "observed_data"])
        pm.sample_posterior_predictive(idata, extend_inferencedata=True, progressbar=False)
    np.testing.assert_array_equal(idata.constant_data["x"], original[::-1])
    assert_rejected(f"sample_stats.lp.*{hint}", idata, model)
    assert_rejected(
        f"other values for 'mu'.*{hint}",
        copy_with_changes(idata, drop_groups=["sample_stats"]),
        model,
    )
    with model:
        pm.set_data({"x": original})
        assert pm.zvcv(idata).variance_reduction["sigma"] > 100


@pytest.mark.parametrize("draws", [0, -1, 801, 1.5, True])
def test_invalid_draw_count_is_rejected(idata, model, draws):
    assert_rejected("from 1 to 800", idata, model, draws, functions=[pm.stein_thin])


def test_unknown_var_names_are_rejected(idata, model):
    assert_rejected(
        "'tau'.*Choose from", idata, model, var_names=["tau"], functions=PUBLIC_FUNCTIONS[:2]
    )


def test_include_warmup_without_warmup_group_is_rejected(idata, model):
    without_warmup = copy_with_changes(idata, drop_groups=["warmup_posterior"])
    assert_rejected("discard_tuned_samples=False", without_warmup, model, include_warmup=True)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda tau: tau, "'tau', which is not a variable.*beta"),
        ("sigma", "use var_names"),
        (lambda sigma: 1 if sigma > 0 else 0, "pm.math"),
        (lambda sigma: pm.math.log(-sigma), "'fn' has 800 NaN"),
        (lambda sigma: sigma + pm.Normal.dist(), "random variable"),
        (lambda y: y**2, "posterior_predictive"),
        ({}, "nothing to estimate"),
    ],
)
def test_invalid_fn_is_rejected(idata, model, fn, message):
    assert_rejected(message, idata, model, fn, functions=[pm.zvcv])


def test_fn_values_with_mismatched_draws_are_rejected(idata, model):
    values = idata.posterior["sigma"].isel(draw=slice(10))
    assert_rejected("each chain and draw", idata, model, values, functions=[pm.zvcv])


def test_draws_with_infinite_logp_are_rejected(rng):
    with pm.Model() as model:
        pm.Potential("boundary", pm.math.switch(pm.Normal("x") > 0, 0, -np.inf))
    assert_rejected("not finite at", make_idata({"x": rng.normal(size=400)}), model)


def test_broadcast_dim_of_length_one_is_rejected_until_frozen(rng):
    with pm.Model(coords={"one": ["a"]}) as model:
        pm.Normal("y", pm.Normal("x", dims="one"), 1, observed=np.zeros(3))
    idata = make_idata({"x": rng.normal(size=(400, 1)) / 2}, model)
    assert_rejected("freeze_dims_and_data", idata, model)
    assert abs(pm.zvcv(idata, freeze_dims_and_data(model)).mean["x"]) < 1e-9


def test_minibatch_model_is_rejected(rng):
    with pm.Model() as model:
        batch = pm.Minibatch(rng.normal(size=100), batch_size=10)
        pm.Normal("y", pm.Normal("x"), 1, observed=batch, total_size=100)
    assert_rejected("Minibatch.*full data", make_idata({"x": rng.normal(size=400) / 10}), model)


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS)
@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("pymc_stein.graphs.evaluate.batched.BatchedFunction.__call__", KeyboardInterrupt),
        ("pymc_stein.groups.fingerprints.compute_fingerprint", MemoryError),
    ],
)
def test_interruption_leaves_idata_and_model_unchanged(
    idata, model, monkeypatch, function, target, error
):
    def get_model_state():
        graph = pytensor.dprint([*model.basic_RVs, *model.deterministics], file="str")
        return (
            graph,
            dict(model.named_vars),
            dict(model.rvs_to_transforms),
            model["x"].get_value().tolist(),
        )

    def raise_error(*_arguments, **_options):
        raise error

    model_before = get_model_state()
    pm.stein_thin(idata, model, 10)
    pm.zvcv(idata, model, lambda mu: mu)
    before = copy_groups(idata)
    score_cache.cache_scores(idata, None)
    monkeypatch.setattr(target, raise_error)
    with pytest.raises(error):
        function(idata, model)
    assert_same_groups(idata, before)
    assert get_model_state() == model_before
