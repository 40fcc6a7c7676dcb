"""Check the model and its data against what the sampler stored in ``idata``."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import Variable, ancestors

from pymc_stein.errors import ModelMismatchError
from pymc_stein.graphs.inspect import is_continuous
from pymc_stein.groups.read import select_matching_draws
from pymc_stein.internals import find_constants, find_observations
from pymc_stein.model.quantities.quantity_graphs import QuantityGraphs
from pymc_stein.model.reordering import find_ambiguous_dims, iterate_orderings
from pymc_stein.model.variables import get_library_hint, to_model_order

MODEL_MISMATCH_HINT = (
    "Pass the model that was sampled. If pm.set_data has changed it, put the data back, or call "
    "pymc_stein.compute_scores before changing them."
)
# Statistics of step methods other than HMC. If one is present, lp may have been recorded in the
# middle of a compound step.
NON_HMC_STATS = ("accept", "accepted", "nstep_in", "p_jump", "scaling")
# A lower value rejects samplers that round; a higher one misses a changed prior.
LOGP_TOLERANCE = 0.02
# These two are relative to the largest stored magnitude.
DATA_TOLERANCE = 1e-6
DETERMINISTIC_TOLERANCE = 1e-3


def read_sampler_logp(stats: xr.Dataset, posterior: xr.Dataset) -> xr.DataArray | None:
    """Read the log density that the sampler stored for ``posterior``, as (chain, draw)."""
    matching_stats = select_matching_draws(stats, posterior)
    if matching_stats is None:
        return None
    for name in ("lp", "logp"):
        if name in matching_stats:
            return matching_stats[name] if matching_stats[name].ndim == 2 else None
    return None


def measure_logp_mismatch(
    stats: xr.Dataset, posterior: xr.Dataset, logp: np.ndarray, rounding_error: np.ndarray
) -> float | None:
    """Compare ``logp`` with the log density that the sampler stored.

    Parameters
    ----------
    stats, posterior : Dataset
        The groups ``sample_stats`` and ``posterior``.
    logp : ndarray of shape (chain × draw,)
        The model's log density in the sampler's space; NaN for draws that cannot be compared.
    rounding_error : ndarray of shape (chain × draw,)
        A bound on the rounding error of ``logp``.

    Returns
    -------
    float or None
        The 95th percentile of the difference, in units of the tolerance, so that a value above 1
        is a mismatch. ``None`` if ``stats`` has no usable log density.
    """
    sampler_logp = read_sampler_logp(stats, posterior)
    if sampler_logp is None:
        return None
    stored_logp = sampler_logp.values.ravel().astype(float)
    is_usable = np.isfinite(stored_logp) & np.isfinite(logp)
    if is_usable.sum() < 2 or np.ptp(stored_logp[is_usable]) == 0:
        return None
    # Samplers differ in the additive constant, and NumPyro also in the sign.
    differences = logp[is_usable] - np.outer([1, -1], stored_logp[is_usable])
    differences = np.abs(differences - np.median(differences, axis=1, keepdims=True))
    ratios = differences / (LOGP_TOLERANCE + rounding_error[is_usable])
    return float(np.quantile(ratios, 0.95, axis=1, method="higher").min())


def verify_stored_logp(
    stats: xr.Dataset | None,
    posterior: xr.Dataset,
    variables: Sequence[Variable],
    logp: np.ndarray,
    rounding_error: np.ndarray,
) -> bool:
    """Return whether the sampler's log density confirms the model of the free ``variables``.

    The other arguments are as in `measure_logp_mismatch`. Return ``False`` if the comparison is
    inconclusive, and raise `ModelMismatchError` if it shows a different model.
    """
    if stats is None:
        return False
    stored_logp = read_sampler_logp(stats, posterior)
    mismatch = measure_logp_mismatch(stats, posterior, logp, rounding_error)
    if stored_logp is None or mismatch is None:
        return False
    if mismatch <= 1:
        return True
    has_discrete = not all(map(is_continuous, variables))
    is_compound_step = has_discrete or any(name in stats for name in NON_HMC_STATS)
    # A posterior that was sliced without its sample_stats may also have been relabeled.
    was_sliced = stored_logp.shape != stats[stored_logp.name].shape
    if is_compound_step or was_sliced:
        return False
    raise ModelMismatchError(
        "The model's log density at these draws is not the one that the sampler stored in "
        f"sample_stats.{stored_logp.name}, so the model, its data or the draws have changed since "
        f"sampling. {MODEL_MISMATCH_HINT} If a custom step method updated some variables after "
        f"NUTS, delete sample_stats.{stored_logp.name}.{get_library_hint(posterior)}"
    )


def check_data(model: pm.Model, stored_data: Mapping[Hashable, xr.DataArray]) -> None:
    """Raise `ModelMismatchError` if data that the log density uses differ from ``stored_data``."""
    observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    density_inputs = ancestors(model.basic_RVs + model.potentials + observations)
    used_names = {variable.name for variable in density_inputs}
    for name, current in (find_constants(model) | find_observations(model)).items():
        variable = model.named_vars.get(name)
        if variable is None or name not in used_names or name not in stored_data:
            continue
        if not matches_stored_values(model, variable, stored_data[name], current, DATA_TOLERANCE):
            raise ModelMismatchError(
                f"The model's data {name!r} differ from those stored with the draws. "
                f"{MODEL_MISMATCH_HINT}"
            )


def check_deterministics(model: pm.Model, last_draw: xr.Dataset) -> None:
    """Raise `ModelMismatchError` if a Deterministic differs from its value in ``last_draw``.

    Only the Deterministics that the log density depends on are recomputed.
    """
    density_inputs = set(ancestors(model.basic_RVs + model.potentials))
    # A Deterministic is a named copy of its input, and the model may use either.
    deterministics = {
        variable.name: variable
        for variable in model.deterministics
        if variable.name in last_draw and density_inputs & {variable, *variable.owner.inputs}
    }
    if not deterministics:
        return
    for name, current in QuantityGraphs(model, deterministics, last_draw).evaluate_draws().items():
        if not matches_stored_values(
            model, deterministics[name], last_draw[name], current, DETERMINISTIC_TOLERANCE
        ):
            raise ModelMismatchError(
                f"The model gives other values for {name!r} than those stored with "
                f"the draws. {MODEL_MISMATCH_HINT}{get_library_hint(last_draw)}"
            )


def matches_stored_values(
    model: pm.Model, variable: Variable, stored: xr.DataArray, current: np.ndarray, tolerance: float
) -> bool:
    """Return whether the ``stored`` values of ``variable`` equal its ``current`` ones.

    Every ordering of the ambiguous dims is tried. ``tolerance`` is relative to the largest stored
    magnitude.
    """
    orderings = iterate_orderings(stored, list(find_ambiguous_dims(model, variable, stored)))
    return any(
        is_close(to_model_order(model, variable, ordering).values, current, tolerance)
        for ordering in orderings
    )


def is_close(stored: np.ndarray, current: np.ndarray, tolerance: float) -> bool:
    """Return whether the flattened arrays agree within ``tolerance × max|stored|``."""
    stored = np.ravel(stored).astype(float)
    current = np.ravel(current).astype(float)
    if len(stored) != len(current):
        return False
    absolute_tolerance = tolerance * np.abs(stored[np.isfinite(stored)]).max(initial=0)
    return np.allclose(stored, current, rtol=0, atol=absolute_tolerance, equal_nan=True)
