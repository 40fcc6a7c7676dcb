"""The intervals of ``zvcv`` cover the true mean wherever those of the plain mean do."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

from pymc_stein import core
from pymc_stein.graphs.smoothness.extrapolation import NEAR_MULTIPLIERS, RayExtrapolator
from tests.support.generated_pairs import FAMILIES, ModelQuantityPairs
from tests.support.helpers import compute_normal_logp, make_container, make_dataset, make_idata


@pytest.mark.slow
def test_intervals_cover_generated_models_and_quantities(rng):
    z_scores = []
    for family in FAMILIES:
        pairs = ModelQuantityPairs.from_rng(rng, family)
        for shape in [(4, 1000), (2, 250), (2, 250)]:
            table = pm.zvcv(pairs.sample_idata(*shape, rng), pairs.model, pairs.fn).summary()
            z_scores += [
                abs(row["mean"] - pairs.truth[name]) / row["mcse"] for name, row in table.iterrows()
            ]
    assert np.mean(np.less(z_scores, 1.96)) > 0.95
    assert np.mean(np.greater(z_scores, 4)) < 0.005
    assert np.quantile(z_scores, 0.9) > 0.3


@pytest.mark.slow
def test_interval_covers_mean_of_skewed_variance(rng):
    z_scores = []
    for _ in range(100):
        variance = 2 / rng.gamma(3, size=(4, 1000, 1))
        estimate = core.zvcv(variance, np.log(variance), 2 / variance - 3)
        z_scores.append(abs(estimate.mean - 1) / estimate.mcse)
    assert np.mean(np.less(z_scores, 1.96)) >= 0.92


@pytest.mark.parametrize("is_stored", [False, True])
def test_mcse_includes_unobserved_jumps_and_kinks(rng, is_stored):
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        z = pm.Bernoulli("z", 1e-4)
        jump = 10 * (x[1] > 3.5)
        kink = pt.maximum(x[1] - 3.5, 0)
        cost = pm.Deterministic("cost", x[0] + pt.stack([jump, kink, 10 * z, 0 * x[1]]))
    draws = rng.normal(size=(4100, 2))
    draws = {"x": draws[draws[:, 1] < 3.5][:4000], "z": np.zeros(4000, int)}
    draws["cost"] = draws["x"][:, :1].repeat(4, axis=1)
    options = {"var_names": "cost"} if is_stored else {"fn": {"cost": cost}}
    estimate = pm.zvcv(make_idata(draws), model, **options)
    expected = [10 * stats.norm.sf(3.5), stats.norm.pdf(3.5) - 3.5 * stats.norm.sf(3.5), 1e-3, 0]
    assert (abs(estimate.mean["cost"] - expected) < 1.96 * estimate.mcse["cost"]).all()
    assert (estimate.variance_reduction["cost"] > [5, 100, 5, 1e8]).all()


def test_bounded_quantity_has_finite_mcse(rng):
    with pm.Model() as model:
        fraction = pm.math.sigmoid(pm.Normal("x", -14, 3))
    idata = make_idata({"x": rng.normal(-14, 3, 4000)})
    fn = {
        "fraction": fraction,
        "percent": 100 * fraction + 5,
        "given": special.expit(idata.posterior["x"]),
    }
    estimate = pm.zvcv(idata, model, fn)
    exact_mean = stats.norm(-14, 3).expect(special.expit)
    for name, expected in zip(fn, (exact_mean, 100 * exact_mean + 5, exact_mean), strict=True):
        assert abs(estimate.mean[name] - expected) < 3 * estimate.mcse[name] < np.inf


def test_constant_one_is_not_treated_as_event(rng):
    with pm.Model() as model:
        x = pm.Normal("x")
    idata = make_idata({"x": rng.normal(size=1000)})
    ones = xr.ones_like(idata.posterior["x"])
    fn = {"integer": pt.constant(1), "ratio": x / x, "zero": x - x, "given": ones, "event": x < 9}
    mcse = pm.zvcv(idata, model, fn).mcse
    assert [name for name in fn if mcse[name] > 0] == ["event"]


def test_interval_contains_plain_interval_after_divergence(rng):
    with pm.Model() as model:
        pm.Normal("x")
    sample_stats = make_dataset({"diverging": np.arange(4000) == 7})
    estimate = pm.zvcv(
        make_container(
            posterior=make_dataset({"x": rng.normal(size=4000)}), sample_stats=sample_stats
        ),
        model,
    )
    difference = abs(estimate.mean["x"] - estimate.plain_mean["x"])
    assert estimate.mcse["x"] >= estimate.plain_mcse["x"] + difference / 1.96


@pytest.mark.parametrize("visited_modes", [[0, 0, 1, 1], [0, 1, 2, 2], [0, 0, 0, 4]])
def test_missed_modes_of_equal_mass_are_detected(rng, visited_modes):
    angles = np.arange(6) * 2 * np.pi / 6
    centers = 30 * np.column_stack([np.cos(angles), np.sin(angles)])
    offsets = rng.normal(size=(4, 1000, 2))
    x = centers[visited_modes, None] + offsets
    estimate = core.zvcv(x[..., 0], x, -offsets, logp=compute_normal_logp(offsets))
    assert estimate.screening.missed_modes
    assert abs(estimate.mean) < 3.1 * estimate.mcse


@pytest.mark.slow
@pytest.mark.parametrize("dim", [3, 40])
def test_interval_covers_mode_mass(rng, dim):
    z_scores = []
    for _ in range(25):
        offsets = np.log(rng.gamma(4, size=(4, 600, dim)))
        is_minor_mode = np.array([1, 1, 0, 0])[:, None]
        logp = (4 * offsets - np.exp(offsets)).sum(axis=-1) - 3 * is_minor_mode
        x = offsets + 50 * is_minor_mode[..., None]
        values = np.broadcast_to(is_minor_mode, logp.shape)
        estimate = core.zvcv(values * 2.0, x, 4 - np.exp(offsets), logp=logp)
        z_scores.append(abs(estimate.mean - 2 * special.expit(-3)) / estimate.mcse)
    assert np.mean(np.less(z_scores, 1.96)) >= 0.9


def test_smooth_element_stacked_with_kink_is_not_treated_as_jump(rng):
    with pm.Model() as model:
        x = pm.Gamma("x", 50, 50)
    stacked = pm.math.stack([pm.math.maximum(x, 1), pm.math.exp(3 * x)])
    estimate = pm.zvcv(make_idata({"x": rng.gamma(50, 1 / 50, 4000)}), model, stacked)
    assert estimate.variance_reduction["fn"].min() > 10


def test_scaled_saturating_curve_is_not_treated_as_unobserved_jump(rng):
    with pm.Model() as model:
        response = pm.LogNormal("height", 0, 0.6) * pm.math.tanh(pm.LogNormal("rate", 0, 0.3))
    draws = {"height": rng.lognormal(0, 0.6, 4000), "rate": rng.lognormal(0, 0.3, 4000)}
    assert pm.zvcv(make_idata(draws), model, response**2).variance_reduction["fn"] > 3


def test_precision_loss_after_growth_is_not_treated_as_large_jump(rng):
    """Far from the draws, a scaled saturating response grows rapidly and then rounds to zero."""

    def evaluate_response(x):
        return np.where(x > 15, 0, np.exp(np.exp(x / 4)))[:, None]

    x = rng.normal(size=4000)
    with np.errstate(all="ignore"):
        extrapolator = RayExtrapolator(evaluate_response, [x], ["plain"])
        assert (
            extrapolator.evaluate_rays(NEAR_MULTIPLIERS, extrapolator.draw_indices)[-1].min() == 0
        )
        assert extrapolator.estimate_unobserved_jumps(np.array([False]))[0] < np.ptp(
            evaluate_response(x)
        )
