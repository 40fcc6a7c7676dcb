"""Scores of every distribution that can be observed: unmodified, truncated and censored.

Each is timed against a ``compile_dlogp`` loop, with compilation included on both sides, and the
scores must match the loop's.
"""

import argparse
import gc
import inspect
import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import Distribution

import pymc_stein
from benchmarks.report import print_table, report_target, time_call
from tests.support.helpers import make_idata

SAMPLE_COUNT = 4000
# These wrap other distributions, have no density, cannot be drawn from, or need another package.
NOT_LIKELIHOODS = """Censored Truncated Continuous Discrete Distribution Simulator Flat HalfFlat
DiracDelta ICAR LKJCholeskyCov WishartBartlett PolyaGamma""".split()  # noqa: SIM905
ADJACENCY = np.eye(3, k=1) + np.eye(3, k=-1)


def build_distribution_arguments(a, b, p):
    """Return (args, kwargs) by distribution, from positive ``a``, ``b`` and probability ``p``."""
    vector = pt.stack([a, b, p])
    probabilities = pt.stack([p / 2, p / 2, 1 - p])
    covariance = a * np.eye(3) + p
    cutpoints = pt.stack([-a, b])
    univariate_series = {"init_dist": pm.Normal.dist(), "steps": 4}
    multivariate_series = {"init_dist": pm.MvNormal.dist(0, np.eye(3)), "steps": 4}
    two_parameter_names = """Beta Cauchy Gamma Gumbel InverseGamma Kumaraswamy Laplace Logistic
    LogitNormal LogNormal Lognormal Moyal NegativeBinomial Normal Rice Wald Weibull HalfStudentT"""
    table = {name: ((a, b), {}) for name in two_parameter_names.split()}
    table |= {
        distribution_name: ((a,), {})
        for distribution_name in (
            "ChiSquared",
            "Exponential",
            "HalfCauchy",
            "HalfNormal",
            "Poisson",
        )
    }
    table |= {distribution_name: ((p,), {}) for distribution_name in ("Bernoulli", "Geometric")}
    table |= {
        distribution_name: ((p, a), {})
        for distribution_name in (
            "DiscreteWeibull",
            "ZeroInflatedPoisson",
            "HurdlePoisson",
            "VonMises",
        )
    }
    table |= {
        name: ((p, a, b), {})
        for name in """ZeroInflatedNegativeBinomial HurdleNegativeBinomial HurdleGamma
        HurdleLogNormal AsymmetricLaplace ExGaussian SkewNormal""".split()  # noqa: SIM905
    }
    return table | {
        "StudentT": ((a + 2,), {"mu": p, "sigma": b}),
        "SkewStudentT": ((a, b), {"mu": p}),
        "Pareto": ((a, 1), {}),
        "Uniform": ((-1 - a / 1e3, 2 + b / 1e3), {}),
        "Triangular": ((), {"lower": -1, "upper": 2, "c": p}),
        "TruncatedNormal": ((a, b), {"lower": 0}),
        "Interpolated": ((np.arange(4.0), np.array([1, 2, 2, 1.0])), {}),
        "Binomial": ((9, p), {}),
        "BetaBinomial": ((a, b, 9), {}),
        "ZeroInflatedBinomial": ((p, 9, a / (a + b)), {}),
        "HyperGeometric": ((20, 9, 9), {}),
        "DiscreteUniform": ((0, 9), {}),
        "Categorical": ((probabilities,), {}),
        "OrderedLogistic": ((p, cutpoints), {}),
        "OrderedProbit": ((p, cutpoints), {}),
        "OrderedMultinomial": ((p, cutpoints, 9), {}),
        "Multinomial": ((9, probabilities), {}),
        "Dirichlet": ((vector + 1,), {}),
        "DirichletMultinomial": ((9, vector), {}),
        "StickBreakingWeights": ((a, 3), {}),
        "MvNormal": ((vector, covariance), {}),
        "MvStudentT": ((a + 2,), {"mu": vector, "scale": covariance}),
        "MatrixNormal": ((np.zeros((3, 3)),), {"rowcov": covariance, "colcov": b * np.eye(3)}),
        "KroneckerNormal": ((np.zeros(6),), {"covs": [covariance, np.eye(2) + p], "sigma": b}),
        "Wishart": ((5, covariance), {}),
        "LKJCorr": ((3, 2.0), {}),
        "CAR": ((vector, ADJACENCY, p, a), {}),
        "ZeroSumNormal": ((a,), {"support_shape": (3,)}),
        "Mixture": ((pt.stack([p, 1 - p]), [pm.Gamma.dist(a, b), pm.Exponential.dist(b)]), {}),
        "NormalMixture": ((probabilities, vector, b), {}),
        "AR": ((pt.stack([p]), a), univariate_series),
        "GARCH11": ((a, p / 3, p / 2, 1.0), {"steps": 4}),
        "GaussianRandomWalk": ((p, a), univariate_series),
        "RandomWalk": ((pm.Normal.dist(), pm.Laplace.dist(p, a)), {"steps": 4}),
        "EulerMaruyama": ((0.1, lambda x, u, v: (-u * x, v), (a, b)), univariate_series),
        "MvGaussianRandomWalk": ((vector,), {"cov": covariance, **multivariate_series}),
        "MvStudentTRandomWalk": (
            (),
            {"nu": a + 2, "mu": vector, "scale": covariance, **multivariate_series},
        ),
    }


def list_distribution_names():
    """List the installed PyMC's distributions, so that one with no arguments defined raises."""
    candidates = (
        name for name, kind in vars(pm).items() if inspect.isclass(kind) and hasattr(kind, "dist")
    )
    excluded = {"CustomDist", "DensityDist", Distribution.__name__, *NOT_LIKELIHOODS}
    return sorted(set(candidates) - excluded)


def build_model(name, form, rng):
    def build_distribution(*parameters):
        args, kwargs = build_distribution_arguments(*parameters)[name]
        return getattr(pm, name).dist(*args, **kwargs)

    row_count = int(rng.integers(30, 200))
    fixed = build_distribution(*(pt.constant(value, dtype="float64") for value in (2, 1.5, 0.4)))
    data = pm.draw(fixed, row_count, random_seed=rng)
    low, high = np.quantile(data, [0.1, 0.8], method="lower")
    with pm.Model() as model:
        base = build_distribution(pm.Gamma("a", 4, 2), pm.Gamma("b", 3, 2), pm.Beta("p", 2, 3))
        if form == "truncated":
            pm.Truncated("y", base, low, high, observed=data[(low <= data) & (data <= high)])
        elif form == "censored":
            pm.Censored("y", base, low, high, observed=data.clip(low, high))
        else:
            base = pm.distributions.shape_utils.change_dist_size(base, row_count, expand=True)
            model.register_rv(base, "y", observed=data)
    return model


def time_without_garbage(function):
    # A full collection of all the earlier graphs would otherwise distort one of the timings.
    gc.collect()
    gc.freeze()
    return time_call(function)


def measure_speed(name, form, rng):
    """Return a row of timings, or ``None`` if PyMC has no finite gradient for the model."""
    x = rng.normal([np.log(2), np.log(1.5), -0.4], 0.1, (SAMPLE_COUNT, 3))

    def run_gradient_loop():
        gradient = model.compile_dlogp()
        keys = [value.name for value in model.value_vars]
        return np.array([gradient(dict(zip(keys, row, strict=True))) for row in x])

    try:
        model = build_model(name, form, rng)
        loop_seconds, expected = time_without_garbage(run_gradient_loop)
    except (NotImplementedError, TypeError, ValueError):
        return None
    if not np.isfinite(expected).all():
        return None
    idata = make_idata(
        {"a": np.exp(x[:, 0]), "b": np.exp(x[:, 1]), "p": 1 / (1 + np.exp(-x[:, 2]))}
    )
    stein_seconds, scores = time_without_garbage(
        lambda: pymc_stein.compute_scores(idata, model, progressbar=False)
    )
    is_smooth = scores["smooth"].values
    score = scores["score"].values.reshape(SAMPLE_COUNT, 3)
    np.testing.assert_allclose(score[:, is_smooth], expected[:, is_smooth], rtol=1e-5, atol=1e-5)
    return {
        "loop (s)": loop_seconds,
        "ours (s)": stein_seconds,
        "ratio": stein_seconds / loop_seconds,
        "smooth": is_smooth.sum(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", default=list_distribution_names())
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = {}
    skipped = []
    warnings.simplefilter("ignore")
    # Both sides have imported their compilers before the first timing.
    measure_speed("Gamma", "censored", np.random.default_rng(0))
    for index, name in enumerate(options.names):
        for form in ("unmodified", "truncated", "censored"):
            if row := measure_speed(name, form, np.random.default_rng([options.seed, index])):
                rows[f"{name}, {form}"] = row
            elif form == "unmodified":
                skipped.append(name)
    table = print_table(f"Scores of {SAMPLE_COUNT:,} draws", rows, mean=False)
    print(f"PyMC gives no gradient for: {', '.join(skipped) or 'none'}")
    print(f"{len(table)} likelihoods; geometric mean {np.exp(np.log(table['ratio']).mean()):.2g}")
    worst = table["ratio"].idxmax()
    report_target(
        f"at most twice the loop's time ({worst}: {table['ratio'][worst]:.2g})",
        table["ratio"].max() <= 2,
    )


if __name__ == "__main__":
    main()
