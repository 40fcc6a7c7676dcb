"""Chunked posteriors work on a multiprocess cluster and on the default scheduler."""

import os
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import signal, special, stats

import pymc_stein
from pymc_stein import SteinError
from pymc_stein.core import ess
from pymc_stein.core.control_variates import estimate, estimators
from pymc_stein.graphs.evaluate import batched
from pymc_stein.groups import chunked
from pymc_stein.pipeline.chunked import posterior as partitioned
from tests.support.helpers import get_groups, make_container, make_dataset

distributed = pytest.importorskip("distributed")
GAMMA_SHAPES = np.array([2.0, 3.0, 6.0])


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with distributed.LocalCluster(dashboard_address=None, **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        yield client


@pytest.fixture(params=["cluster", "threads"])
def scheduler(request):
    return request.getfixturevalue("client") if request.param == "cluster" else None


@pytest.fixture
def small_limits(monkeypatch):
    """Lower the limits so that 16,000 draws are too large to load and form four partitions."""
    monkeypatch.setattr(chunked, "MAX_EAGER_BYTES", 100_000)
    monkeypatch.setattr(chunked, "MAX_LOADABLE_BYTES", 200_000)
    monkeypatch.setattr(chunked, "PARTITION_BYTES", 100_000)
    monkeypatch.setattr(estimators, "MAX_FITTED_DRAWS", 4000)
    monkeypatch.setattr(partitioned, "MAX_SAMPLED_DRAWS", 4000)


@pytest.fixture
def gamma_model():
    with pm.Model() as model:
        pm.Gamma("rate", GAMMA_SHAPES, 1)
    return model


@pytest.fixture
def posterior(rng):
    return make_dataset({"rate": rng.gamma(GAMMA_SHAPES, size=(16_000, 3))})


def compute_log_rate(rate):
    return pm.math.log(rate)


def test_small_chunked_posterior_matches_in_memory(idata, model, scheduler, monkeypatch):
    monkeypatch.setattr(batched, "MIN_SECONDS_FOR_WORKERS", -1)
    monkeypatch.setattr(batched, "CHUNK_BYTES", 20_000)
    lazy = make_container(**{name: group.chunk() for name, group in get_groups(idata).items()})
    for function in (pymc_stein.compute_scores, lambda *arguments: pm.zvcv(*arguments).mean):
        xr.testing.assert_allclose(function(lazy, model), function(idata, model), rtol=1e-9)
    actual, expected = (get_groups(pm.stein_thin(source, model, 30)) for source in (lazy, idata))
    xr.testing.assert_equal(actual["sample_stats"], expected["sample_stats"])


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [{"chain": 1, "draw": 1500}, {"draw": 333, "rate_dim_0": 2}])
def test_scores_and_least_squares_are_independent_of_chunks(
    gamma_model, posterior, small_limits, scheduler, chunks
):
    in_memory = make_container(posterior=posterior)
    lazy = make_container(posterior=posterior.chunk(chunks))
    fn = {
        "log": compute_log_rate(gamma_model["rate"]),
        "high": lazy.posterior["rate"] > 4,
        "one": lambda: 1.5,
    }
    options = {"order": 2, "penalty": None, "var_names": "rate"}
    actual, expected = (pm.zvcv(source, gamma_model, fn, **options) for source in (lazy, in_memory))
    xr.testing.assert_allclose(actual.mean, expected.mean, rtol=1e-9)
    xr.testing.assert_allclose(actual.plain_mean, expected.plain_mean, rtol=1e-12)
    np.testing.assert_allclose(actual.mcse["log"], expected.mcse["log"], rtol=0.3)
    assert (
        lazy["zvcv"].attrs["posterior_fingerprint"]
        == in_memory["zvcv"].attrs["posterior_fingerprint"]
    )
    actual, expected = (
        pymc_stein.compute_scores(source, gamma_model) for source in (lazy, in_memory)
    )
    assert actual["score"].chunks
    assert bool(distributed.futures_of(actual["score"].data)) == (scheduler is not None)
    xr.testing.assert_allclose(actual, expected, rtol=1e-9)
    assert abs(pm.zvcv(lazy, var_names="rate").mean["rate"] - GAMMA_SHAPES).max() < 1e-9


@pytest.mark.slow
def test_defaults_drop_burn_in_and_match_exact_means(gamma_model, posterior, small_limits, client):
    posterior["rate"][:, :1200] *= 30
    lazy = make_container(posterior=posterior.chunk(draw=500))
    estimate = pm.zvcv(lazy, gamma_model, compute_log_rate)
    assert (
        abs(estimate.mean["fn"] - special.digamma(GAMMA_SHAPES)) < 4 * estimate.mcse["fn"]
    ).all()
    assert estimate.mcse["fn"].max() < 2e-3
    assert "4 × 4,000 draws" in str(estimate)
    plain_mean = np.log(posterior["rate"]).mean(["chain", "draw"])
    np.testing.assert_allclose(estimate.plain_mean["fn"], plain_mean)
    thinned = pm.stein_thin(lazy, gamma_model, 100).posterior
    np.testing.assert_allclose(thinned["rate"].mean(["chain", "draw"]), GAMMA_SHAPES, atol=0.03)
    source_labels = {
        dim: xr.DataArray(thinned[f"source_{dim}"].values) for dim in ("chain", "draw")
    }
    np.testing.assert_array_equal(posterior["rate"].sel(source_labels), thinned["rate"][0])
    assert pymc_stein.thinned(lazy).posterior["rate"].equals(thinned["rate"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"order": 2},
        {"penalty": "lasso", "control_vars": "rate"},
        {"method": "secf"},
        {"basis": lambda rate: pm.math.sin(rate)},
    ],
    ids=lambda options: "-".join(options) or "default",
)
def test_cross_fitted_estimates_match_in_memory(
    gamma_model, posterior, small_limits, client, monkeypatch, options
):
    monkeypatch.setattr(estimate, "QUANTITIES_PER_PASS", 5)
    monkeypatch.setattr(chunked, "SAMPLE_BYTES", 10**6)
    posterior["extra"] = posterior["rate"][..., 0].drop_vars("rate_dim_0", errors="ignore") ** 2
    fn = {"log": compute_log_rate, "high": posterior["rate"] > 4, "root": lambda extra: extra**0.25}
    actual, expected = (
        pm.zvcv(make_container(posterior=source), gamma_model, fn, **options)
        for source in (posterior.chunk(draw=700), posterior)
    )
    xr.testing.assert_allclose(actual.mean, expected.mean, rtol=1e-9)
    ratios = actual.summary()["mcse"] / expected.summary()["mcse"]
    assert ratios.median() == pytest.approx(1, abs=0.1)
    assert 0.8 < ratios.min() <= ratios.max() < 1.4


@pytest.mark.slow
def test_autocorrelation_longer_than_partition_keeps_accuracy(small_limits, rng):
    with pm.Model() as model:
        pm.Normal("x", shape=8)
    noise = rng.normal(size=(4, 44_000, 8)) * np.sqrt(1 - 0.995**2)
    x = signal.lfilter([1], [1, -0.995], noise, axis=1)[:, 4000:]
    lazy = make_container(posterior=make_dataset({"x": x.reshape(-1, 8)}).chunk())
    estimate = pm.zvcv(lazy, model, lambda x: pm.math.cos(x))
    assert (abs(estimate.mean["fn"] - np.exp(-0.5)) < 4 * estimate.mcse["fn"]).all()
    assert (estimate.mcse["fn"] < estimate.plain_mcse["fn"] / 3).all()
    plain_mcse = ess.compute_mcse(np.cos(x))
    np.testing.assert_allclose(estimate.plain_mcse["fn"], plain_mcse, rtol=0.3)
    thinned = pm.stein_thin(lazy, model, 200).posterior["x"]
    assert abs(thinned.mean(["chain", "draw"])).max() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"order": 1, "penalty": None}])
def test_heavy_tails_and_repeated_labels_are_supported(small_limits, rng, monkeypatch, options):
    monkeypatch.setattr(chunked, "PARTITION_BYTES", 10_000)
    with pm.Model() as model:
        pm.StudentT("x", nu=[1.3, 5])
    posterior = make_dataset({"x": rng.standard_t([1.3, 5], size=(16_000, 2))})
    posterior = posterior.assign_coords(draw=np.arange(4000) % 2000).chunk()
    lazy = make_container(posterior=posterior)
    estimate = pm.zvcv(lazy, model, posterior["x"] > 0, var_names="x", **options)
    assert list(np.isinf(estimate.mcse["x"])) == [True, False]
    assert (abs(estimate.mean["fn"] - 0.5) < 4 * estimate.mcse["fn"]).all()
    thinned = pm.stein_thin(lazy, model, 200).posterior["x"].values[0]
    np.testing.assert_allclose((thinned < 1).mean(axis=0), stats.t([1.3, 5]).cdf(1), atol=0.02)


@pytest.mark.slow
def test_stuck_chains_are_weighted_by_mass(small_limits, rng):
    with pm.Model() as model:
        pm.NormalMixture("x", w=[0.2, 0.8], mu=[-10, 10], sigma=1)
    x = rng.normal(size=(4, 4000)) + np.array([-10, -10, 10, 10])[:, None]
    lazy = make_container(posterior=make_dataset({"x": x.ravel()}).chunk())
    assert pm.zvcv(lazy, model).mean["x"] == pytest.approx(6, abs=0.2)
    assert (pm.stein_thin(lazy, model, 100).posterior["x"] < 0).sum() in (19, 20, 21)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0.04, 0.3])
def test_bias_absent_from_subsample_is_corrected(small_limits, rng, shift):
    with pm.Model() as model:
        pm.Normal("x")
    x = rng.normal(size=100_000) + shift
    if shift < 0.1:
        x.reshape(4, -1)[:, ::25] -= shift
    lazy = make_container(posterior=make_dataset({"x": x}).chunk())
    estimate = pm.zvcv(lazy, model, lambda x: pm.math.abs(x - 1))
    assert abs(estimate.mean["fn"] - stats.foldnorm(1).mean()) < estimate.mcse["fn"]
    assert "They were corrected" in str(estimate)
    assert abs(pm.stein_thin(lazy, model, 200).posterior["x"].mean()) < 0.01


@pytest.mark.slow
def test_thinning_matches_all_draws_instead_of_subsample(small_limits, rng):
    with pm.Model() as model:
        pm.Normal("x")
        pm.Bernoulli("flag", 0.3)
    flag = rng.random((4, 10_000)) < 0.3
    flag[:, ::10] = rng.random((4, 1000)) < 0.4
    lazy = make_dataset({"x": rng.normal(size=40_000), "flag": flag.ravel().astype(int)}).chunk()
    thinned = pm.stein_thin(make_container(posterior=lazy), model, 200).posterior
    assert thinned["flag"].mean() == pytest.approx(flag.mean(), abs=0.008)


def test_variable_without_score_in_one_partition_is_conditioned_in_all(
    small_limits, scheduler, rng
):
    with pm.Model() as model:
        pm.Normal("x")
        pm.Beta("p", 2, 2)
    posterior = make_dataset({"x": rng.normal(size=16_000), "p": rng.beta(2, 2, 16_000)})
    posterior["p"][2, 3001] = 1.0
    lazy = make_container(posterior=posterior.chunk())
    in_memory = make_container(posterior=posterior)
    xr.testing.assert_allclose(pm.zvcv(lazy, model).mean, pm.zvcv(in_memory, model).mean, rtol=1e-9)
    actual, expected = (
        pymc_stein.compute_scores(source, model)["score"] for source in (lazy, in_memory)
    )
    xr.testing.assert_allclose(actual, expected, rtol=1e-9)
    assert list(lazy["stein_scores"]["smooth"]) == [True, False]


@pytest.mark.slow
def test_worker_builds_custom_gradient_once(posterior, small_limits, client, monkeypatch):
    monkeypatch.setattr(chunked, "PARTITION_BYTES", 20_000)

    def install_spy():
        batched.optimize_graph = mock.Mock(side_effect=batched.optimize_graph)

    def remove_spy_and_count_calls():
        spy = batched.optimize_graph
        batched.optimize_graph = spy.side_effect
        return spy.call_count

    def logp(value):
        return (GAMMA_SHAPES - 1) * pm.math.log(value) - value

    with pm.Model() as model:
        pm.CustomDist("rate", logp=logp, shape=3, default_transform=pm.distributions.transforms.log)
    client.run(install_spy)
    try:
        scores = pymc_stein.compute_scores(make_container(posterior=posterior.chunk()), model)
    finally:
        call_counts = client.run(remove_spy_and_count_calls)
    np.testing.assert_allclose(scores["score"], GAMMA_SHAPES - posterior["rate"], atol=1e-12)
    assert max(call_counts.values()) == 1


@pytest.mark.slow
def test_tiled_ksd_matches_in_memory(gamma_model, posterior, small_limits, client):
    scale_idata = make_container(posterior=posterior.isel(draw=slice(100)))
    lazy = posterior.chunk(draw=900)
    actual, expected = (
        pymc_stein.ksd(make_container(posterior=source), gamma_model, scale_from=scale_idata)
        for source in (lazy, posterior)
    )
    assert actual == pytest.approx(expected, rel=1e-9)


@pytest.mark.slow
def test_thinning_reads_only_selected_draws_of_other_groups(gamma_model, posterior, small_limits):
    read_names = []

    def build_recorded_group(name):
        def record_read(block):
            if block.size:
                read_names.append(name)
            return block

        data = posterior["rate"].chunk(chain=1, draw=100).data
        return posterior.copy(data={"rate": data.map_blocks(record_read, meta=data._meta)})

    other_groups = {
        name: build_recorded_group(name) for name in ("log_likelihood", "posterior_predictive")
    }
    lazy = posterior.chunk().assign(twice=2 * build_recorded_group("Deterministic")["rate"])
    thinned = pm.stein_thin(make_container(posterior=lazy, **other_groups), gamma_model, 5)
    np.testing.assert_array_equal(thinned.posterior_predictive["rate"], thinned.posterior["rate"])
    assert set(read_names) == {"posterior_predictive", "Deterministic"}
    assert max(Counter(read_names).values()) <= 5


@pytest.mark.slow
def test_in_memory_methods_raise_before_loading(gamma_model, posterior, small_limits):
    def raise_on_load(block):
        raise AssertionError

    data = posterior["rate"].chunk().data
    lazy = make_container(
        posterior=posterior.copy(data={"rate": data.map_blocks(raise_on_load, meta=data._meta)})
    )
    for call in (
        lambda: pm.stein_thin(lazy, gamma_model, method="greedy"),
        lambda: pm.zvcv(lazy, gamma_model, weights=np.ones((4, 4000))),
        lambda: pymc_stein.stein_weights(lazy, gamma_model),
        lambda: pymc_stein.summary(lazy, gamma_model),
    ):
        with pytest.raises(SteinError, match="needs all the draws at once"):
            call()


@pytest.mark.slow
def test_different_model_is_detected_on_subsample(posterior, small_limits):
    logp = (GAMMA_SHAPES * np.log(posterior["rate"]) - posterior["rate"]).sum("rate_dim_0")
    lazy = make_container(
        posterior=posterior.chunk(), sample_stats=logp.to_dataset(name="lp").chunk()
    )
    with pm.Model(), pytest.raises(SteinError, match="not the one that the sampler stored"):
        pm.Gamma("rate", GAMMA_SHAPES, 1.1)
        pm.zvcv(lazy)


@pytest.mark.slow
def test_worker_exit_does_not_change_result(gamma_model, posterior, small_limits, client, tmp_path):
    lazy = make_container(posterior=posterior.chunk(draw=500))
    marker_path = str(tmp_path / "exited")

    caller_pid = os.getpid()

    def exit_worker_once(rate):
        if os.getpid() != caller_pid and not Path(marker_path).exists():
            Path(marker_path).touch()
            os._exit(1)
        return pm.math.log(rate)

    interrupted, repeated = (
        pm.zvcv(lazy, gamma_model, exit_worker_once).to_dataset() for _ in range(2)
    )
    assert Path(marker_path).exists()
    xr.testing.assert_identical(interrupted, repeated)
