"""Compute the prior probability of the region that the transforms map to the unconstrained space.

PyMC does not rescale a prior that a transform truncates, so an evidence is divided by this mass.
Each factor comes from quadrature, and is checked against the accepted fraction of prior draws.
"""

import logging
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import pymc as pm
import scipy
import xarray as xr
from pytensor.graph import Variable, ancestors

from pymc_stein.errors import wrap_errors
from pymc_stein.model.evidence.priors import TRUNCATION_HINT, Prior
from pymc_stein.model.evidence.quadrature import LogMass, Quadrature
from pymc_stein.model.evidence.simulation import Simulation, simulate_priors
from pymc_stein.model.normalization import (
    raise_evidence_error,
    require_normalized,
    require_normalized_likelihood,
)
from pymc_stein.model.variables import read_values
from pymc_stein.runtime.slicing import subsample_evenly

logger = logging.getLogger(__name__)

PILOT_DRAW_COUNT = 2000
SIMULATION_DRAW_COUNT = 400_000
PROBE_DRAW_COUNT = 4
MIN_ACCEPTED_COUNT = 100
MIN_CHECK_P_VALUE = 1e-5
MAX_DEGENERATE_FRACTION = 1e-3
LOG_MASS_TOLERANCE = 1e-9
# Raised by a distribution with no CDF or no sampler, or by a sampler for extreme parameters.
EVALUATION_ERRORS = (NotImplementedError, ValueError, OverflowError)


class MassFactor(NamedTuple):
    """One factor of the prior mass.

    Attributes
    ----------
    names : tuple of str
        The truncated variables whose joint mass it is.
    log_mass, error : float
        The logarithm of the mass, and its quadrature error or Monte Carlo standard error.
    draw_count : int
        The number of simulated draws, or 0 if it comes from quadrature.
    is_hierarchical : bool
        Whether the simulation involved more than one variable.
    """

    names: tuple[str, ...]
    log_mass: float
    error: float
    draw_count: int = 0
    is_hierarchical: bool = False


def compute_prior_mass(
    model: pm.Model, variables: Sequence[Variable], draws: xr.Dataset, rng: np.random.Generator
) -> list[MassFactor]:
    """Compute the factors of the prior mass that differ from one.

    ``variables`` are the sampled ones, parents first, and ``draws`` their posterior. A density
    that lacks its constant, or a mass that cannot be estimated, raises ``SteinError``.
    """
    require_normalized_likelihood(model)
    priors = [Prior.from_variable(model, rv) for rv in variables]
    for prior in priors:
        require_normalized(model, prior.rv, prior.distribution)
    truncated = [prior for prior in priors if prior.may_be_truncated()]
    factors = {}
    for prior in truncated:
        with wrap_errors(f"The prior mass of {prior.rv.name!r} is not known", TRUNCATION_HINT):
            pilot = run_pilot_simulation(select_ancestors(priors, [prior]), truncated, rng)
            log_mass = integrate_constant_mass(prior, pilot, draws)
        if log_mass is not None and agrees_with_simulation(log_mass, pilot):
            factors[prior] = MassFactor((prior.rv.name,), log_mass.value, log_mass.error)
    # A mass that depends on the parents is not a separate factor, nor are its ancestors' masses.
    joint_priors = select_ancestors(priors, [prior for prior in truncated if prior not in factors])
    result = [factor for prior, factor in factors.items() if prior not in joint_priors]
    for group in split_independent(joint_priors):
        result.append(simulate_mass(group, [prior for prior in truncated if prior in group], rng))
    return [factor for factor in result if abs(factor.log_mass) > LOG_MASS_TOLERANCE]


def select_ancestors(priors: Sequence[Prior], targets: Sequence[Prior]) -> list[Prior]:
    """Select the ``targets`` and their ancestors from ``priors``, in the same order."""
    required = set(ancestors([prior.rv for prior in targets]))
    return [prior for prior in priors if prior.rv in required]


def split_independent(priors: Sequence[Prior]) -> list[list[Prior]]:
    """Split ``priors`` into the connected components of their parent relation."""
    if not priors:
        return []
    is_parent = np.array([[other.rv in prior.parents for other in priors] for prior in priors])
    group_count, labels = scipy.sparse.csgraph.connected_components(is_parent, directed=False)
    return [list(compress(priors, labels == label)) for label in range(group_count)]


def run_pilot_simulation(
    priors: Sequence[Prior], truncated: Sequence[Prior], rng: np.random.Generator
) -> Simulation:
    """Simulate a few draws of ``priors``. The result is empty if PyMC cannot draw them."""
    try:
        return simulate_priors(priors, truncated, PILOT_DRAW_COUNT, rng)
    except EVALUATION_ERRORS as error:
        logger.debug("The prior of %r cannot be simulated: %s", priors[-1].rv.name, error)
        return Simulation({}, draw_count=0, tested_count=0, accepted_count=0, degenerate_count=0)


def integrate_constant_mass(prior: Prior, pilot: Simulation, draws: xr.Dataset) -> LogMass | None:
    """Integrate ``prior``. Return None if that fails, or if the mass depends on its parents.

    The parents take values from the prior draws in ``pilot`` too: the posterior ``draws`` may all
    lie where the truncation has no effect.
    """
    try:
        quadrature = Quadrature(prior.reduce_to_scales())
        if not prior.parents:
            (log_mass,) = quadrature.integrate({}, 1)
            return log_mass if np.isfinite(log_mass).all() else None
        indices = subsample_evenly(np.arange(draws.sizes["draw"]), PROBE_DRAW_COUNT)
        arrays = read_values(prior.model, prior.parents, draws.isel(chain=[0], draw=indices))
        masses = quadrature.integrate(dict(zip(prior.parents, arrays, strict=True)), len(indices))
        if not np.isfinite(masses).all():
            return None
        if pilot.accepted_count:
            limit = PROBE_DRAW_COUNT if quadrature.ordered else pilot.accepted_count
            probes = {rv: pilot.values[rv][:limit] for rv in prior.parents}
            masses += quadrature.integrate(probes, min(limit, pilot.accepted_count))
    except EVALUATION_ERRORS as error:
        logger.debug("The prior of %r cannot be integrated: %s", prior.rv.name, error)
        return None
    first = masses[0]
    if first.value > -LOG_MASS_TOLERANCE and not pilot.accepted_count:
        return None
    # A NaN, from a prior draw that overflowed, compares as no difference.
    is_varying = any(
        abs(mass.value - first.value) > LOG_MASS_TOLERANCE + mass.error + first.error
        for mass in masses
    )
    return None if is_varying else first


def agrees_with_simulation(log_mass: LogMass, pilot: Simulation) -> bool:
    """Test the accepted fraction of the last prior in ``pilot`` against ``log_mass``."""
    if (
        not pilot.tested_count
        or pilot.degenerate_count > MAX_DEGENERATE_FRACTION * pilot.draw_count
    ):
        return True
    mass = min(np.exp(log_mass.value), 1.0)
    p_value = scipy.stats.binomtest(pilot.accepted_count, pilot.tested_count, mass).pvalue
    if p_value < MIN_CHECK_P_VALUE:
        fraction = pilot.accepted_count / pilot.tested_count
        logger.debug("Quadrature gives a prior mass of %.4g, and simulation %.4g.", mass, fraction)
    return p_value >= MIN_CHECK_P_VALUE


def simulate_mass(
    priors: Sequence[Prior], truncated: Sequence[Prior], rng: np.random.Generator
) -> MassFactor:
    """Estimate the joint mass of the ``truncated`` among ``priors`` by rejection sampling."""
    last_prior = truncated[-1]
    inputs = set(ancestors([prior.rv for prior in truncated]))
    for observed in last_prior.model.observed_RVs:
        if observed in inputs:
            cause = (
                f"its transform may truncate its prior, which depends on the data {observed.name!r}"
            )
            raise_evidence_error(last_prior.rv, cause, TRUNCATION_HINT)
    with wrap_errors(f"The prior of {last_prior.rv.name!r} cannot be simulated", TRUNCATION_HINT):
        simulation = simulate_priors(priors, truncated, SIMULATION_DRAW_COUNT, rng)
    accepted_count = simulation.accepted_count
    if accepted_count < MIN_ACCEPTED_COUNT:
        cause = (
            f"{accepted_count} of {simulation.draw_count:,} prior draws are in the range of its "
            f"transform, and an estimate of that fraction needs at least {MIN_ACCEPTED_COUNT}"
        )
        raise_evidence_error(last_prior.rv, cause, TRUNCATION_HINT)
    if simulation.degenerate_count > MAX_DEGENERATE_FRACTION * accepted_count:
        cause = (
            f"{simulation.degenerate_count:,} of {simulation.draw_count:,} prior draws overflow or "
            "round to a bound, so the fraction in the range of its transform is not known"
        )
        raise_evidence_error(last_prior.rv, cause, "Use a less diffuse prior.")
    fraction = accepted_count / simulation.draw_count
    return MassFactor(
        names=tuple(prior.rv.name for prior in truncated),
        log_mass=float(np.log(fraction)),
        error=float(np.sqrt((1 - fraction) / accepted_count)),
        draw_count=simulation.draw_count,
        is_hierarchical=len(priors) > 1,
    )
