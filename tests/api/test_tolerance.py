"""Thinning to a tolerance, and the errors that every thinned result reports."""

import re

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pymc_stein
from pymc_stein import SteinError
from tests.support.generated_pairs import ModelQuantityPairs
from tests.support.helpers import assert_same_groups, copy_groups, make_idata


def compute_max_errors(thinned, distributions, ddof=0):
    errors = [
        np.abs(
            [
                thinned[name].mean() - distribution.mean(),
                thinned[name].std(ddof=ddof) - distribution.std(),
            ]
        )
        / distribution.std()
        for name, distribution in distributions.items()
    ]
    return np.max(errors, axis=0)


@pytest.fixture
def gamma_fit(rng):
    with pm.Model() as model:
        pm.Gamma("x", 5, 1, shape=8)
        pm.Normal("scalar")
    return make_idata({"x": rng.gamma(5, size=(4000, 8)), "scalar": rng.normal(size=4000)}), model


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(0, 999), st.sampled_from(["beta", "gamma", "weibull"]), st.floats(0.015, 0.1))
def test_tolerance_holds_against_exact_moments(seed, family, tolerance):
    rng = np.random.default_rng(seed)
    pairs = ModelQuantityPairs.from_rng(rng, family)
    idata = pairs.sample_idata(4, 1000, rng)
    thinned = pm.stein_thin(idata, pairs.model, tolerance=tolerance, var_names="x0").posterior
    for ddof in (0, 1):
        assert (
            compute_max_errors(thinned, {"x0": pairs.distributions["x0"]}, ddof).max() < tolerance
        )
    assert max(thinned.attrs["largest_mean_error"], thinned.attrs["largest_sd_error"]) < tolerance
    assert thinned.sizes["draw"] < 0.1 * (1.96 / tolerance) ** 2


def test_tolerance_selects_near_minimal_draw_count(gamma_fit):
    def count_thinned_draws(**options):
        return pm.stein_thin(*gamma_fit, **options).posterior.sizes["draw"]

    required_count = count_thinned_draws(tolerance=0.02)
    assert pm.stein_thin(*gamma_fit, required_count // 3).posterior.attrs["largest_sd_error"] > 0.02
    assert (
        max(
            count_thinned_draws(tolerance=0.08),
            count_thinned_draws(tolerance=0.02, var_names="scalar"),
        )
        < required_count
    )


@pytest.mark.slow
def test_unattainable_tolerance_is_rejected_with_attainable_suggestion(gamma_fit):
    idata, model = gamma_fit
    before = copy_groups(idata)
    with pytest.raises(SteinError, match="best that can be reached") as error_info:
        pm.stein_thin(idata, model, tolerance=1e-7)
    assert_same_groups(idata, before)
    suggested = float(re.search(r"about ([\d.e-]+),", str(error_info.value))[1])
    thinned = pm.stein_thin(idata, model, tolerance=suggested).posterior
    assert abs(thinned["x"].std("draw") / 5**0.5 - 1).max() < suggested < 0.02


def test_tolerance_error_names_variable_with_infinite_variance(rng):
    with pm.Model():
        pm.Cauchy("wild", 0, 1)
        with pytest.raises(SteinError, match="standard deviation of wild"):
            pm.stein_thin(make_idata({"wild": rng.standard_cauchy(4000)}), tolerance=0.1)


@pytest.mark.parametrize(
    "options",
    [{"tolerance": value} for value in (0, -1, np.nan, np.inf, "0.1", True)]
    + [{"tolerance": 0.1, "draws": 10}, {"tolerance": 0.1, "method": "greedy"}],
    ids=str,
)
def test_invalid_tolerance_options_are_rejected(gamma_fit, options):
    with pytest.raises(SteinError, match="tolerance"):
        pm.stein_thin(*gamma_fit, **options)


@pytest.mark.parametrize(
    ("method", "thinned_count"), [("balanced", 30), ("balanced", 1000), ("greedy", 100)]
)
def test_reported_errors_approximate_actual_errors(gamma_fit, method, thinned_count):
    idata, model = gamma_fit
    pm.stein_thin(idata, model, thinned_count, method=method, var_names=None)
    thinned = pymc_stein.thinned(idata).posterior
    z = np.column_stack([(thinned["x"].values[0] - 5) / 5**0.5, thinned["scalar"].values[0]])
    actual = abs(z.mean(axis=0)).max(), abs(z.std(axis=0) - 1).max()
    ratios = np.divide(
        [thinned.attrs["largest_mean_error"], thinned.attrs["largest_sd_error"]], actual
    )
    assert ((ratios > 0.4) & (ratios < 2.5)).all()
    assert "Largest errors" in thinned.attrs["report"]
