"""Random graphs, composed of expressions that cover every supported Op and many others.

An expression maps a 3 × 4 matrix ``m``, an integer ``k`` from 0 to 2, and ``rng`` to a tensor.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor import sparse
from pytensor.gradient import disconnected_grad, zero_grad
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.tensor.math import ProdWithoutZeros
from pytensor.tensor.signal import convolve1d
from scipy.sparse import csr_matrix

ROW_COUNT = 3
COLUMN_COUNT = 4
REPEATED_INDICES = np.array([0, 2, 2, -1, 0])
SPARSE_MATRIX = csr_matrix([[1.5, 0, 0], [0, 0, -2], [0, 0, 0], [3, 1, 0], [0, 0.5, 0]])


def to_unit_interval(m):
    """Map each element into the interval (0.1, 0.9)."""
    return 0.1 + 0.8 * pt.sigmoid(m)


def build_spd(m):
    """Build a 3 × 3 positive definite matrix."""
    return m @ m.T + np.eye(ROW_COUNT)


def build_spd_batch(m):
    """Build a batch of two 3 × 3 positive definite matrices."""
    return pt.stack([build_spd(m), build_spd(m[::-1] + 1)])


def sample_axis(rng):
    return int(rng.integers(-2, 2))


def sample_axes(rng):
    return [None, 0, 1, -1, (0, 1)][rng.integers(5)]


def sample_boolean(rng):
    return bool(rng.integers(2))


def apply_vectorized(function, signature, *inputs):
    return pt.vectorize(function, signature=signature)(*inputs)


UNIT_INTERVAL_OPS = """neg reciprocal sqr sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan
arcsin arccos arctan sinh cosh tanh arcsinh arctanh erf erfc erfcx erfinv erfcinv gamma gammaln psi
tri_gamma i0 i1 softplus identity""".split()  # noqa: SIM905
REAL_LINE_OPS = "abs sign floor ceil trunc round isnan isinf".split()  # noqa: SIM905
BINARY_OPS = "lt gt le ge eq neq sub true_div maximum minimum int_div mod arctan2 owens_t".split()  # noqa: SIM905

SUPPORTED_EXPRESSIONS = [
    *(
        lambda m, k, rng, name=name: getattr(pt, name)(to_unit_interval(m))
        for name in UNIT_INTERVAL_OPS
    ),
    *(lambda m, k, rng, name=name: getattr(pt, name)(3 * m) * m for name in REAL_LINE_OPS),
    *(
        lambda m, k, rng, name=name: getattr(pt, name)(m, m[k] ** 2 + 0.3) * m
        for name in BINARY_OPS
    ),
    lambda m, k, rng: ((m > 0) & (m < 1) | ~(m > -1) ^ (k > 0)) * m + (m > 0) + (m > 1),
    lambda m, k, rng: (
        pt.arccosh(1 + to_unit_interval(m))
        + pt.log1mexp(-to_unit_interval(m))
        + to_unit_interval(m) ** m
        + m**5
    ),
    lambda m, k, rng: pt.switch(m > 0, m, k) + m.astype("int64") + pt.second(m, m[0]),
    lambda m, k, rng: pt.clip(m, m[0], m[1]),
    lambda m, k, rng: (
        pt.gammainc(2.5, to_unit_interval(m)) * pt.gammaincc(1.5, to_unit_interval(m))
    ),
    lambda m, k, rng: (
        pt.betainc(2.0, 3.0, to_unit_interval(m)) + pt.hyp2f1(0.5, 1.0, 2.0, to_unit_interval(m))
    ),
    lambda m, k, rng: pt.ive(1.5, to_unit_interval(m)) + pt.kve(0.5, to_unit_interval(m)),
    lambda m, k, rng: pm.logp(pm.Rice.dist(to_unit_interval(m), 1.0), 0.3),
    lambda m, k, rng: pm.logp(
        pm.Interpolated.dist(np.arange(3.0), np.arange(1, 4.0)), to_unit_interval(m)
    ),
    lambda m, k, rng: m.sum(sample_axes(rng)) + (m > 0).sum() + m[:0].sum(),
    lambda m, k, rng: m.prod(sample_axes(rng)),
    lambda m, k, rng: ProdWithoutZeros(axis=1)(disconnected_grad(m * (m > 0.3))),
    lambda m, k, rng: m.max(sample_axes(rng)),
    lambda m, k, rng: pt.math.Min(axis=0)(disconnected_grad(m)) + m.min(),
    lambda m, k, rng: (m > -1).all(sample_axes(rng)) + (m > 1).any() * m.mean(),
    lambda m, k, rng: m.argmax(sample_axes(rng)),
    lambda m, k, rng: m.cumsum(sample_axis(rng)) + to_unit_interval(m).cumprod(sample_axis(rng)),
    lambda m, k, rng: pt.sort(m, sample_axis(rng)),
    lambda m, k, rng: pt.argsort(m, sample_axis(rng)),
    lambda m, k, rng: pt.special.softmax(m, sample_axis(rng)),
    lambda m, k, rng: pt.special.log_softmax(m, sample_axis(rng)) + pt.logsumexp(m),
    lambda m, k, rng: (m.T[:, None] * m[0, 0] * m[1, 1:]).sum(-1) + (m * m[::-1]).sum(-1).sum(),
    lambda m, k, rng: m.reshape((2, -1, 3)),
    lambda m, k, rng: pt.broadcast_to(m[0], (2, 3, 4)),
    lambda m, k, rng: pt.stack([m[0, 0], k, 2.0]),
    lambda m, k, rng: pt.concatenate([m, np.ones((3, 4)), m * k], sample_axis(rng)),
    lambda m, k, rng: pt.split(m, [1, 3], n_splits=2, axis=1)[int(rng.integers(2))],
    lambda m, k, rng: m.diagonal(int(rng.integers(-1, 2)), *rng.permutation(2)),
    lambda m, k, rng: pt.diag(m[0]) + pt.fill_diagonal(m.T @ m, m[1, 1]),
    lambda m, k, rng: pt.specify_shape(m[pt.arange(m.shape[0])][: pytensor.shared(2)], (2, 4)),
    lambda m, k, rng: convolve1d(m, m[0, :2], mode=str(rng.choice(["full", "valid"]))),
    lambda m, k, rng: m[::-1, 1:] + m[1, :3],
    lambda m, k, rng: m[k] * m[:, k].sum() + m[k, k],
    lambda m, k, rng: m[REPEATED_INDICES] + m[:, REPEATED_INDICES].sum(),
    lambda m, k, rng: m[REPEATED_INDICES, REPEATED_INDICES[:, None]],
    lambda m, k, rng: m[np.array([True, False, True])],
    lambda m, k, rng: m[(m[:, 0] > 0).astype(int), k],
    lambda m, k, rng: m[None, :, pt.stack([k, 0, k])],
    lambda m, k, rng: pt.as_tensor(rng.normal(size=(3, 2)))[pt.stack([k, 1])],
    lambda m, k, rng: m[1:, ::2].set(m[0, :2]) + m[0].inc(k),
    lambda m, k, rng: m[k].set(m[0]) + m[:, k].inc(1.0),
    lambda m, k, rng: pt.inc_subtensor(
        m[REPEATED_INDICES], m[0], ignore_duplicates=sample_boolean(rng)
    ),
    lambda m, k, rng: pt.inc_subtensor(m[:, REPEATED_INDICES], 1.0, ignore_duplicates=True),
    lambda m, k, rng: (
        m[np.array([2, 0]), 1:].set(m[1, 1]) + pt.zeros((3, 4))[pt.stack([k, k])].inc(m[0])
    ),
    lambda m, k, rng: Assert("a")(m, k < 5) + CheckAndRaise(ValueError)(m, m.sum() < 1e9),
    lambda m, k, rng: check_parameters(m, m < 1e9, can_be_replaced_by_ninf=False),
    lambda m, k, rng: zero_grad(m) * pytensor.compile.ops.view_op(m),
    lambda m, k, rng: pt.tensor_from_scalar(pt.scalar_from_tensor(m[0, 0])),
    lambda m, k, rng: (
        rng.normal(size=(5, 3)) @ (m / to_unit_interval(m[0, 0])) @ rng.normal(size=4)
    ),
    lambda m, k, rng: build_spd_batch(m) @ m + pt.outer(m[:, 0], m[0]),
    lambda m, k, rng: pt.einsum("ij,kj->ik", m, m),
    lambda m, k, rng: pt.linalg.cholesky(build_spd_batch(m), lower=sample_boolean(rng)),
    lambda m, k, rng: pt.linalg.solve_triangular(
        build_spd(m), m.T, lower=sample_boolean(rng), b_ndim=1
    ),
    lambda m, k, rng: pt.linalg.solve_triangular(
        build_spd_batch(m), m, unit_diagonal=sample_boolean(rng)
    ),
    lambda m, k, rng: pt.linalg.solve_triangular(np.tri(3) + 1, m, lower=sample_boolean(rng)),
    lambda m, k, rng: pt.linalg.solve(build_spd_batch(m), m),
    lambda m, k, rng: disconnected_grad(pt.linalg.cho_solve((build_spd(m), True), m)),
    lambda m, k, rng: pt.linalg.inv(build_spd(m)) + pt.linalg.det(build_spd_batch(m)).sum(),
    lambda m, k, rng: pt.log(pt.linalg.det(build_spd(m))),
    lambda m, k, rng: pm.math.expand_packed_triangular(3, m.ravel()[:6]),
    lambda m, k, rng: pt.linalg.block_diag(m, np.eye(2), build_spd_batch(m)),
    lambda m, k, rng: m[m > 0].set(2.0) + m[m < 1].inc(disconnected_grad(m[0, 0])),
    lambda m, k, rng: apply_vectorized(lambda v, i: v[i], "(n),()->()", m, pt.stack([k, 0, 1])),
    lambda m, k, rng: apply_vectorized(lambda v: pt.diag(v[1:].cumsum()), "(n)->(p,p)", m),
    lambda m, k, rng: sparse.dot(SPARSE_MATRIX, m) + sparse.structured_dot(SPARSE_MATRIX, m**2),
    lambda m, k, rng: (m > 0).cumsum(sample_axis(rng)) * m,
    lambda m, k, rng: m - pt.unique(pytensor.shared(rng.normal(size=9)))[4],
    lambda m, k, rng: (
        pt.linalg.solve(build_spd_batch(pytensor.shared(rng.normal(size=(3, 4)))), np.eye(3)) @ m
    ),
]

UNSUPPORTED_EXPRESSIONS = [
    lambda m, k, rng: m[m > 0].sum(),
    lambda m, k, rng: sparse.dot(sparse.csr_from_dense(m), m.T),
    lambda m, k, rng: m[:k].sum() + m[k:].set(0.5),
    lambda m, k, rng: pt.unique(pt.round(disconnected_grad(m))).size * m,
    lambda m, k, rng: pt.split(m[0], pt.stack([k, 4 - k]), n_splits=2)[0].sum(),
    lambda m, k, rng: pt.arange(k + 1).sum() * m + pt.ones(k).sum(),
    lambda m, k, rng: pt.median(m[0]) + pytensor.ifelse(m[0, 0] > 0, m**2, -m),
    lambda m, k, rng: pt.gammainc(1 + to_unit_interval(m[0]), to_unit_interval(m[1])),
    lambda m, k, rng: pt.linalg.eigh(build_spd(m))[0],
    lambda m, k, rng: m - pt.median(pytensor.shared(rng.normal(size=9))),
]


DTYPES = ["bool", "int8", "uint8", "int32", "int64", "float32", "float64"]
TYPED_UNARY_OPS = """neg abs sign sqr sqrt exp log1p sigmoid floor round invert isnan isinf
reciprocal gammaln erf tanh tri_gamma sum prod max min all any mean var argmax argmin cumsum cumprod
sort argsort diff transpose diagonal logsumexp ones_like""".split()  # noqa: SIM905
TYPED_BINARY_OPS = """add sub mul true_div int_div mod pow maximum minimum lt ge eq neq and_ or_ xor
arctan2 second""".split()  # noqa: SIM905

# Each expression maps two 3 × 4 matrices, of any two of the DTYPES, to a tensor.
TYPED_EXPRESSIONS = {
    **{name: lambda a, b, name=name: getattr(pt, name)(a) for name in TYPED_UNARY_OPS},
    **{name: lambda a, b, name=name: getattr(pt, name)(a, b) for name in TYPED_BINARY_OPS},
    # PyTensor 2 computes the softplus of a boolean in float16.
    "softplus": lambda a, b: pt.softplus(a * np.int16(1)),
    "cast": lambda a, b: a.astype(b.dtype),
    "switch": lambda a, b: pt.switch(a, b, a[0]),
    "switch_of_negations": lambda a, b: pt.switch(np.eye(3, 4) > 0, -a, b),
    "clip": lambda a, b: pt.clip(a, b[0], b[1]),
    "axis_sum": lambda a, b: (a * b).sum(axis=1),
    "scaled_sum": lambda a, b: (a * b * 0.1 / (0.3 + b[0, 0])).sum(axis=1),
    "axis_prod": lambda a, b: a.prod(axis=0),
    "axis_any": lambda a, b: a.any(axis=0),
    "axis_cumsum": lambda a, b: a.cumsum(axis=1),
    # The operand is made signed, since PyTensor's shift by the maximum wraps an unsigned one.
    "softmax": lambda a, b: pt.special.softmax(a - np.int8(1), axis=1),
    "log_softmax": lambda a, b: pt.special.log_softmax(a - np.int8(1), axis=1),
    "dot": lambda a, b: pt.dot(a, b.T),
    "outer": lambda a, b: pt.outer(a[0], b[0]),
    "matmul": lambda a, b: pt.stack([a, a]) @ b.T,
    "convolve": lambda a, b: convolve1d(a[0], b[0, :2]),
    "concatenate": lambda a, b: pt.concatenate([a, b]),
    "stack": lambda a, b: pt.stack([a[0, 0], b[0, 0]]),
    "block_diag": lambda a, b: pt.linalg.block_diag(a, b),
    "solve_triangular": lambda a, b: pt.linalg.solve_triangular(a[:, :3], b, unit_diagonal=True),
    "set_slice": lambda a, b: a[1:].set(b[0]),
    "inc_slice": lambda a, b: a[1:].inc(b[0]),
    "set_indices": lambda a, b: a[np.array([2, 0])].set(b[0]),
    "inc_repeats": lambda a, b: a[REPEATED_INDICES].inc(b[0]),
    "inc_varying": lambda a, b: a[(b[0] > 0).astype("uint8")].inc(b[0]),
    "set_mask": lambda a, b: a[b > 0].set(b[0, 0]),
    "inc_mask": lambda a, b: a[b > 0].inc(b[0, 0]),
    "take": lambda a, b: a[(b[0] > 0).astype("int8")],
    "sparse_left": lambda a, b: sparse.dot(SPARSE_MATRIX, a),
    "sparse_right": lambda a, b: sparse.dot(a.T, SPARSE_MATRIX.T),
    "sparse_vector": lambda a, b: sparse.dot(SPARSE_MATRIX, a[:, 0]),
    "sparse_vector_right": lambda a, b: sparse.dot(a[:, 0], SPARSE_MATRIX.T),
    "sparse_structured": lambda a, b: sparse.structured_dot(SPARSE_MATRIX, a),
}


def generate_typed_values(dtype, rng, draw_count):
    """Generate (draw, 3, 4) values of ``dtype``, with zeros, ties and negative numbers."""
    shape = (draw_count, ROW_COUNT, COLUMN_COUNT)
    if dtype == "bool":
        return rng.random(shape) < 0.6
    values = rng.integers(0 if dtype == "uint8" else -6, 14, shape)
    return (values / 4 if dtype.startswith("float") else values).astype(dtype)


def mix_into_matrix(value, m, rng):
    """Mix every element of ``value`` into a new 3 × 4 matrix of moderate magnitude."""
    flat = value.ravel().astype("float64")
    mixture = flat @ pt.cos(
        (1 + pt.arange(flat.size))[:, None] * rng.normal(size=ROW_COUNT * COLUMN_COUNT)
    )
    return m / 2 + pt.sin(mixture.reshape((ROW_COUNT, COLUMN_COUNT)) / 3)


def generate_graph(expressions, rng):
    """Chain ``expressions`` into one graph, and return its inputs and outputs.

    The outputs are the value of each expression, a scalar that depends on all of them, and the
    gradient of that scalar.
    """
    initial_matrix = pt.matrix("m", shape=(ROW_COUNT, COLUMN_COUNT))
    k = pt.lscalar("k")
    m = initial_matrix
    values = []
    for build_expression in expressions:
        values.append(build_expression(m, k, rng))
        m = mix_into_matrix(values[-1], m, rng)
    total = (m * rng.normal(size=(ROW_COUNT, COLUMN_COUNT))).sum()
    return [initial_matrix, k], [*values, total, pt.grad(total, initial_matrix)]
