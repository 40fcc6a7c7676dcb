"""The log evidence matches known values, and models with an unknown constant are rejected."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from pymc.distributions import transforms
from scipy import special, stats

import pymc_stein
from pymc_stein import SteinError, compare_evidence, log_evidence
from pymc_stein.model.normalization import is_unnormalized
from tests.support import evidence_models
from tests.support.helpers import (
    USES_DATATREE,
    assert_same_groups,
    copy_groups,
    make_container,
    make_dataset,
    make_idata,
)

Y = np.array([0.4, 1.3, -0.2, 0.9])


def assert_evidence_close(evidence, expected, max_mcse=0.03):
    assert abs(evidence.value - expected) < 4 * evidence.mcse + 1e-6
    assert evidence.mcse < max_mcse


def build_location_fit(prior_sd=1.0, y=Y, sample_count=2000):
    """Return exact draws, the model and the exact log evidence of a normal location model."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, prior_sd), observed=y)
    precision = len(y) + prior_sd**-2
    draws = np.random.default_rng(0).normal(y.sum() / precision, precision**-0.5, sample_count)
    expected = stats.multivariate_normal(0 * y, np.eye(len(y)) + prior_sd**2).logpdf(y)
    return make_idata({"mu": draws}), model, expected


@pytest.mark.slow
@settings(max_examples=5)
@given(st.integers(1, 150), st.integers(0, 999))
def test_evidence_of_skewed_posterior_matches_exact_value(rate_count, seed):
    rng = np.random.default_rng(seed)
    model, expected = evidence_models.build_poisson_rates(rng, rate_count)
    draws = rng.gamma(2 + model.rvs_to_values[model["y"]].data, 1 / 1.5, (4000, rate_count))
    assert_evidence_close(
        log_evidence(make_idata({"rate": draws}), model, random_seed=seed), expected
    )


def test_evidence_of_funnel_matches_exact_value(rng):
    scale = rng.normal(0, 2, (4000, 1))
    with pm.Model() as model:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("scale", 0, 2)), shape=30)
    idata = make_idata({"scale": scale[:, 0], "x": rng.normal(0, np.exp(scale), (4000, 30))})
    assert_evidence_close(log_evidence(idata, model, random_seed=0), 0, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ring", "mixture"])
def test_evidence_hook_matches_known_value(name, rng):
    model, expected = (
        evidence_models.build_ring() if name == "ring" else evidence_models.build_mixture(rng)
    )
    idata = pymc_stein.sample(
        model=model, hooks=[log_evidence], chains=2, cores=1, random_seed=0, progressbar=False
    )
    row = compare_evidence({name: idata}).loc[name]
    assert abs(row["log_evidence"] - expected) < 5 * row["mcse_log_evidence"] < 0.3
    expected_note = "Potential 'ring' was counted" if name == "ring" else "leaves 0.5"
    assert expected_note in idata["evidence"].attrs["report"]


def test_evidence_supports_discrete_variables_and_discontinuities(rng):
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.3)
        pm.Normal("y", pm.Normal("mu", 2 * z), observed=1.5)
        pm.Potential("boundary", pm.math.switch(pm.Normal("w") > 0.5, 0, -np.inf))
    joint_densities = [0.7, 0.3] * stats.norm([0, 2], 2**0.5).pdf(1.5)
    z = rng.binomial(1, joint_densities[1] / joint_densities.sum(), 4000)
    draws = {
        "z": z,
        "mu": rng.normal(z + 0.75, 0.5**0.5),
        "w": stats.truncnorm(0.5, 9).rvs(4000, rng),
    }
    expected = np.log(joint_densities.sum() * stats.norm.sf(0.5))
    assert_evidence_close(log_evidence(make_idata(draws), model, random_seed=0), expected)


def build_bimodal_fit(weights, chain_means, rng):
    """Return a two-mode model's draws, with each chain at one of ``chain_means``, and the model."""
    with pm.Model() as model:
        pm.NormalMixture("x", weights, [-8.0, 9.0], 1)
    return make_idata({"x": rng.normal(np.repeat(chain_means, 500))}), model


def test_stuck_modes_are_summed_unless_label_switching_is_suspected(rng):
    assert_evidence_close(
        log_evidence(*build_bimodal_fit([0.2, 0.8], [-8, -8, 9, 9], rng), random_seed=0), 0
    )
    for weights, chain_means in (([0.5, 0.5], [-8, -8, 9, 9]), ([0.2, 0.8], [-8, 9, 9, 9])):
        with pytest.raises(SteinError, match="label switching"):
            log_evidence(*build_bimodal_fit(weights, chain_means, rng))


def test_unvisited_symmetry_is_rejected(rng):
    y = np.repeat([-4.0, 3.0], 25)
    with pm.Model() as mixture_model:
        pm.NormalMixture("y", [0.5, 0.5], pm.Normal("x", 0, 100, shape=2), 1, observed=y)
    with pytest.raises(SteinError, match="swapping two of the 2 components"):
        log_evidence(make_idata({"x": rng.normal([-4, 3], 0.2, (2000, 2))}), mixture_model)
    with pm.Model() as sign_model:
        pm.Normal("y", abs(pm.Normal("x", 0, 100)), observed=9.0)
    with pytest.raises(SteinError, match="negating 'x'"):
        log_evidence(make_idata({"x": rng.normal(9, 1, 2000)}), sign_model)


def test_proposal_with_low_overlap_is_rejected(rng):
    with pm.Model() as model:
        first = pm.Bernoulli("first", 0.5, shape=40)
        pm.Bernoulli("copy", 0.999 * first + 0.0005)
    first = rng.binomial(1, 0.5, (2000, 40))
    idata = make_idata({"first": first, "copy": rng.binomial(1, 0.999 * first + 0.0005)})
    before = copy_groups(idata)
    with pytest.raises(SteinError, match="hardly overlaps"):
        log_evidence(idata, model)
    assert_same_groups(idata, before)


def test_evidence_group_is_reproducible_serializable_and_fingerprinted(tmp_path):
    idata, model, expected = build_location_fit()
    first, second = (log_evidence(idata, model, random_seed=3) for _ in range(2))
    assert (first.value, first.mcse) == (second.value, second.mcse)
    assert_evidence_close(first, expected, 1e-6)
    assert "log evidence = " in repr(first)
    idata.to_netcdf(str(tmp_path / "fit.nc"))
    tree = xr.load_datatree(tmp_path / "fit.nc")
    tree.to_zarr(tmp_path / "fit.zarr", consolidated=False)
    for opened in (tree, xr.open_datatree(tmp_path / "fit.zarr", consolidated=False)):
        assert compare_evidence({"m": opened}).loc["m", "log_evidence"] == first.value
    with pytest.raises(SteinError, match="no evidence group that belongs"):
        compare_evidence({"m": idata.isel(draw=slice(100, None))})


def test_evidence_requires_model_despite_stored_scores():
    idata, model, _ = build_location_fit()
    pymc_stein.compute_scores(idata, model)
    with pytest.raises(SteinError, match="Pass the model"):
        log_evidence(idata)
    with pytest.raises(SteinError, match="does not give the log density and scores"):
        log_evidence(idata, build_location_fit(0.6)[1])


def test_comparison_ranks_models_of_same_observations():
    fits = {
        "wide": build_location_fit(10),
        "narrow": build_location_fit(1, Y[::-1].astype("f4").astype(float)),
    }
    evidences = {name: log_evidence(idata, model) for name, (idata, model, _) in fits.items()}
    table = compare_evidence(evidences, prior={"wide": 2, "narrow": 1})
    expected_values = np.array([fits[name][2] for name in ("narrow", "wide")])
    assert list(table.index) == ["narrow", "wide"]
    np.testing.assert_allclose(
        table["log_bayes_factor"], expected_values - expected_values[0], atol=1e-6
    )
    np.testing.assert_allclose(
        table["probability"], special.softmax(expected_values + np.log([1, 2])), atol=1e-6
    )
    with pytest.raises(SteinError, match="different observations"):
        compare_evidence({**evidences, "other": log_evidence(*build_location_fit(1, Y + 0.01)[:2])})
    for prior in ({"wide": 1}, {"wide": 1, "narrow": -1}, {"wide": 0, "narrow": 0}, [1, 2]):
        with pytest.raises(SteinError, match="prior"):
            compare_evidence(evidences, prior=prior)


def test_probability_mcse_matches_delta_method():
    report = log_evidence(*build_location_fit()[:2]).report
    fits = {
        "a": pymc_stein.Evidence(0, 0.03, "", report),
        "b": pymc_stein.Evidence(0, 0.04, "", report),
    }
    table = compare_evidence(fits)
    np.testing.assert_allclose(table["mcse_log_bayes_factor"], [0, 0.05])
    np.testing.assert_allclose(table["mcse_probability"], 0.05 / 4)


def test_too_many_parameters_are_rejected():
    with pm.Model() as model:
        pm.Normal("x", shape=6000)
    with pytest.raises(SteinError, match="limit for an evidence"):
        log_evidence(make_container(posterior=make_dataset({"x": np.zeros((8, 6000))})), model)


VECTOR = np.array([1.0, 2.0, 3.0])
COVARIANCE = np.eye(3) + 0.3
SCALAR_PARAMETERS = {
    **dict.fromkeys(["Normal", "Laplace", "Logistic", "Cauchy", "Gumbel", "Moyal"], (1, 2)),
    **dict.fromkeys(["Beta", "Kumaraswamy", "Gamma", "InverseGamma", "Weibull", "Wald"], (3, 2)),
    **dict.fromkeys(["LogNormal", "LogitNormal", "VonMises", "Uniform", "Rice"], (0.5, 1)),
    **dict.fromkeys(["HalfNormal", "HalfCauchy", "Exponential", "ChiSquared", "Poisson"], (3,)),
    **dict.fromkeys(["HalfStudentT", "Pareto", "NegativeBinomial"], (4, 2)),
    **dict.fromkeys(["Bernoulli", "Geometric"], (0.3,)),
    "StudentT": (4, 1),
    "SkewNormal": (2, 1, 2),
    "Triangular": (0, 3, 1),
    "AsymmetricLaplace": (2, 1, 2),
    "Binomial": (6, 0.3),
    "BetaBinomial": (6, 2, 3),
    "DiscreteUniform": (2, 6),
    "DiscreteWeibull": (0.6, 1.2),
    "HyperGeometric": (12, 5, 4),
    "ZeroInflatedPoisson": (0.6, 3),
    "Categorical": (VECTOR / 6,),
}
PRIORS = {
    "scalars": lambda: [
        getattr(pm, name)(name, *parameters) for name, parameters in SCALAR_PARAMETERS.items()
    ],
    "TruncatedNormal": lambda: pm.TruncatedNormal("x", 1, 2, lower=0, upper=3),
    "Truncated": lambda: pm.Truncated("x", pm.Gumbel.dist(1, 2), lower=0),
    "ExGaussian": lambda: pm.ExGaussian("x", mu=1, sigma=2, nu=3),
    "SkewStudentT": lambda: pm.SkewStudentT("x", a=3, b=4, mu=0, sigma=2),
    "Interpolated": lambda: pm.Interpolated("x", VECTOR, np.array([1.0, 3, 2])),
    "Mixture": lambda: pm.NormalMixture("x", [0.3, 0.7], [0, 1], [1, 2]),
    "Dirichlet": lambda: pm.Dirichlet("x", VECTOR + 1, shape=(2, 3)),
    "StickBreakingWeights": lambda: pm.StickBreakingWeights("x", alpha=2, K=3),
    "Multinomial": lambda: pm.Multinomial("x", 4, VECTOR / 6),
    "MvNormal": lambda: pm.MvNormal("x", VECTOR, COVARIANCE),
    "MvStudentT": lambda: pm.MvStudentT("x", nu=6, mu=VECTOR, scale=COVARIANCE),
    "MatrixNormal": lambda: pm.MatrixNormal(
        "x", np.zeros((3, 3)), rowcov=COVARIANCE, colcov=COVARIANCE
    ),
    "KroneckerNormal": lambda: pm.KroneckerNormal("x", np.zeros(9), covs=[COVARIANCE] * 2),
    "ZeroSumNormal": lambda: pm.ZeroSumNormal("x", 2, n_zerosum_axes=2, shape=(3, 4)),
    "LKJCorr": lambda: pm.LKJCorr("x", n=3, eta=3),
    "LKJCholeskyCov": lambda: pm.LKJCholeskyCov(
        "x", n=3, eta=3, sd_dist=pm.Gamma.dist(4, 2), compute_corr=False
    ),
    "Wishart": lambda: pm.Wishart("x", nu=6, V=COVARIANCE),
    "GaussianRandomWalk": lambda: pm.GaussianRandomWalk(
        "x", sigma=2, init_dist=pm.Normal.dist(), steps=3
    ),
    "AR": lambda: pm.AR("x", [0.5], sigma=2, init_dist=pm.Normal.dist(), steps=3),
    "GARCH11": lambda: pm.GARCH11("x", 1, 0.2, 0.3, 1, steps=3),
    "CustomDist": lambda: pm.CustomDist(
        "x", 2, dist=lambda s, size: pm.math.sinh(pm.Normal.dist(0, s / 4, size=size))
    ),
    "transform off": lambda: pm.Gamma("x", 3, 2, default_transform=None),
    "softplus": lambda: pm.Gamma("x", 3, 2, default_transform=transforms.log_exp_m1),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PRIORS)
def test_prior_integrates_to_one_or_is_rejected_by_name(name):
    if name == "Wishart" and not USES_DATATREE:
        pytest.skip("PyMC 5 cannot sample the Wishart distribution.")
    with pm.Model() as model:
        PRIORS[name]()
    prior_draws = pm.draw(model.free_RVs, 4000, random_seed=1, mode="FAST_COMPILE")
    idata = make_idata(
        {rv.name: values for rv, values in zip(model.free_RVs, prior_draws, strict=True)}
    )
    if name.startswith("LKJ") and is_unnormalized(name):
        with pytest.raises(SteinError, match=f"does not normalize {name}"):
            log_evidence(idata, model)
        return
    assert_evidence_close(
        log_evidence(idata, model, random_seed=0), 0, 0.08 if name == "scalars" else 0.03
    )


TRUNCATED_PRIORS = {
    "ordered": lambda: pm.Normal("x", shape=4, transform=transforms.ordered),
    "ordered, non-identical": lambda: pm.Normal(
        "x", VECTOR - 2, VECTOR, transform=transforms.ordered
    ),
    "ordered, positive": lambda: pm.Gamma("x", 3, 2, shape=(2, 3), transform=transforms.ordered),
    "ordered, in a hierarchy": lambda: pm.Normal(
        "x", pm.Normal("mu"), shape=3, transform=transforms.ordered
    ),
    "log": lambda: pm.Normal("x", VECTOR - 1.5, transform=transforms.log),
    "interval": lambda: pm.Normal("x", transform=transforms.Interval(-1, 0.5)),
}


@pytest.mark.parametrize("name", TRUNCATED_PRIORS)
def test_prior_truncated_by_transform_is_normalized(name):
    with pm.Model() as model:
        rv = TRUNCATED_PRIORS[name]()
    draws = dict(zip(model.named_vars, pm.draw(model.free_RVs, 20_000, random_seed=1), strict=True))
    if name.startswith("ordered") and "non-identical" not in name:
        draws["x"] = np.sort(draws["x"])
    x = draws["x"]
    with np.errstate(all="ignore"):
        is_in_domain = np.isfinite(
            model.rvs_to_transforms[rv].forward(pm.math.constant(x), *rv.owner.inputs).eval()
        )
    draw_indices = np.flatnonzero(is_in_domain.reshape(len(x), -1).all(axis=1))[:2000]
    evidence = log_evidence(
        make_idata({variable: values[draw_indices] for variable, values in draws.items()}),
        model,
        random_seed=0,
    )
    assert_evidence_close(evidence, 0)
    assert "The transform of 'x' leaves" in str(evidence)


RING_ADJACENCY = np.roll(np.eye(3, dtype=int), 1, 0) + np.roll(np.eye(3, dtype=int), -1, 0)
# Each key is a fragment of the expected error message.
REJECTED_PRIORS = {
    "Flat, which is improper": lambda: pm.Flat("x", shape=3),
    "HalfFlat, which": lambda: pm.HalfFlat("x", shape=3),
    "ICAR, which": lambda: pm.ICAR("x", RING_ADJACENCY),
    "contains Flat": lambda: pm.GaussianRandomWalk("x", init_dist=pm.Flat.dist(), steps=2),
    "normalize CAR": lambda: pm.CAR("x", np.zeros(3), RING_ADJACENCY, 0.5, 1.0),
    "point mass": lambda: pm.Censored("x", pm.Normal.dist(), lower=0, upper=None, shape=3),
    "contains HalfFlat": lambda: pm.CustomDist(
        "x", dist=lambda size: 2 * pm.HalfFlat.dist(size=size), shape=3
    ),
    "custom log density": lambda: pm.CustomDist("x", logp=lambda x: -(x**2), shape=3),
    "need not integrate": lambda: pm.CustomDist(
        "x", dist=lambda size: pm.Normal.dist(size=size), logp=lambda x: -(x**2), shape=3
    ),
    "'simplex' may truncate": lambda: pm.Normal("x", shape=3, transform=transforms.simplex),
}


@pytest.mark.parametrize("cause", REJECTED_PRIORS)
def test_prior_of_unknown_mass_is_rejected_by_name(cause, rng):
    with pm.Model() as model:
        REJECTED_PRIORS[cause]()
    idata = make_idata({"x": rng.dirichlet(VECTOR, 400), "mu": rng.normal(size=400)})
    with pytest.raises(SteinError, match=f"with 'x'.*{cause}"):
        log_evidence(idata, model)
