"""Identify the model that was sampled, from its log density and scores at a few draws."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
import xarray as xr

from pymc_stein.errors import ModelMismatchError, SteinError, wrap_errors
from pymc_stein.groups.container import Container, read_group
from pymc_stein.groups.read import read_draws
from pymc_stein.groups.stored_results import read_scores
from pymc_stein.model.model_validation import MODEL_MISMATCH_HINT, measure_logp_mismatch
from pymc_stein.model.reordering import find_ambiguous_dims, restore_sampled_order
from pymc_stein.model.scores import ModelScores
from pymc_stein.model.signature import compute_model_signature, fingerprint_model, hash_value
from pymc_stein.model.stored_data import copy_with_data, describe_restored_data, find_data_changes
from pymc_stein.model.variables import get_library_hint, get_sampled_variables
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.scoring.score_cache import (
    evaluate_with_cached_density,
    get_cache,
    get_matching_value,
)
from pymc_stein.runtime.slicing import subsample_evenly

logger = logging.getLogger("pymc_stein")

PROBE_DRAW_COUNT = 64
MAX_PROBE_CHAIN_COUNT = 4
# A mismatch is in units of its tolerance. No other candidate is evaluated below this one.
EXACT_MISMATCH = 1e-6
UNRECOVERABLE_DATA_NOTE = (
    "The model's data have changed since the scores were stored, and idata does not hold the "
    "original values. The stored scores were used; only fn uses the current data."
)


class VerifiedModel(NamedTuple):
    """The model that gives the stored scores, unless its data are lost, and a report note."""

    model: pm.Model | None
    data_note: str


@dataclass
class ModelProbe:
    """Compare candidate models with what ``idata`` stores about the posterior.

    The draws may be chunked: only the probed ones are loaded.
    """

    context: PosteriorContext

    @property
    def idata(self) -> Container:
        return self.context.idata

    @property
    def posterior(self) -> xr.Dataset:
        return self.context.posterior

    @cached_property
    def scores(self) -> xr.Dataset | None:
        """Read the stored scores of the posterior, if there are any."""
        return read_scores(self.idata, self.posterior, 0)

    @cached_property
    def indices(self) -> dict[str, np.ndarray]:
        """Select the probed indices along ``chain`` and ``draw``."""
        chains = subsample_evenly(np.arange(self.posterior.sizes["chain"]), MAX_PROBE_CHAIN_COUNT)
        draw_count = PROBE_DRAW_COUNT // len(chains)
        draws = subsample_evenly(np.arange(self.posterior.sizes["draw"]), draw_count)
        return {"chain": chains, "draw": draws}

    def find_model(self, model: pm.Model) -> pm.Model:
        """Return a copy with the stored data if they reproduce the log density, else ``model``.

        Posterior prediction can overwrite the stored data, so they are never trusted untested.
        """
        restored = self.restore_data(model)
        if restored is None:
            return model
        for measure in (self.measure_sampler_mismatch, self.measure_score_mismatch):
            mismatch = measure(restored)
            if mismatch <= 1:
                is_best = mismatch < EXACT_MISMATCH or mismatch <= measure(model)
                return restored if is_best else model
        return model

    def verify_model(self, model: pm.Model) -> VerifiedModel:
        """Raise ``ModelMismatchError`` unless ``model`` gives the stored scores, up to its data."""
        candidate = self.find_model(model)
        if self.scores is None or self.measure_score_mismatch(candidate) <= 1:
            return VerifiedModel(candidate, describe_restored_data(candidate))
        attrs = self.scores.attrs
        current = fingerprint_model(candidate, get_sampled_variables(candidate, self.posterior))
        if (
            current is not None
            and current.graph == attrs.get("graph_fingerprint")
            and current.data != attrs.get("data_fingerprint")
        ):
            return VerifiedModel(None, UNRECOVERABLE_DATA_NOTE)
        raise ModelMismatchError(
            "The model does not give the log density and scores in idata.stein_scores, with its "
            "own data or with those stored in idata, so a prior, the likelihood or a constant "
            f"differs. {MODEL_MISMATCH_HINT} If the stored scores are wrong, replace them with "
            f"pymc_stein.compute_scores(idata, model).{get_library_hint(self.posterior)}"
        )

    def restore_data(self, model: pm.Model) -> pm.Model | None:
        """Return a copy of ``model`` with the stored data, or ``None`` if it has them already."""
        constant_data = read_group(self.idata, "constant_data") or xr.Dataset()
        observed_data = read_group(self.idata, "observed_data") or xr.Dataset()
        changes = find_data_changes(model, constant_data, observed_data, self.posterior)
        if changes is None:
            return None
        # Returning the same copy lets the next call reuse its scores.
        digests = {variable: hash_value(value) for variable, value in changes.values.items()}
        key = [compute_model_signature(model), dict(model.named_vars), digests, changes.coords]
        cache = get_cache(self.idata)
        restored = get_matching_value(cache.restored_model, key)
        if restored is None:
            try:
                restored = copy_with_data(model, changes)
            except TypeError as error:
                logger.debug("The stored data do not fit the types of the model's: %s", error)
                return None
            cache.restored_model = key, restored
        return restored

    def measure_sampler_mismatch(self, model: pm.Model) -> float:
        """Compare ``model`` with the log density in ``sample_stats``. Above 1, they differ."""
        stats = read_draws(self.idata, "sample_stats")
        if stats is None or (scores := self.evaluate_model(model)) is None:
            return np.inf
        mismatch = measure_logp_mismatch(stats, scores.draws, *scores.get_sampler_logp())
        return np.inf if mismatch is None else mismatch

    def measure_score_mismatch(self, model: pm.Model) -> float:
        """Compare ``model`` with the stored scores. Above 1, they differ."""
        if self.scores is None or (scores := self.evaluate_model(model)) is None:
            return np.inf
        return scores.measure_mismatch(self.scores.isel(self.indices).compute())

    def evaluate_model(self, model: pm.Model) -> ModelScores | None:
        """Evaluate ``model`` at the probed draws, or return ``None`` if it fails there."""
        try:
            with wrap_errors("The model fails at the stored draws", MODEL_MISMATCH_HINT):
                variables = get_sampled_variables(model, self.posterior)
                # The probed draws alone are too few to resolve ambiguous labels.
                draws = restore_sampled_order(model, self.posterior[[rv.name for rv in variables]])
                dims = {
                    dim
                    for rv in variables
                    for dim in find_ambiguous_dims(model, rv, draws[rv.name])
                }
                probed = draws.drop_vars(dims).isel(self.indices).compute()
                return evaluate_with_cached_density(self.context, model, probed)
        except SteinError as error:
            logger.debug("A candidate for the sampled model was rejected: %s", error)
            return None


def require_sampled_model(context: PosteriorContext, model: pm.Model) -> pm.Model:
    """Return ``model`` with the data that were fitted, for functions that need its density.

    Raise ``ModelMismatchError`` if scores are stored and no available data reproduce them.
    """
    sampled = ModelProbe(context).verify_model(model.root).model
    if sampled is None:
        raise ModelMismatchError(
            "The model's data have changed since the scores were stored, and idata does not hold "
            "the original values. This function needs the log density itself, so put the data "
            "back with pm.set_data."
        )
    return sampled
