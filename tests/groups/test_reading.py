"""Unusual graphs, variables and labels are read correctly or raise an error that names them."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pymc_stein
from pymc_stein import SteinError
from tests.support.helpers import (
    assert_same_groups,
    copy_groups,
    make_container,
    make_dataset,
    make_idata,
)

MEANS = np.array([0.0, 0.4, 0.8, 1.2])


@settings(max_examples=8)
@given(st.permutations(range(4)), st.booleans(), st.sampled_from(["x_dim_0", "group"]))
def test_shuffled_labels_either_rename_or_reorder_elements(labels, is_reordered, dim):
    with pm.Model() as model:
        x = pm.Normal("x", MEANS)
    posterior = make_dataset({"x": np.random.default_rng(0).normal(MEANS, size=(2000, 4))})
    posterior = posterior.rename(x_dim_0=dim)
    apply_labels = posterior.sel if is_reordered else posterior.assign_coords
    estimate = pm.zvcv(
        make_container(posterior=apply_labels({dim: labels})), model, x[1], var_names="x"
    )
    np.testing.assert_allclose(
        estimate.mean["x"], MEANS[labels] if is_reordered else MEANS, atol=1e-9
    )
    assert estimate.mean["fn"] == pytest.approx(MEANS[1])


def test_ambiguous_labels_are_rejected(rng):
    with pm.Model() as model:
        pm.Normal("x", [0.0, 0.01])
    posterior = make_dataset({"x": rng.normal([0, 0.01], size=(400, 2))}).assign_coords(
        x_dim_0=[1, 0]
    )
    with pytest.raises(SteinError, match=r"labels of 'x_dim_0'.*as coords"):
        pm.zvcv(make_container(posterior=posterior), model)


def test_variable_with_placeholder_density_has_no_score(rng):
    """The variable's custom sampler uses a standard normal prior, but its logp is constant."""
    with pm.Model() as model:
        trees = pm.CustomDist("trees", logp=pt.zeros_like)
        pm.Normal("y", trees + pm.Normal("shift"), observed=3.0)
    draws = rng.multivariate_normal([1, 1], np.array([[2, -1], [-1, 2]]) / 3, 4000)
    idata = make_idata({"trees": draws[:, 0], "shift": draws[:, 1]})
    estimate = pm.zvcv(idata, model)
    assert estimate.conditioned == {"trees": "its log density is only a placeholder"}
    for name in ("trees", "shift"):
        assert abs(estimate.mean[name] - 1) < 3 * estimate.mcse[name]
        assert abs(pm.stein_thin(idata, model).posterior[name].mean() - 1) < 0.05


def test_flat_prior_is_not_treated_as_placeholder(rng):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("x"), observed=3.0)
    assert pm.zvcv(make_idata({"x": rng.normal(3, 1, 400)}), model).mean["x"] == pytest.approx(3)


def test_model_without_bounds_checks_is_evaluated_as_sampled(rng):
    with pm.Model(check_bounds=False) as model:
        pm.Categorical("y", pm.Beta("p", 2, 2, shape=3), observed=[0, 1, 1])
    idata = make_idata({"p": rng.beta([3, 4, 2], 2, (2000, 3))})
    np.testing.assert_allclose(pm.zvcv(idata, model).mean["p"], [3 / 5, 4 / 6, 2 / 4], atol=1e-3)


def build_jax_jump(value):
    jax = pytest.importorskip("jax")
    return pytensor.wrap_jax(lambda v: jax.numpy.where(v > 0, 1.5, 0.0) + 0 * v)(value)


@pytest.mark.parametrize(
    "build_jump",
    [
        build_jax_jump,
        lambda x: pytensor.ifelse(x > 0, 1.5 + 0 * x, 0 * x),
        lambda x: 1.5 * pt.stack([x])[pt.stack([x]) > 0].size,
        lambda x: pt.clip(x, 0.0, -1.5) * -1,
    ],
)
def test_discontinuity_is_detected_in_any_graph_form(rng, build_jump):
    with pm.Model() as model:
        pm.Potential("jump", build_jump(pm.Normal("x")))
    signs = np.where(rng.random(2000) < stats.logistic.cdf(1.5), 1, -1)
    scores = pymc_stein.compute_scores(
        make_idata({"x": np.abs(rng.normal(size=2000)) * signs}), model
    )
    assert scores["reason"].item() == "the density has a hard boundary or a jump along it"


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda beta: beta * 1j, "real and imaginary parts"),
        (lambda beta: beta[7], "indices"),
        (lambda beta: beta[np.array([0, 7])], "indices"),
        (lambda beta: beta[(beta[0] * 9).astype(int)], "failed at some of the draws"),
        (lambda beta: beta[beta > 1.5], r"has shape \(.*\) at one draw"),
        (lambda beta: None, "failed on symbolic|real numbers"),
        (lambda beta: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_fn_without_defined_mean_is_rejected(idata, model, fn, message):
    before = copy_groups(idata)
    with pytest.raises(SteinError, match=message):
        pm.zvcv(idata, model, fn)
    assert_same_groups(idata, before)
