"""Random posteriors of independent variables, and random quantities whose means are known."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import signal, special, stats

from tests.support.helpers import make_idata

# Means are sums over this grid of normal quantiles, which is wide enough for the heavy tails.
EDGES = np.linspace(-13, 13, 260_001)
GRID = (EDGES[1:] + EDGES[:-1]) / 2
MASSES = stats.norm.pdf(GRID) / stats.norm.pdf(GRID).sum()


def sample_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def define_family(distribution, sample_arguments, build_reference):
    """Return a function ``rng -> (PyMC distribution, its arguments, the same in SciPy)``."""

    def sample_family(rng):
        arguments = sample_arguments(rng)
        return distribution, arguments, build_reference(*arguments)

    return sample_family


FAMILIES = {
    "normal": define_family(
        pm.Normal, lambda rng: (rng.uniform(-5, 5), 1), lambda mean, _: stats.norm(mean)
    ),
    "gamma": define_family(
        pm.Gamma, lambda rng: (sample_log_uniform(rng, 0.5, 30), 1), lambda a, _: stats.gamma(a)
    ),
    "inverse gamma": define_family(
        pm.InverseGamma, lambda rng: (rng.uniform(2.5, 8), 1), lambda a, _: stats.invgamma(a)
    ),
    "lognormal": define_family(
        pm.LogNormal, lambda rng: (0, rng.uniform(0.2, 1.2)), lambda _, s: stats.lognorm(s)
    ),
    "student": define_family(pm.StudentT, lambda rng: (rng.uniform(2.5, 10),), stats.t),
    "beta": define_family(pm.Beta, lambda rng: np.exp(rng.uniform(-0.3, 3, 2)), stats.beta),
    "gumbel": define_family(pm.Gumbel, lambda rng: (0, 1), lambda *_: stats.gumbel_r()),
    "weibull": define_family(
        pm.Weibull, lambda rng: (rng.uniform(0.7, 3), 1), lambda c, _: stats.weibull_min(c)
    ),
}


def compute_quantile(distribution, z):
    """Map standard normal quantiles ``z`` to ``distribution``, accurately in both tails."""
    low = distribution.ppf(special.ndtr(z))
    high = distribution.isf(special.ndtr(-z))
    return np.where(z < 0, low, high)


def generate_functions(distribution, rng):
    """Return functions by kind, of a value ``v`` and a module ``xp`` (NumPy or PyTensor)."""
    low, center, high = compute_quantile(distribution, np.array([-1.0, 0, 1]))
    scale = (high - low) / 2
    sign = rng.choice([-1, 1])
    magnitude = sample_log_uniform(rng, 0.5, 30)
    # The thresholds lie on the grid's edges, so that the mean of a step function is exact.
    near, far = (
        float(compute_quantile(distribution, sign * np.round(rng.uniform(*z_range), 3)))
        for z_range in ((0, 2.3), (2.7, 4.5))
    )
    slope = sample_log_uniform(rng, 0.5, 4)
    offset = rng.uniform(0, 10)
    return {
        "mean": lambda v, xp: v,
        "square": lambda v, xp: v**2,
        "smooth": lambda v, xp: xp.arcsinh((v - center) / scale) + xp.cos((v - center) / scale / 2),
        "probability": lambda v, xp: sign * (v - near) > 0,
        "rare event": lambda v, xp: sign * (v - far) > 0,
        "step": lambda v, xp: v + magnitude * scale * (sign * (v - near) > 0),
        "far step": lambda v, xp: v + magnitude * scale * (sign * (v - far) > 0),
        "kink": lambda v, xp: xp.maximum(sign * (v - near), 0),
        "far kink": lambda v, xp: v + magnitude * xp.maximum(sign * (v - far), 0),
        "far sigmoid": lambda v, xp: v + magnitude * scale * xp.tanh(5 * sign * (v - far) / scale),
        "bounded": lambda v, xp: (
            50 + 50 * xp.tanh((sign * slope * (v - center) / scale - offset) / 2)
        ),
    }


@dataclass
class ModelQuantityPairs:
    """A model of independent variables, with quantities and their exact means.

    ``fn`` and ``truth`` map each kind of quantity to its graph and its mean. ``family`` is that of
    the first variable, and ``correlation`` is the lag-one autocorrelation of the chains on the
    standard normal scale.
    """

    model: pm.Model
    distributions: dict
    correlation: float
    family: str
    fn: dict
    truth: dict

    @classmethod
    def from_rng(cls, rng, family=None):
        families = rng.choice(list(FAMILIES), rng.choice([1, 2, 3, 6]))
        families = [family or str(families[0]), *families[1:]]
        distributions = {}
        with pm.Model() as model:
            for index, name in enumerate(families):
                distribution, arguments, distributions[f"x{index}"] = FAMILIES[name](rng)
                distribution(f"x{index}", *arguments)
        variables = model.free_RVs
        values = [
            compute_quantile(distributions[variable.name], GRID) for variable in variables[:2]
        ]
        functions = generate_functions(distributions["x0"], rng)
        fn = {kind: function(variables[0], pt) for kind, function in functions.items()}
        truth = {kind: MASSES @ function(values[0], np) for kind, function in functions.items()}
        if len(variables) > 1:
            fn["product"] = fn["smooth"] * variables[1]
            truth["product"] = truth["smooth"] * (MASSES @ values[1])
        return cls(model, distributions, rng.choice([0, 0, 0.4, 0.7]), families[0], fn, truth)

    def sample_idata(self, chain_count, draw_count, rng):
        noise = rng.normal(size=(len(self.distributions), chain_count, draw_count))
        noise[..., 1:] *= np.sqrt(1 - self.correlation**2)
        probits = signal.lfilter([1], [1, -self.correlation], noise)
        pairs = zip(self.distributions.items(), probits, strict=True)
        return make_idata(
            {name: compute_quantile(marginal, z.ravel()) for (name, marginal), z in pairs},
            chains=chain_count,
        )
