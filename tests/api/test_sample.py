"""``pymc_stein.sample`` forwards its arguments to ``pm.sample`` and then runs the hooks."""

import logging
import warnings
from functools import partial

import pymc as pm
import pytest

import pymc_stein
from pymc_stein import SteinError
from tests.support.helpers import USES_DATATREE, assert_same_groups, copy_groups, get_groups


@pytest.fixture
def sample_calls(monkeypatch, idata):
    """Replace pm.sample with a stub, and return the list of its (args, kwargs) calls."""
    sample_calls = []

    def record_call(*args, **kwargs):
        sample_calls.append((args, kwargs))
        return idata

    monkeypatch.setattr(pm, "sample", record_call)
    return sample_calls


def make_corrupting_hook(error):
    def corrupt_and_raise(idata, model):
        idata["posterior"]["sigma"].values[:] = 0
        del idata["sample_stats"]
        raise error

    return corrupt_and_raise


def test_sample_runs_default_hooks_after_real_sampler():
    with pm.Model():
        pm.Normal("mu", 3)
        idata = pymc_stein.sample(
            300, tune=100, chains=2, cores=1, step=pm.Slice(), random_seed=0, progressbar=False
        )
    assert {"stein_scores", "thinned_posterior", "zvcv"} <= get_groups(idata).keys()
    assert idata["zvcv"]["mu"].sel(statistic="mean") == pytest.approx(3, abs=1e-6)
    assert "failed_hooks" not in idata.attrs


def test_sample_forwards_arguments_and_runs_hooks_in_order_in_model_context(
    sample_calls, idata, model
):
    recorded = []

    def record_state(idata, model):
        recorded.append((idata["thinned_posterior"].sizes["draw"], model, pm.modelcontext(None)))

    hooks = iter([partial(pm.stein_thin, draws=20), record_state])
    assert pymc_stein.sample(7, model=model, nuts_sampler="nutpie", hooks=hooks) is idata
    sampler_options = {"nuts" if USES_DATATREE else "nuts_sampler_kwargs": {"store_gradient": True}}
    assert sample_calls == [((7,), {"model": model, "nuts_sampler": "nutpie", **sampler_options})]
    assert recorded == [(20, model, model)]


def test_failed_hook_is_rolled_back_and_later_hooks_run(sample_calls, idata, model):
    before = copy_groups(idata)
    recorded = []
    hooks = [
        make_corrupting_hook(OSError("disk full")),
        lambda idata, model: recorded.append(copy_groups(idata)),
    ]
    with pytest.warns(RuntimeWarning, match="corrupt_and_raise failed.*OSError: disk full"):
        result = pymc_stein.sample(model=model, hooks=hooks)
    assert_same_groups(result, before)
    assert_same_groups(result, recorded[0])


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_interrupt_keeps_earlier_results_and_skips_later_hooks(sample_calls, idata, model, error):
    sigma = idata["posterior"]["sigma"].copy(deep=True)
    with model, pytest.warns(RuntimeWarning, match="interrupted.*Not run: zvcv"):
        result = pymc_stein.sample(
            hooks=[pymc_stein.compute_scores, make_corrupting_hook(error), pm.zvcv]
        )
    assert result["posterior"]["sigma"].equals(sigma)
    assert {"stein_scores", "zvcv"} & get_groups(result).keys() == {"stein_scores"}


@pytest.mark.parametrize("action", ["error", "ignore"])
def test_hook_failure_is_reported_under_any_warning_filter(sample_calls, model, caplog, action):
    with warnings.catch_warnings(), caplog.at_level(logging.ERROR):
        warnings.simplefilter(action)
        result = pymc_stein.sample(model=model, hooks=partial(pm.stein_thin, draws=10**6))
    assert "stein_thin failed" in caplog.text
    assert "SteinError" in result.attrs["failed_hooks"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"return_inferencedata": False}, "return_inferencedata"),
        ({"hooks": "zvcv"}, "'zvcv' cannot be called"),
        ({"hooks": [lambda idata: None]}, "cannot be called"),
        ({"hooks": [partial(pm.stein_thin, size=5)]}, "stein_thin cannot be called"),
    ],
)
def test_invalid_arguments_are_rejected_before_sampling(sample_calls, model, options, message):
    with pytest.raises(SteinError, match=message):
        pymc_stein.sample(model=model, **options)
    assert not sample_calls
