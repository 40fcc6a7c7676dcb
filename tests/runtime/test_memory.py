"""Views match the arrays that they replace, and the public functions bound their peak memory."""

import tracemalloc
from functools import partial

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pymc_stein import core
from pymc_stein.core.control_variates import features, per_quantity
from pymc_stein.runtime.columns import ColumnsView
from pymc_stein.runtime.slicing import FlatView
from tests.support.helpers import make_idata


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.data())
def test_columns_view_matches_concatenated_array(widths, data):
    rng = np.random.default_rng(0)
    parts = [rng.integers(9, size=(3, 6, width)) for width in (*widths, 1)]
    expected = np.concatenate(parts, axis=-1)[np.array([0, 2]), 1:][:, 2:]
    view = ColumnsView(parts)[np.array([0, 2]), 1:][:, 2:]
    start = data.draw(st.integers(0, sum(widths)))
    batch = slice(start, start + data.draw(st.integers(1, 30)))
    assert view.shape == expected.shape
    np.testing.assert_array_equal(view[..., batch], expected[..., batch])


@given(st.integers(1, 3), st.integers(0, 4), st.booleans(), st.data())
def test_flat_view_matches_reshaped_array(chain_count, start, has_subset, data):
    array = np.arange(chain_count * 6 * 4).reshape(chain_count, 6, 4)[:, start:, 1:]
    expected = array.reshape(-1, 3)
    subset = np.arange(0, len(expected), 2) if has_subset else None
    expected = expected[subset] if has_subset else expected
    row_slice = slice(
        *data.draw(st.tuples(st.integers(0, 9), st.integers(0, 20), st.integers(1, 3)))
    )
    for index in (row_slice, np.arange(len(expected))[row_slice]):
        np.testing.assert_array_equal(FlatView(array, subset)[index], expected[index])


def measure_peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.slow
@pytest.mark.parametrize("function", [partial(core.thin, draws=20), partial(core.zvcv, order=1)])
def test_burn_in_and_discrete_variable_do_not_copy_draws(rng, function, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    x = rng.normal(size=(4, 100_000, 50))
    x[:, :5] += 30
    arguments = (x[..., 0], x, -x) if function.func is core.zvcv else (x, -x)
    assert (
        measure_peak_bytes(partial(function, *arguments, smooth=np.arange(50) > 0)) < 1.5 * x.nbytes
    )


@pytest.mark.slow
@pytest.mark.parametrize("function", [pm.stein_thin, pm.zvcv])
def test_deterministics_are_not_copied(rng, function, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    with pm.Model() as model:
        pm.Normal("x")
    x = rng.normal(size=4000)
    idata = make_idata({"x": x, "wide": np.outer(x, np.arange(5000))})
    function(make_idata({"x": x}), model)
    peak = measure_peak_bytes(partial(function, idata, model, extend_inferencedata=False))
    assert peak < 0.75 * idata.posterior["wide"].nbytes


@pytest.mark.slow
@pytest.mark.parametrize("function", [pm.stein_thin, pm.zvcv])
def test_wide_posterior_with_burn_in_uses_under_four_copies(rng, function, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    with pm.Model() as model:
        pm.Normal("x", shape=4000)
    x = rng.normal(size=(4000, 4000))
    x[:2, 0] += 30
    pm.stein_thin(make_idata({"x": x[:400]}), model, 10)
    idata = make_idata({"x": x})
    options = {"draws": 10} if function is pm.stein_thin else {}
    assert measure_peak_bytes(partial(function, idata, model, **options)) < 4 * x.nbytes


def test_uncached_coordinates_give_same_estimates(rng, monkeypatch):
    x = np.log(rng.gamma(np.linspace(0.3, 5, 40), size=(2, 300, 40)))
    values = np.dstack([np.exp(x[..., :3]), -x[..., 3:5], x[..., 5] + x[..., 6] / 9, x[..., 7] > 0])
    run_zvcv = partial(core.zvcv, values, x, np.linspace(0.3, 5, 40) - np.exp(x))
    cached = run_zvcv()
    for module in (features, per_quantity):
        monkeypatch.setattr(module, "MAX_CACHED_DIM", 10)
    np.testing.assert_allclose(run_zvcv().mean, cached.mean, rtol=1e-9)
