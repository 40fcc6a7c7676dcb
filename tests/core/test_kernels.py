"""Built-in and custom base kernels, and their validation."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pymc_stein import SteinError, core, symbolic
from pymc_stein.core.kernel.base_kernel import resolve_kernel
from pymc_stein.core.kernel.preconditioner import build_kernel_space
from pymc_stein.core.kernel.stein_kernel import create_stein_kernel
from tests.support.helpers import sample_log_gamma


def custom_kernel(r):
    return (1 + r) ** -0.25 + pt.exp(-r / 3)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["gaussian", "rq", "matern", custom_kernel])
def test_compiled_ksd_matches_symbolic_graph(rng, kernel):
    x, score = sample_log_gamma(rng, (300, 5))
    profile = kernel if callable(kernel) else getattr(symbolic, kernel)
    graph = symbolic.ksd(x, score, kernel=profile, precision=np.eye(5) / 4)
    expected = graph.eval(mode="FAST_COMPILE")
    assert core.ksd(x, score, kernel=kernel, preconditioner=2) == pytest.approx(expected, rel=1e-9)


@pytest.mark.slow
def test_second_order_kernel_matches_operator_on_both_arguments(rng):
    x, score = sample_log_gamma(rng, (3, 2))
    a, b = pt.dvectors("a", "b")
    inner = symbolic.stein_operator(symbolic.imq(((a - b) ** 2).sum()), b, score[1])
    expected = symbolic.stein_operator(inner, a, score[0]).eval(
        {a: x[0], b: x[1]}, mode="FAST_COMPILE"
    )
    rows = create_stein_kernel(
        build_kernel_space(x, score, 1.0), resolve_kernel("imq", 2)
    ).compute_rows(np.arange(3))
    assert rows[0, 1] == pytest.approx(expected) == rows[1, 0]


def test_kernel_digest_tracks_closure_and_shared_values():
    power = 0.25
    shared = pytensor.shared(1.0)

    def kernel(r):
        return (shared + r) ** -power

    first_digest = resolve_kernel(kernel).digest
    assert (
        resolve_kernel(lambda squared_distance: (1.0 + squared_distance) ** -0.25).digest
        == first_digest
    )
    shared.set_value(1 + 1e-12)
    second_digest = resolve_kernel(kernel).digest
    power = 0.5
    assert len({first_digest, second_digest, resolve_kernel(kernel).digest}) == 3


@pytest.mark.slow
def test_custom_kernel_with_square_root_is_finite_at_zero(rng):
    x, score = sample_log_gamma(rng, (200, 2))
    custom_ksd = core.ksd(x, score, kernel=lambda r: (1 + pt.sqrt(3 * r)) * pt.exp(-pt.sqrt(3 * r)))
    assert 0.2 < custom_ksd / core.ksd(x, score, kernel="matern") < 5


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("cubic", "unknown"),
        (lambda r: pt.exp(-pt.sqrt(r)), "not smooth enough"),
        (lambda r: 1 + r, "not positive definite"),
        (lambda r: pt.exp(-r - r**2), "not positive definite"),
        (lambda r: pt.stack([r, r]), "not an elementwise"),
        (lambda r: pt.exp(-r * pt.dscalar()), "not an elementwise"),
        (lambda r: 1 if r < 1 else 0, "failed on a symbolic"),
    ],
)
def test_invalid_kernels_are_rejected(rng, kernel, message):
    with pytest.raises(SteinError, match=message):
        core.thin(*sample_log_gamma(rng, (50, 2)), 5, kernel=kernel)
