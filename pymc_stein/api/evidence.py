"""The evidence for a model, and Bayes factors between models."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from pymc_stein.errors import SteinError, wrap_errors
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.groups.container import Container, replace_groups
from pymc_stein.groups.fingerprints import make_fingerprinter, read_current_group
from pymc_stein.groups.read import require_draws
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.model.variables import get_sampled_variables
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.evidence import compute_evidence
from pymc_stein.results.evidence import Evidence
from pymc_stein.results.report import log_report
from pymc_stein.runtime.progress import show_progress


class EvidenceRecord(NamedTuple):
    """The fields of an ``Evidence`` that a comparison reads."""

    value: float
    mcse: float
    observations: str
    likelihood_data: str | None


@show_progress
def log_evidence(
    idata: Container,
    model: AnyModel = None,
    *,
    random_seed: int | np.random.Generator | None = None,
    extend_inferencedata: bool = True,
    progressbar: bool = True,
    backend: Backend = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> Evidence:
    """Estimate the log marginal likelihood from the posterior draws, by bridge sampling.

    Parameters
    ----------
    idata, model
        As in :func:`stein_thin`, but stored scores cannot replace the model.
    random_seed
        For the new points at which the density is evaluated, and for any prior draws.
    extend_inferencedata
        Whether to write the result into ``idata``, as the group ``evidence``.
    progressbar, backend, compile_kwargs
        As in :func:`stein_thin`.

    Examples
    --------
    With no observations, the evidence is one.

    >>> abs(log_evidence(idata, model, random_seed=0).value) < 1e-6
    True
    """
    context = PosteriorContext.from_arguments(
        idata, model, backend, compile_kwargs, allow_chunked=True
    )
    root_model = context.require_model("log_evidence")
    with wrap_errors(f"random_seed={random_seed!r} is no seed", "Give an integer, or None."):
        rng = np.random.default_rng(random_seed)
    result = compute_evidence(context, root_model, rng)
    if extend_inferencedata:
        free_names = [rv.name for rv in get_sampled_variables(root_model, context.draws)]
        add_fingerprints = make_fingerprinter(context.draws, free_names)
        replace_groups(idata, {"evidence": add_fingerprints(result.to_dataset())})
    log_report(str(result.report))
    return result


def compare_evidence(
    fits: Mapping[str, Evidence | Container], *, prior: Mapping[str, float] | None = None
) -> pd.DataFrame:
    """Compute Bayes factors and posterior probabilities of models of the same observations.

    Parameters
    ----------
    fits
        By name, what :func:`log_evidence` returned, or the ``idata`` that it wrote into.
    prior
        By the same names, the models' prior probabilities, or any multiple of them. By default
        they are equal.

    Returns
    -------
    pandas.DataFrame
        A row for each model, from the greatest evidence down: ``log_evidence``,
        ``log_bayes_factor`` against the first, and ``probability``, each followed by its MCSE.

    Examples
    --------
    >>> one = log_evidence(idata, model, random_seed=0)
    >>> table = compare_evidence({"a": one, "b": idata}, prior={"a": 3, "b": 1})
    >>> table["probability"].round(2).tolist()
    [0.75, 0.25]
    """
    if not isinstance(fits, Mapping) or not fits:
        problem = "empty" if isinstance(fits, Mapping) else f"a {type(fits).__name__}"
        raise SteinError(
            f"fits is {problem}. Pass a dict of each model's name to its Evidence, or to its idata."
        )
    records = {name: read_evidence(name, fit) for name, fit in fits.items()}
    names = sorted(records, key=lambda name: -records[name].value)
    require_same_data({name: records[name] for name in names})
    values = np.array([records[name].value for name in names])
    mcse = np.array([records[name].mcse for name in names])
    with np.errstate(divide="ignore"):
        probabilities = softmax(values + np.log(validate_prior_odds(names, prior)))
    jacobian = np.diag(probabilities) - np.outer(probabilities, probabilities)
    columns = {
        "log_evidence": values,
        "mcse_log_evidence": mcse,
        "log_bayes_factor": values - values[0],
        "mcse_log_bayes_factor": np.append(0, np.hypot(mcse[0], mcse[1:])),
        "probability": probabilities,
        "mcse_probability": np.linalg.norm(jacobian * mcse, axis=1),
    }
    return pd.DataFrame(columns, names)


def require_same_data(records: Mapping[str, EvidenceRecord]) -> None:
    """Raise ``SteinError`` unless all ``records``, by model name, have the same data."""
    for (name, record), (other_name, other) in combinations(records.items(), 2):
        if record.likelihood_data is None or other.likelihood_data is None:
            has_same_data = record.observations == other.observations
        else:
            has_same_data = record.likelihood_data == other.likelihood_data
        if has_same_data:
            continue
        advice = (
            "Fit both to the same values, on the same scale: use a LogNormal of y, for example, "
            "and not a Normal of log(y)."
        )
        if any(fit.likelihood_data not in (None, fit.observations) for fit in (record, other)):
            advice += (
                " The constants in a Potential count as observations, unless they are predictors. "
                "To declare the data, use pm.CustomDist with logp and observed."
            )
        raise SteinError(
            f"{name!r} and {other_name!r} were fitted to different observations, so their "
            f"evidences cannot be compared. {advice}"
        )


def read_evidence(name: str, fit: Evidence | Container) -> EvidenceRecord:
    """Read the evidence of the model ``name`` from a result, or from the group in its idata."""
    if isinstance(fit, Evidence):
        return EvidenceRecord(fit.value, fit.mcse, fit.observations, fit.likelihood_data)
    group = read_current_group(fit, "evidence", require_draws(fit, lazily=True))
    if group is None:
        raise SteinError(
            f"{name!r} has no evidence group that belongs to its posterior: none was written, or "
            "the draws were sliced or changed since. Call pymc_stein.log_evidence on it."
        )
    observations = group.attrs["observations"]
    # Groups from version 0.4.0 lack this hash. Their report names any Potential.
    has_potential = "The Potential " in group.attrs.get("report", "")
    data = group.attrs.get("likelihood_data", None if has_potential else observations)
    return EvidenceRecord(float(group["log_evidence"]), float(group["mcse"]), observations, data)


def validate_prior_odds(names: list[str], prior: Mapping[str, float] | None) -> np.ndarray:
    """Return the entries of ``prior`` in the order of ``names``, or ones if it is ``None``."""
    if prior is None:
        return np.ones(len(names))
    hint = f"Give a dict with a number of at least 0 for each of {', '.join(map(repr, names))}."
    with wrap_errors("prior does not fit the models", hint):
        odds = np.array([float(prior[name]) for name in names])
    if len(prior) != len(names) or not ((odds >= 0).all() and 0 < odds.sum() < np.inf):
        raise SteinError(f"prior={prior!r} is not allowed. {hint}")
    return odds
