"""A step method and a distribution, each with a correct and an incorrect variant."""

import numpy as np
import pymc as pm
from pymc.step_methods.arraystep import ArrayStep, metrop_select


class MultiplicativeStep(ArrayStep):
    """A Metropolis step that multiplies a positive variable by a log-normal factor.

    The proposal is asymmetric, so the step is incorrect with ``hastings=False``.
    """

    def __init__(self, vars, hastings=True, model=None):
        self.hastings = hastings
        super().__init__(vars, [pm.modelcontext(model).compile_logp()])

    def astep(self, current, logp):
        log_factor = 0.5 * self.rng.normal(size=current.data.shape)
        proposal = current._replace(data=current.data * np.exp(log_factor))
        log_ratio = logp(proposal) - logp(current)
        if self.hastings:
            log_ratio = log_ratio + log_factor.sum()
        return metrop_select(log_ratio, proposal, current, rng=self.rng)[0], [{}]


def build_count_model(rows=5):
    with pm.Model() as model:
        rate = pm.Gamma("rate", 3, 1, default_transform=None)
        pm.Poisson("y", rate, observed=np.ones(rows, int))
    return model


def build_regression_model(row_count=5):
    with pm.Model() as model:
        beta = pm.Normal("beta", shape=2)
        sigma = pm.Gamma("sigma", 5, 5)
        pm.Normal(
            "y",
            beta[0] + beta[1] * np.linspace(-1, 1, row_count),
            sigma,
            observed=np.zeros(row_count),
        )
    return model


def build_custom_model(shift=0.0, scale=1.0, row_count=5):
    """Build a unit normal whose draws match its logp only if ``shift=0`` and ``scale=1``."""

    def logp(value, mu):
        return pm.logp(pm.Normal.dist(mu), value)

    def random(mu, rng=None, size=None):
        return rng.normal(mu + shift, scale, size=size)

    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("mu"), logp=logp, random=random, observed=np.zeros(row_count))
    return model
