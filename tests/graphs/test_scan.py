"""A scan runs on all draws in one batch, and matches PyTensor at each draw."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pytensor.compile.mode import Mode
from pytensor.scan.utils import until

import pymc_stein
from pymc_stein.graphs.evaluate.batched import BatchedFunction
from pymc_stein.graphs.evaluate.numpy_program import NumpyProgram
from pymc_stein.model.smoothness import REASON_DISCONTINUITY
from tests.support.helpers import make_idata


def build_scan(*arguments, **options):
    return pytensor.scan(*arguments, **options, return_updates=False)


def assert_matches_pytensor(v, graphs, x):
    """Assert that the batched outputs match PyTensor's at each draw; return the evaluator."""
    with pytensor.config.change_flags(cxx=""):
        reference = pytensor.function([v], graphs, mode=Mode("py", None))
        expected_values = list(map(np.array, zip(*map(reference, x), strict=True)))
    for rewrite in ("never", "always"):
        function = BatchedFunction([v], graphs, rewrite=rewrite)
        for actual, expected in zip(function(x), expected_values, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12, strict=True)
    return function.evaluator


@pytest.mark.slow
@settings(max_examples=5)
@given(st.sets(st.integers(-3, -1), min_size=1), st.integers(1, 6), st.booleans(), st.booleans())
@example({-3, -1}, 5, False, True)
def test_scan_values_and_gradients_match_for_any_lags(lags, step_count, go_backwards, last_only):
    rng = np.random.default_rng(0)
    v = pt.vector(shape=(4,))
    lags = sorted(lags)
    data = pytensor.shared(rng.normal(size=step_count + 1))
    matrix = rng.normal(size=(2, 2))

    def compute_step(previous_data, current_data, coefficient, *rest):
        *lagged_values, state, rate = rest
        level = pt.tanh(
            rate * sum(k * value for k, value in enumerate(lagged_values, 1))
            + current_data * coefficient
        )
        return (
            level,
            pt.sin(pt.dot(matrix, state) + level * previous_data),
            state.sum() * previous_data,
        )

    initial_state = v[0] if lags == [-1] else {"initial": v[: -lags[0]], "taps": lags}
    sequences = [{"input": data, "taps": [-1, 0]}, v[1] * np.arange(step_count)]
    traces = build_scan(
        compute_step, sequences, [initial_state, v[2:], None], v[3], go_backwards=go_backwards
    )
    traces = [trace[-1] for trace in traces] if last_only else traces
    total = sum((trace**2).sum() for trace in traces)
    evaluator = assert_matches_pytensor(v, [*traces, pt.grad(total, v)], rng.normal(size=(7, 4)))
    assert isinstance(evaluator, NumpyProgram)


def test_nested_scan_matches_pytensor(rng):
    v = pt.vector(shape=(2,))

    def build_inner_scan(state, rate):
        return build_scan(lambda x, rate: pt.cos(rate * x), None, state, rate, n_steps=3)[-1]

    total = build_scan(build_inner_scan, None, v[0], v[1], n_steps=4).sum()
    evaluator = assert_matches_pytensor(v, [total, pt.grad(total, v)], rng.normal(size=(5, 2)))
    assert isinstance(evaluator, NumpyProgram)


def test_scan_with_draw_dependent_length_is_compiled(rng):
    v = pt.dscalar()
    doubled = build_scan(lambda x: (2 * x, until(x > 10)), None, v, n_steps=50)
    evaluator = assert_matches_pytensor(v, [doubled[-1]], rng.uniform(0.1, 5, 6))
    assert not isinstance(evaluator, NumpyProgram)


@pytest.mark.parametrize(("jump", "reason"), [(0.0, ""), (1.0, REASON_DISCONTINUITY)])
def test_scan_jump_is_detected_and_kink_is_not(rng, jump, reason):
    with pm.Model() as model:
        x = pm.Normal("x")
        path = build_scan(
            lambda y, x: y / 2 + pt.switch(x > 0, x + jump, 0), None, 0 * x, x, n_steps=3
        )
        pm.Potential("path", -path.sum() / 4)
    scores = pymc_stein.compute_scores(make_idata({"x": rng.normal(size=200)}), model)
    assert list(scores["reason"].values) == [reason]
