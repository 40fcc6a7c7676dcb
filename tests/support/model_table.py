"""Models of every kind, each with an exact sampler written in NumPy.

Each case declares its variables in the current model and returns ``sample_draws(size, rng)``.
"""

import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Apply, Op
from scipy import special, stats
from scipy.sparse import csr_matrix

from tests.support.helpers import USES_DATATREE

transforms = pm.distributions.transforms


@dataclass(frozen=True)
class Case:
    """A model with an exact sampler.

    ``conditioned`` names the variables for which Stein's identity fails, ``exact`` maps variables
    to known posterior means, and ``float_type`` is the value of PyTensor's ``floatX``.
    """

    declare: object
    kind: str
    conditioned: set
    exact: dict
    float_type: str

    def build_model(self):
        with self.set_float_flags(), pm.Model() as model:
            return model, self.declare()

    def set_float_flags(self):
        return pytensor.config.change_flags(floatX=self.float_type)


CASES = {}


def register_case(kind, conditioned="", float_type="float64", **exact):
    """Return a decorator that adds a model to CASES, under the name of its function."""

    def register(declare):
        CASES[declare.__name__] = Case(declare, kind, set(conditioned.split()), exact, float_type)
        return declare

    return register


def make_independent_sampler(**distributions):
    """Return a sampler of independent variables, given a SciPy distribution for each."""
    return lambda size, rng: {
        name: distribution.rvs((size, *np.shape(distribution.median())), random_state=rng)
        for name, distribution in distributions.items()
    }


def make_rejection_sampler(propose, probability):
    """Return a rejection sampler; ``probability`` is proportional to the likelihood."""

    def sample_draws(size, rng):
        batches = []
        accepted_count = 0
        while accepted_count < size:
            proposals = propose(max(size, 5000), rng)
            is_accepted = rng.random(max(size, 5000)) < probability(**proposals)
            batches.append({name: values[is_accepted] for name, values in proposals.items()})
            accepted_count += is_accepted.sum()
        return {
            name: np.concatenate([batch[name] for batch in batches])[:size] for name in batches[0]
        }

    return sample_draws


def add_smooth_variable(sample_others):
    """Add a skewed, smooth variable, whose variance reduction must be unaffected by the rest."""
    pm.Gamma("smooth", 4, 2)
    return lambda size, rng: sample_others(size, rng) | {"smooth": rng.gamma(4, 0.5, size)}


def compute_gaussian_kernel(residuals):
    """Compute the unnormalized standard normal density over the last axis."""
    return np.exp(-0.5 * (residuals**2).sum(axis=-1))


NORMAL = stats.norm()
Y = np.array([0.3, -0.4, 0.9])

# Transforms


@register_case("transforms", x=[1.5, 4.0])
def log():
    pm.Gamma("x", [3, 8], 2)
    return make_independent_sampler(x=stats.gamma([3, 8], scale=0.5))


@register_case("transforms", x=2 / 7)
def logodds():
    pm.Beta("x", 2, 5)
    return make_independent_sampler(x=stats.beta(2, 5))


@register_case("transforms", x=2.0)
def log_exp_m1():
    pm.Gamma("x", 4, 2, default_transform=transforms.log_exp_m1)
    return make_independent_sampler(x=stats.gamma(4, scale=0.5))


@register_case("transforms", top=2.0, x=1.0)
def interval_with_a_random_bound():
    pm.Uniform("x", 0, pm.Gamma("top", 4, 2))

    def sample_draws(size, rng):
        top = rng.gamma(4, 0.5, size)
        return {"top": top, "x": top * rng.random(size)}

    return sample_draws


@register_case("transforms", x=[0.2, 0.3, 0.5])
def simplex():
    pm.Dirichlet("x", [2, 3, 5])
    return lambda size, rng: {"x": rng.dirichlet([2, 3, 5], size)}


@register_case("transforms", x=np.array([-1.5, 0, 1.5]) / np.sqrt(np.pi))
def ordered():
    pm.Normal("x", shape=3, transform=transforms.ordered, initval=[-1, 0, 1])
    return lambda size, rng: {"x": np.sort(rng.normal(size=(size, 3)))}


@register_case("transforms", x=[0.5, 1.5])
def ordered_and_positive():
    pm.Exponential("x", 1, shape=2, transform=transforms.ordered, initval=[1, 2])
    return lambda size, rng: {"x": np.sort(rng.exponential(size=(size, 2)))}


@register_case("transforms", x=np.zeros((2, 3)))
def zero_sum():
    pm.ZeroSumNormal("x", shape=(2, 3), n_zerosum_axes=2)

    def sample_draws(size, rng):
        x = rng.normal(size=(size, 2, 3))
        x -= x.mean(axis=1, keepdims=True)
        return {"x": x - x.mean(axis=2, keepdims=True)}

    return sample_draws


def sample_correlation_factors(size, rng):
    """Sample Cholesky factors of 2 × 2 LKJ(2) matrices."""
    rho = 2 * rng.beta(2, 2, size) - 1
    return np.stack([np.ones(size), 0 * rho, rho, np.sqrt(1 - rho**2)], -1).reshape(size, 2, 2)


@register_case("transforms")
def cholesky_covariance():
    pm.LKJCholeskyCov("x", n=2, eta=2, sd_dist=pm.Gamma.dist(4, 2, shape=2), compute_corr=False)

    def sample_draws(size, rng):
        factors = rng.gamma(4, 0.5, (size, 2, 1)) * sample_correlation_factors(size, rng)
        return {"x": factors[:, [0, 1, 1], [0, 0, 1]]}

    return sample_draws


@register_case("transforms", conditioned="" if USES_DATATREE else "x")
def correlation():
    pm.LKJCorr("x", n=3, eta=1.5)

    def sample_draws(size, rng):
        matrices = stats.wishart(5, np.eye(3)).rvs(size, random_state=rng)
        scales = np.sqrt(np.diagonal(matrices, axis1=1, axis2=2))
        matrices /= scales[:, None] * scales[:, :, None]
        if USES_DATATREE:
            return {"x": np.linalg.cholesky(matrices)}
        return {"x": matrices[:, *np.triu_indices(3, 1)]}

    return add_smooth_variable(sample_draws)


if USES_DATATREE:

    @register_case("transforms", x=6 * np.eye(2))
    def wishart():
        pm.Wishart("x", nu=6, V=np.eye(2))
        return lambda size, rng: {"x": stats.wishart(6, np.eye(2)).rvs(size, random_state=rng)}


@register_case("transforms")
def circular():
    pm.VonMises("x", mu=2.0, kappa=1.0)
    return lambda size, rng: {"x": rng.vonmises(2.0, 1.0, size)}


@register_case("discontinuities", conditioned="x")
def circular_inside_a_chain():
    pm.VonMises("x", mu=2.0, kappa=1.0, transform=transforms.circular)
    return add_smooth_variable(lambda size, rng: {"x": rng.vonmises(2.0, 1.0, size)})


@register_case("transforms", x=1.0)
def transform_disabled():
    pm.Exponential("x", 1, default_transform=None)
    return make_independent_sampler(x=stats.expon())


# Structure


@register_case("structure", x=Y.mean())
def flat_prior():
    pm.Normal("y", pm.Flat("x"), 1, observed=Y)
    return make_independent_sampler(x=stats.norm(Y.mean(), 3**-0.5))


@register_case("structure", x=[0.5, 0.5])
def data_in_the_prior():
    pm.modelcontext(None).add_coord("group", ["a", "b"])
    x = pm.Normal("x", pm.Data("center", [1.0, 0.0], dims="group"), 1, dims="group")
    pm.Normal("y", x, 1, observed=pm.Data("y_data", [0.0, 1.0], dims="group"), dims="group")
    return make_independent_sampler(x=stats.norm([0.5, 0.5], 0.5**0.5))


@register_case("structure", x=0.5)
def potential():
    pm.Potential("penalty", -0.5 * (pm.Normal("x") - 1) ** 2)
    return make_independent_sampler(x=stats.norm(0.5, 0.5**0.5))


@register_case("structure", **{"inner::x": 2.0})
def nested():
    with pm.Model("inner"):
        pm.Gamma("x", 4, 2)
    return add_smooth_variable(make_independent_sampler(**{"inner::x": stats.gamma(4, scale=0.5)}))


@register_case("structure", x=0.4, y_unobserved=[0.4])
def imputation():
    pm.Normal("y", pm.Normal("x"), 1, observed=np.array([0.3, np.nan, 0.9]))

    def sample_draws(size, rng):
        x = rng.normal(0.4, 3**-0.5, size)
        return {"x": x, "y_unobserved": x[:, None] + rng.normal(size=(size, 1))}

    return sample_draws


@register_case("structure", float_type="float32", x=[1.5, 4.0])
def single_precision():
    pm.Gamma("x", [3, 8], 2)
    return lambda size, rng: {"x": rng.gamma([3, 8], 0.5, (size, 2)).astype("float32")}


@register_case("structure", x=[1.0, -1.0])
def multivariate_normal():
    covariance = np.array([[1.0, 0.99], [0.99, 1.0]])
    pm.MvNormal("x", [1, -1], covariance)
    return lambda size, rng: {"x": rng.multivariate_normal([1, -1], covariance, size)}


@register_case("structure")
def logistic():
    pm.Bernoulli("y", logit_p=pm.Normal("x") * Y, observed=[1, 0, 1])
    return make_rejection_sampler(
        make_independent_sampler(x=NORMAL), lambda x: special.expit(np.outer(x, abs(Y))).prod(1)
    )


@register_case("structure", x=1 / np.sqrt(np.pi))
def probit():
    pm.Bernoulli("y", pm.math.invprobit(pm.Normal("x")), observed=1)
    return make_independent_sampler(x=stats.skewnorm(1))


@register_case("structure", x=0.5)
def kink():
    pm.AsymmetricLaplace("x", kappa=1, mu=0.5, b=1)
    pm.Laplace("z", 0, 1)
    return make_independent_sampler(x=stats.laplace(0.5), z=stats.laplace())


@register_case("structure")
def sparse_precision():
    adjacency = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
    pm.CAR("x", mu=np.ones(3), W=csr_matrix(adjacency), alpha=0.5, tau=1.0)
    covariance = np.linalg.inv(np.diag([1, 2, 1]) - 0.5 * adjacency)
    return lambda size, rng: {"x": rng.multivariate_normal(np.ones(3), covariance, size)}


@register_case("structure", x=[0.8, 0.8], scale=np.sqrt(2 / np.pi))
def named_dims():
    import pymc.dims

    pm.modelcontext(None).add_coord("group", ["a", "b"])
    pymc.dims.Normal("x", 0.8, pymc.dims.HalfNormal("scale", 1) + 1, dims="group")

    def sample_draws(size, rng):
        scale = np.abs(rng.normal(size=size))
        return {"scale": scale, "x": rng.normal(0.8, scale[:, None] + 1, (size, 2))}

    return sample_draws


# Mixtures, truncation and censoring


@register_case("mixtures", x=2.4)
def two_modes():
    pm.NormalMixture("x", w=[0.2, 0.8], mu=[-4, 4], sigma=1)
    return lambda size, rng: {"x": rng.normal(rng.choice([-4, 4], size, p=[0.2, 0.8]))}


@register_case("mixtures")
def mixture_likelihood():
    weight = pm.Beta("weight", 2, 2)
    pm.NormalMixture("y", w=[weight, 1 - weight], mu=[pm.Normal("x"), 0], sigma=1, observed=Y)

    def compute_likelihood(weight, x):
        first_density = compute_gaussian_kernel((Y - x[:, None])[..., None])
        return (
            weight[:, None] * first_density
            + (1 - weight[:, None]) * compute_gaussian_kernel(Y[:, None])
        ).prod(axis=1)

    return make_rejection_sampler(
        make_independent_sampler(weight=stats.beta(2, 2), x=NORMAL), compute_likelihood
    )


@register_case("truncation", x=stats.truncnorm(-0.5, 2).mean())
def truncated():
    pm.TruncatedNormal("x", 0, 1, lower=-0.5, upper=2)
    return make_independent_sampler(x=stats.truncnorm(-0.5, 2))


@register_case("truncation")
def censored_likelihood():
    noisy = pm.Normal.dist(pm.Normal("x"), 1)
    pm.Censored("y", noisy, lower=-0.4, upper=0.9, observed=Y)
    return make_rejection_sampler(
        make_independent_sampler(x=NORMAL),
        lambda x: (
            4
            * compute_gaussian_kernel(x[:, None] - 0.3)
            * special.ndtr(-0.4 - x)
            * special.ndtr(x - 0.9)
        ),
    )


# Gaussian processes and time series

GP_INPUTS = np.array([[0.0], [1.0], [2.5]])


def compute_gp_covariance(length):
    return np.exp(-0.5 * (GP_INPUTS - GP_INPUTS.T) ** 2 / length[:, None, None] ** 2)


@register_case("processes")
def latent_gp_after_conditional():
    gp = pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, ls=pm.Gamma("length", 8, 8)))
    pm.Normal("y", gp.prior("f", X=GP_INPUTS), 1, observed=Y)
    gp.conditional("f_new", Xnew=GP_INPUTS + 0.5)

    def compute_likelihood(length, f_rotated_):
        factor = np.linalg.cholesky(compute_gp_covariance(length) + 1e-6 * np.eye(3))
        return compute_gaussian_kernel(np.einsum("nij,nj->ni", factor, f_rotated_) - Y)

    prior = make_independent_sampler(
        length=stats.gamma(8, scale=1 / 8), f_rotated_=stats.norm(np.zeros(3))
    )
    return make_rejection_sampler(prior, compute_likelihood)


@register_case("processes")
def marginal_gp():
    gp = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, ls=pm.Gamma("length", 8, 8)))
    gp.marginal_likelihood("y", X=GP_INPUTS, y=Y, sigma=1.0)

    def compute_likelihood(length):
        covariance = compute_gp_covariance(length) + (1 + 1e-6) * np.eye(3)
        return (
            2 * np.exp(-0.5 * np.linalg.inv(covariance) @ Y @ Y) / np.linalg.det(covariance) ** 0.5
        )

    return make_rejection_sampler(
        make_independent_sampler(length=stats.gamma(8, scale=1 / 8)), compute_likelihood
    )


@register_case("processes", x=0.5 * np.arange(4))
def random_walk():
    pm.GaussianRandomWalk("x", mu=0.5, sigma=1, init_dist=pm.Normal.dist(), steps=3)
    return lambda size, rng: {"x": rng.normal([0, 0.5, 0.5, 0.5], 1, (size, 4)).cumsum(axis=1)}


def declare_recursion(rate, step):
    """Declare observations of three iterations of ``step``, starting from 1."""
    states = pytensor.scan(
        step,
        outputs_info=pt.ones((), "float64"),
        non_sequences=rate,
        n_steps=3,
        return_updates=False,
    )
    pm.Normal("y", states, 1, observed=Y)


@register_case("processes")
def scan():
    declare_recursion(pm.Normal("rate", 0, 0.5), lambda state, rate: rate * state)
    prior = make_independent_sampler(rate=stats.norm(0, 0.5))
    return make_rejection_sampler(
        prior, lambda rate: compute_gaussian_kernel(rate[:, None] ** [1, 2, 3] - Y)
    )


@register_case("discontinuities", conditioned="rate")
def jump_inside_scan():
    declare_recursion(
        pm.Normal("rate", 0, 0.5), lambda state, rate: pt.switch(rate > 0.2, state, 0.0)
    )
    prior = make_independent_sampler(rate=stats.norm(0, 0.5))
    return add_smooth_variable(
        make_rejection_sampler(
            prior, lambda rate: compute_gaussian_kernel((rate[:, None] > 0.2) - Y)
        )
    )


# Discrete variables


@register_case("discrete", conditioned="z", x=0.6, z=0.3)
def discrete_beside_continuous():
    pm.Normal("x", 2 * pm.Bernoulli("z", 0.3))

    def sample_draws(size, rng):
        z = rng.binomial(1, 0.3, size)
        return {"z": z, "x": rng.normal(2 * z)}

    return sample_draws


@register_case("discrete", conditioned="z", rate=3.0, z=[3.0, 3.0])
def latent_counts():
    pm.Poisson("z", pm.Gamma("rate", 6, 2), shape=2)

    def sample_draws(size, rng):
        rate = rng.gamma(6, 0.5, size)
        return {"rate": rate, "z": rng.poisson(rate[:, None], (size, 2))}

    return sample_draws


# Hard boundaries, jumps and point masses


@register_case("discontinuities", conditioned="x", x=[0.25, 0.25, 0.5])
def sum_to_one():
    # Deprecated, but existing models still use it.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        pm.Dirichlet("x", [1, 1, 2], default_transform=transforms.sum_to_1)
    return add_smooth_variable(lambda size, rng: {"x": rng.dirichlet([1, 1, 2], size)})


@register_case("discontinuities", conditioned="x", x=1.5)
def mixture_of_uniforms():
    pm.Mixture("x", [0.5, 0.5], [pm.Uniform.dist(0, 1), pm.Uniform.dist(2, 3)], initval=0.5)
    return add_smooth_variable(lambda size, rng: {"x": rng.random(size) + rng.choice([0, 2], size)})


# Stein's identity holds here and in shifted_wald, since the density tends to 0 at the boundary.
@register_case("discontinuities", x=np.exp(2))
def exp_of_normal():
    pm.CustomDist("x", dist=lambda size: pt.exp(pm.Normal.dist(1.5, 1, size=size)))
    return add_smooth_variable(make_independent_sampler(x=stats.lognorm(1, scale=np.exp(1.5))))


@register_case("discontinuities", conditioned="x")
def truncated_gamma():
    pm.Truncated("x", pm.Gamma.dist(1, 1), upper=2)
    return add_smooth_variable(make_independent_sampler(x=stats.truncexpon(2)))


@register_case("discontinuities", x=2.0)
def shifted_wald():
    pm.Wald("x", mu=1, lam=1, alpha=1)
    return add_smooth_variable(make_independent_sampler(x=stats.wald(1)))


@register_case("discontinuities", conditioned="top", top=8 / 7)
def uniform_likelihood():
    pm.Uniform("y", 0, pm.HalfFlat("top"), observed=np.linspace(0.2, 1, 9))
    return add_smooth_variable(make_independent_sampler(top=stats.pareto(8)))


@register_case("discontinuities", conditioned="x y", x=-1 / np.sqrt(np.pi), y=1 / np.sqrt(np.pi))
def boundary_between_two_variables():
    pm.Potential("boundary", pt.switch(pm.Normal("x") < pm.Normal("y"), 0, -np.inf))
    return add_smooth_variable(
        make_rejection_sampler(make_independent_sampler(x=NORMAL, y=NORMAL), lambda x, y: x < y)
    )


@register_case("discontinuities", conditioned="x y")
def excluded_corner():
    pm.Potential("boundary", pt.switch((pm.Normal("x") > 1.5) & (pm.Normal("y") > 1.5), -np.inf, 0))
    prior = make_independent_sampler(x=NORMAL, y=NORMAL)
    return add_smooth_variable(make_rejection_sampler(prior, lambda x, y: (x < 1.5) | (y < 1.5)))


@register_case("discontinuities", conditioned="x")
def boundary_on_one_element():
    pm.Potential("boundary", pt.log(pm.Normal("x", shape=30)[17] < 2.5))
    return add_smooth_variable(
        make_rejection_sampler(
            make_independent_sampler(x=stats.norm(np.zeros(30))), lambda x: x[:, 17] < 2.5
        )
    )


@register_case("discontinuities", x=0.0)
def boundary_in_far_tail():
    pm.Potential("boundary", pt.switch(pm.Normal("x") < 20, 0, -np.inf))
    return make_independent_sampler(x=NORMAL)


@register_case("discontinuities", conditioned="x", x=np.sqrt(2 / np.pi))
def undefined_beyond_a_point():
    pm.Potential("boundary", 1e-12 * pt.sqrt(pm.Normal("x")))
    return add_smooth_variable(make_independent_sampler(x=stats.halfnorm()))


@register_case("discontinuities", conditioned="x")
def point_mass():
    pm.Censored("x", pm.Normal.dist(), lower=-0.5, upper=None)
    return add_smooth_variable(lambda size, rng: {"x": np.maximum(rng.normal(size=size), -0.5)})


@register_case("discontinuities", conditioned="change")
def change_point():
    level = pt.switch(np.arange(3) < pm.Uniform("change", -0.5, 2.5), pm.Normal("early"), 2)
    pm.Normal("y", level, 1, observed=Y)

    def compute_likelihood(change, early):
        return compute_gaussian_kernel(
            np.where(np.arange(3) < change[:, None], early[:, None], 2) - Y
        )

    return make_rejection_sampler(
        make_independent_sampler(change=stats.uniform(-0.5, 3), early=NORMAL), compute_likelihood
    )


@register_case("discontinuities", conditioned="x")
def rounding():
    pm.Normal("y", pt.floor(pm.Normal("x")), 1, observed=0.9)
    return add_smooth_variable(
        make_rejection_sampler(
            make_independent_sampler(x=NORMAL),
            lambda x: compute_gaussian_kernel(np.floor(x)[:, None] - 0.9),
        )
    )


@register_case("discontinuities", conditioned="x", x=0.5)
def draws_on_a_bound():
    pm.Beta("x", 0.1, 0.1)
    return add_smooth_variable(make_independent_sampler(x=stats.beta(0.1, 0.1)))


class BlackBoxOp(Op):
    def make_node(self, x):
        return Apply(self, [x], [pt.dscalar()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(-0.5 * (inputs[0] - 1) ** 2)


@register_case("no gradient", conditioned="x", x=0.5)
def black_box():
    pm.Potential("penalty", BlackBoxOp()(pm.Normal("x")))
    return add_smooth_variable(make_independent_sampler(x=stats.norm(0.5, 0.5**0.5)))


@register_case("no gradient", conditioned="x", x=0.0)
def simulator():
    pm.Simulator("y", lambda rng, x, size: rng.normal(0 * x, 1, size), pm.Normal("x"), observed=Y)
    return add_smooth_variable(make_independent_sampler(x=NORMAL))


class WrongGradientOp(BlackBoxOp):
    def grad(self, inputs, output_gradients):
        return [output_gradients[0] * (1 - inputs[0]) / 2]

    def pullback(self, inputs, _outputs, cotangents):
        """Compute the gradient; PyTensor 3 calls this method in place of ``grad``."""
        return self.grad(inputs, cotangents)


@register_case("no gradient", conditioned="x", x=0.5)
def wrong_gradient():
    pm.Potential("penalty", WrongGradientOp()(pm.Normal("x")))
    return add_smooth_variable(make_independent_sampler(x=stats.norm(0.5, 0.5**0.5)))


# Difficult geometry


@register_case("heavy tails", x=[0.0, 0.0])
def student_t():
    pm.StudentT("x", nu=[3, 5])
    return make_independent_sampler(x=stats.t([3, 5]))


@register_case("heavy tails", smooth=2.0)
def cauchy():
    pm.Cauchy("x", 0, 1)
    return add_smooth_variable(make_independent_sampler(x=stats.cauchy()))


@register_case("heavy tails", smooth=2.0)
def half_cauchy():
    pm.HalfCauchy("x", 1)
    return add_smooth_variable(make_independent_sampler(x=stats.halfcauchy()))


@register_case("difficult geometry", v=0.0, x=[0.0, 0.0])
def funnel():
    pm.Normal("x", 0, pt.exp(pm.Normal("v", 0, 1.5) / 2), shape=2)

    def sample_draws(size, rng):
        v = rng.normal(0, 1.5, size)
        return {"v": v, "x": rng.normal(size=(size, 2)) * np.exp(v / 2)[:, None]}

    return sample_draws


@register_case("difficult geometry", x=0.0, y=1.0)
def banana():
    pm.Normal("y", pm.Normal("x") ** 2, 0.5)

    def sample_draws(size, rng):
        x = rng.normal(size=size)
        return {"x": x, "y": rng.normal(x**2, 0.5)}

    return sample_draws


@register_case("difficult geometry", x=[0.3, 0.6])
def very_skewed():
    pm.Gamma("x", [0.3, 0.6], 1)
    return make_independent_sampler(x=stats.gamma([0.3, 0.6]))


# The remaining continuous distributions of PyMC, sampled with pm.draw

DISTRIBUTIONS = {
    "AR": {"rho": [0.6], "sigma": 1.0, "init_dist": pm.Normal.dist(), "steps": 2},
    "ChiSquared": {"nu": 3},
    "ExGaussian": {"mu": 0, "sigma": 1, "nu": 2},
    "GARCH11": {"omega": 1.0, "alpha_1": 0.2, "beta_1": 0.3, "initial_vol": 1.0, "steps": 2},
    "Gumbel": {"mu": 0, "beta": 2},
    "HalfStudentT": {"nu": 6, "sigma": 1},
    "Interpolated": {"x_points": np.array([0.0, 1, 3]), "pdf_points": np.array([1.0, 2, 0.5])},
    "InverseGamma": {"alpha": 7, "beta": 2},
    "KroneckerNormal": {"mu": np.ones(4), "covs": [np.eye(2) + 0.5, np.eye(2) + 1]},
    "Kumaraswamy": {"a": 2, "b": 3},
    "LogNormal": {"mu": 0, "sigma": 0.5},
    "Logistic": {"mu": 1, "s": 2},
    "LogitNormal": {"mu": 1, "sigma": 1},
    "MatrixNormal": {"mu": np.ones((2, 2)), "rowcov": np.eye(2) + 1, "colcov": np.eye(2) + 0.5},
    "Moyal": {"mu": 0, "sigma": 1},
    "MvStudentT": {"nu": 6, "mu": np.ones(2), "scale": np.eye(2) + 1},
    "Pareto": {"alpha": 7, "m": 2},
    "Rice": {"nu": 2, "sigma": 1},
    "SkewNormal": {"alpha": 4},
    "SkewStudentT": {"a": 6, "b": 4},
    "StickBreakingWeights": {"alpha": 2.0, "K": 2},
    "Triangular": {"lower": 0, "c": 1, "upper": 3},
    "Wald": {"mu": 1, "lam": 3},
    "Weibull": {"alpha": 1.5, "beta": 2},
}


def declare_distribution(name, parameters):
    """Declare the distribution ``name``, and return a sampler that calls ``pm.draw``."""
    distribution = getattr(pm, name)
    distribution("x", **parameters)

    def sample_draws(size, rng):
        batch = distribution.dist(**parameters, size=size)
        return {"x": pm.draw(batch, random_seed=rng, mode="FAST_COMPILE")}

    return sample_draws


for name, parameters in DISTRIBUTIONS.items():
    CASES[name] = Case(
        partial(declare_distribution, name, parameters), "distributions", set(), {}, "float64"
    )
