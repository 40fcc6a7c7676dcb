"""Quantiles, HDIs and curves of marginals with gaps, point masses, lattices or several modes."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pymc_stein
from pymc_stein.core.control_variates.estimate import ControlVariates
from pymc_stein.core.control_variates.options import ZvcvOptions
from pymc_stein.core.draws import Draws
from pymc_stein.core.level_sets import CoordinateLevel, MarginalLevelMap
from pymc_stein.core.marginals.curves import estimate_curves
from pymc_stein.core.marginals.hdi import estimate_hdi
from pymc_stein.core.marginals.quantiles import estimate_quantiles
from pymc_stein.core.marginals.quantity_samples import ColumnEstimate, QuantitySamples
from pymc_stein.core.marginals.ties import Ties
from pymc_stein.core.stats.plain_mean import PlainMean, QuantityMetadata
from pymc_stein.pipeline.quantities import level_set_builder
from tests.support.generated_marginals import IRREGULAR, measure_errors
from tests.support.helpers import make_idata

LEVELS = np.array([0.03, 0.5, 0.501, 0.97])
TRANSFORMS = {
    "smooth": np.exp,
    "gap": lambda x: x + 5 * (x > 1.9),
    "point mass": lambda x: x - x.clip(-1.95, -1.8),
    "lattice": lambda x: 0.07 * np.floor(x / 0.07),
    "event": lambda x: 1.0 * (x > 1.91),
}
SEEDS = st.integers(0, 10**6)


def build_quantity_samples(seed, transform):
    """Build QuantitySamples for an increasing ``transform`` of 4,000 standard normal draws."""
    x = np.random.default_rng(seed).normal(size=(4, 1000, 1))
    draws = Draws.from_arrays(x, -x, None, None)
    control_variates = ControlVariates(draws, ZvcvOptions.from_arguments(), np.ones(1, bool))

    def estimate_means(values, metadata):
        fit = control_variates(values, metadata)
        return ColumnEstimate(
            fit.mean, fit.mcse, partial(PlainMean.from_values, values, metadata, draws)
        )

    values = transform(x)
    level_map = MarginalLevelMap(CoordinateLevel(0, 1.0), values.ravel(), x.reshape(-1, 1), False)
    metadata = QuantityMetadata.from_events(np.zeros(1, bool))
    return QuantitySamples(values, metadata, [level_map], np.arange(x.size), estimate_means)


@pytest.mark.parametrize("kind", TRANSFORMS)
@settings(max_examples=8)
@given(SEEDS)
def test_quantiles_cover_and_lie_in_support(kind, seed):
    samples = build_quantity_samples(seed, TRANSFORMS[kind])
    values, mcse = estimate_quantiles(samples, LEVELS)[:, 0]
    assert (np.abs(values - TRANSFORMS[kind](special.ndtri(LEVELS))) <= 4 * mcse + 1e-12).all()
    assert (np.diff(values) >= 0).all()
    if kind in ("lattice", "event"):
        assert np.isin(values, samples.values).all()
    if kind == "gap":
        assert not 1.9 < values[-1] < 6.9


@pytest.mark.parametrize("kind", TRANSFORMS)
@pytest.mark.parametrize("scale", [1e-90, 1e90])
def test_quantiles_hdis_and_cdfs_are_scale_equivariant(kind, scale):
    unscaled = build_quantity_samples(1, TRANSFORMS[kind])
    scaled = build_quantity_samples(1, lambda x: scale * TRANSFORMS[kind](x))
    for estimator in (
        partial(estimate_quantiles, levels=LEVELS),
        partial(estimate_hdi, probability=0.9),
    ):
        np.testing.assert_allclose(estimator(scaled) / scale, estimator(unscaled), rtol=1e-4)
    actual, expected = (
        estimate_curves(samples, np.array([0]), True) for samples in (scaled, unscaled)
    )
    np.testing.assert_allclose(actual[1] / scale, expected[1], atol=1e-9)
    np.testing.assert_allclose(actual[2:], expected[2:], atol=1e-6)


@settings(max_examples=10)
@given(SEEDS)
def test_hdi_covers_next_to_minor_mode(seed):
    points = np.linspace(-8, 18, 20_000)
    cdf = 0.95 * special.ndtr(points) + 0.05 * special.ndtr(points - 10)
    samples = build_quantity_samples(seed, lambda x: np.interp(special.ndtr(x), cdf, points))
    bounds, mcse = estimate_hdi(samples, 0.94)[:, 0]
    expected = special.ndtri((1 + 0.94 / 0.95) / 2) * np.array([-1, 1])
    assert (np.abs(bounds - expected) <= 4 * mcse).all()


@settings(max_examples=5)
@given(SEEDS)
def test_lattice_curves_cover_with_edges_between_points(seed):
    samples = build_quantity_samples(seed, lambda x: 0.3 * np.floor(x / 0.3))
    table = estimate_curves(samples, np.array([0]), False)[..., 0]
    left, right, density, mcse, _ = table[:, ~np.isnan(table[0])]
    np.testing.assert_allclose(right / 0.3 % 1, 0.5)
    expected = (special.ndtr(right + 0.15) - special.ndtr(left + 0.15)) / 0.3
    assert (np.abs(density - expected) <= 4 * mcse).all()


def test_quantile_outside_order_statistic_interval_falls_back_to_plain():
    samples = build_quantity_samples(0, lambda x: x)

    def estimate_with_bias(values, metadata):
        unbiased = samples.estimate_means(values, metadata)
        return unbiased._replace(value=unbiased.value + 0.1)

    value, mcse = estimate_quantiles(
        replace(samples, estimate_means=estimate_with_bias), np.array([0.5])
    ).ravel()
    assert value == pytest.approx(np.median(samples.values), abs=0.005)
    assert abs(value) < 2 * mcse


def test_ties_from_rejections_and_float32_are_not_point_masses(rng):
    repeated = rng.normal(size=2000).repeat(rng.geometric(0.3, 2000))[:4000]
    rounded = rng.normal(10, 0.1, 4000).astype(np.float32).astype(float)
    for draws, multiplicity in ((repeated, 2 / 0.3 - 1), (rounded, 1)):
        ties = Ties.from_draws(draws.reshape(4, -1), np.sort(draws))
        assert not ties.has_point_mass(-np.inf, np.inf)
        assert ties.multiplicity == pytest.approx(multiplicity, rel=0.2)


def test_summary_keeps_variance_reduction_at_extreme_scales(rng):
    with pm.Model() as model:
        total = pm.Gamma("x", [3, 5], 1).sum()
    scales = np.array([1, 1e-90, 1e90])
    idata = make_idata({"x": rng.gamma([3, 5], size=(4000, 2))})
    table = pymc_stein.summary(idata, model, total * scales)
    mcse = table["mcse_median"] / scales
    assert (np.abs(table["median"] / scales - stats.gamma(8).median()) < 4 * mcse).all()
    assert (mcse < 0.005).all()


def test_summary_logs_failed_gradient_and_continues(rng, monkeypatch, caplog):
    def raise_error(*_):
        raise NotImplementedError("no gradient")

    monkeypatch.setattr(level_set_builder, "QuantityGradients", raise_error)
    with pm.Model() as model:
        total = pm.Gamma("x", [3, 5], 1).sum()
    with caplog.at_level(logging.DEBUG, "pymc.stein"):
        row = pymc_stein.summary(make_idata({"x": rng.gamma([3, 5], size=(400, 2))}), model, total)
    assert "no gradient" in caplog.text
    assert (np.abs(row["median"] - stats.gamma(8).median()) < 4 * row["mcse_median"]).all()


@pytest.mark.slow
def test_summary_covers_generated_irregular_marginals(rng):
    errors = pd.concat(
        measure_errors(build, rng, 10, 1000).assign(kind=kind) for kind, build in IRREGULAR.items()
    )
    assert (errors["error"] > 4 * errors["mcse"] + 1e-9).mean() < 0.005
    assert errors["error"].median() < errors["plain_error"].median()
    assert errors["is_drawn"][errors["kind"].isin(["lattice", "count"])].all()
