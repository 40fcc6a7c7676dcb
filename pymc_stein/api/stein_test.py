"""Test whether the draws are from the model's posterior."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_stein.core.diagnostics.goodness_of_fit import RandomSeed, run_goodness_of_fit
from pymc_stein.core.kernel.base_kernel import Kernel, resolve_kernel
from pymc_stein.graphs.evaluate.options import Backend
from pymc_stein.groups.container import Container
from pymc_stein.model.front_ends.model_lookup import AnyModel
from pymc_stein.pipeline.context import PosteriorContext
from pymc_stein.pipeline.reporting import describe_draws
from pymc_stein.pipeline.scoring.target_scores import get_target_scores
from pymc_stein.results.tests import SteinTest
from pymc_stein.runtime.progress import show_progress


@show_progress
def stein_test(
    idata: Container,
    model: AnyModel = None,
    *,
    kernel: Kernel = "imq",
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: Backend = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> SteinTest:
    """Test whether the draws are from the model's posterior, and say how they differ.

    Under the posterior, the Stein kernel has ``E k(x, y) = 0`` for independent draws. A wild
    bootstrap on blocks of draws tests that, and allows for autocorrelation. A second test
    asks the same of ``ΔP + ∇P · score``, for each polynomial ``P`` of order 1 or 2. The p-value
    is twice the smaller of the two.

    Parameters
    ----------
    idata
        The result of sampling, or draws from an approximation such as ADVI.
    model
        As in :func:`ksd`.
    kernel, progressbar, backend, compile_kwargs
        As in :func:`stein_thin`.
    random_seed
        For the bootstrap.

    References
    ----------
    * Chwialkowski, Strathmann and Gretton (2016). A kernel test of goodness of fit.

    Examples
    --------
    >>> narrow = idata.copy()
    >>> narrow.posterior["mu"] = 0.8 * idata.posterior["mu"]
    >>> stein_test(narrow, model, random_seed=0).off
    {'mu': ('too narrow',)}
    """
    context = PosteriorContext.from_arguments(idata, model, backend, compile_kwargs)
    base_kernel = resolve_kernel(kernel, backend=backend)
    scores, mismatch_note = get_target_scores(context)
    metadata = scores.metadata
    smooth_indices = np.flatnonzero(metadata.is_smooth)
    test = run_goodness_of_fit(scores.to_draws(), smooth_indices, base_kernel, random_seed)

    faults: dict[str, tuple[str, ...]] = {}
    rows = []
    for finding in test.findings:
        indices = list(finding.coordinates)
        for name in map(str, metadata.variable_names[indices]):
            faults[name] = tuple(dict.fromkeys([*faults.get(name, ()), finding.fault]))
        label = " and ".join(metadata.coordinate_labels[indices])
        rows.append((label, finding.fault, finding.size, finding.pvalue))
    return SteinTest(
        statistic=test.statistic,
        pvalue=test.pvalue,
        off=faults,
        findings=pd.DataFrame(rows, columns=["coordinates", "fault", "size", "pvalue"]),
        source=f"Stein test of {describe_draws(context.draws, metadata.free_names)}",
        conditioned=metadata.conditioned,
        notes=tuple(filter(None, (mismatch_note, metadata.data_note))),
    )
