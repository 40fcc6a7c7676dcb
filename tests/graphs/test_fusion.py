"""Fused loops match NumPy and SciPy."""

import gc
import weakref

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.compile.mode import Mode

import pymc_stein
from pymc_stein.graphs.evaluate import batched
from pymc_stein.graphs.evaluate.batched import BatchedFunction
from pymc_stein.graphs.inspect import get_op_name
from pymc_stein.graphs.simd.fusion import BOOLEAN_OPS, FLOAT_OPS, fuse_program
from pymc_stein.graphs.simd.loop_compiler import VectorLoop
from tests.support.helpers import make_idata

EDGE_VALUES = [
    0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    1,
    -1,
    5e-324,
    1e-310,
    709.7,
    710,
    -745,
    -746,
    1.7e308,
]
UNARY_OPS = "exp log log1p sigmoid softplus erf erfc erfcx sqrt sqr neg abs reciprocal isnan isinf"
BINARY_OPS = "add sub mul true_div maximum minimum lt le gt ge eq neq"
EXPRESSIONS = {
    **{name: lambda a, _, name=name: getattr(pt, name)(a) for name in UNARY_OPS.split()},
    **{name: getattr(pt, name) for name in BINARY_OPS.split()},
    "logic": lambda a, b: ~(a > b) & (a < 1) | (b > 2),
    "selection": lambda a, b: pt.switch(a, pt.clip(a, b, 1), (a > b).astype("float64")),
}


def evaluate_unfused_and_fused(inputs, outputs, *values):
    """Evaluate ``outputs`` without and with fusion. Return both results, then both step lists."""
    function = BatchedFunction(inputs, outputs, rewrite="never")
    expected = function(*values)
    unfused = function.evaluator
    function.evaluator = fuse_program(unfused, 1)
    return expected, function(*values), unfused.steps, function.evaluator.steps


def test_fused_ops_match_numpy_at_any_magnitude(rng):
    magnitudes = np.exp(np.r_[rng.uniform(-8, 5, 20_000), rng.uniform(-745, 709, 5000)])
    a_values = np.r_[
        magnitudes * rng.choice([-1, 1], len(magnitudes)), np.repeat(EDGE_VALUES, len(EDGE_VALUES))
    ]
    b_values = np.r_[
        rng.permutation(a_values[: len(magnitudes)]), np.tile(EDGE_VALUES, len(EDGE_VALUES))
    ]
    a, b = pt.dvectors("a", "b")
    graphs = [build_graph(a, b) for build_graph in EXPRESSIONS.values()]
    expected, actual, steps, loops = evaluate_unfused_and_fused(
        [a, b], graphs, a_values[None], b_values[None]
    )
    assert len(loops) == 1
    assert {get_op_name(step.node.op.scalar_op) for step in steps} == {*FLOAT_OPS, *BOOLEAN_OPS}
    for name, fused, unfused in zip(EXPRESSIONS, actual, expected, strict=True):
        np.testing.assert_allclose(fused, unfused, 2e-14, 1e-307, err_msg=name, strict=True)


@settings(max_examples=20)
@given(st.lists(st.sampled_from([1, 2, 3, 8, 11, 37]), max_size=2), st.integers(1, 9), st.data())
def test_fused_loops_support_any_broadcast_and_layout(lengths, draw_count, data):
    shape = data.draw(st.permutations([*lengths, data.draw(st.integers(8, 40))]))
    broadcast_shape = [data.draw(st.sampled_from([1, length])) for length in shape]
    rng = np.random.default_rng(0)
    a = pt.tensor(shape=shape)
    b = pt.tensor(shape=broadcast_shape)
    counts = rng.integers(5, size=shape[-1])
    mask = rng.random(broadcast_shape) < 0.5
    inner = pt.switch(mask, pt.exp(a[::-1] * b), counts - a)
    ratio = inner / pt.exp(inner.T).sum(axis=0).T[..., None]
    graphs = [ratio, (ratio > b)[None], pt.sigmoid(ratio.squeeze()) * 2, inner.max(axis=0)]
    values = (
        rng.normal(size=(draw_count, *shape)),
        rng.normal(size=(draw_count, *broadcast_shape)) / 4,
    )
    expected, actual, steps, loops = evaluate_unfused_and_fused([a, b], graphs, *values)
    assert len(loops) < len(steps)
    for fused, unfused in zip(actual, expected, strict=True):
        np.testing.assert_allclose(fused, unfused, 1e-11, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ordered probit", "mixture"])
def test_fused_scores_match_pymc(rng, monkeypatch, kind):
    monkeypatch.setattr(batched, "MIN_ELEMENTS_FOR_FUSION", 1)
    with pm.Model() as model:
        steps = pm.Normal("steps", shape=3)
        if kind == "mixture":
            pm.NormalMixture("y", [0.2, 0.3, 0.5], steps, 1, observed=rng.normal(size=50))
        else:
            eta = steps[0] * rng.normal(size=50)
            cutpoints = pt.exp(steps).cumsum() - 2
            pm.OrderedProbit(
                "y", eta, cutpoints, compute_p=False, observed=rng.integers(4, size=50)
            )
    draws = rng.normal(scale=0.3, size=(20, 3))
    scores = pymc_stein.compute_scores(make_idata({"steps": draws}, chains=1), model)
    with pytensor.config.change_flags(cxx=""):
        reference = model.compile_fn([model.logp(), model.dlogp()], mode=Mode("py", None))
    logp, score = zip(*(reference({"steps": draw}) for draw in draws), strict=True)
    np.testing.assert_allclose(scores["logp"][0], logp, 1e-10)
    np.testing.assert_allclose(scores["score"][0], score, 1e-8)


@pytest.mark.slow
def test_loops_in_a_reference_cycle_are_collected():
    """The garbage collector finalizes the objects of a cycle in any order, including LLVM's."""
    for _ in range(5):
        loop = VectorLoop(lambda inputs: [inputs[0] + 1], ["float64"])
        loop.self_reference = loop
        assert loop([np.zeros((1, 8))], (1, 8))[0].sum() == 8
        assert loop([np.zeros((0, 8))], (0, 8))[0].shape == (0, 8)
        reference = weakref.ref(loop)
        del loop
        gc.collect()
        assert reference() is None
