"""Sample, then post-process, without ever losing the draws."""

import copy
import inspect
import logging
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import pymc as pm

from pymc_stein.api.compute_scores import compute_scores
from pymc_stein.api.stein_thin import stein_thin
from pymc_stein.api.zvcv import zvcv
from pymc_stein.errors import SteinError
from pymc_stein.groups.container import Container, list_groups
from pymc_stein.pipeline.reporting import read_report
from pymc_stein.pipeline.scoring.nutpie_scores import sample_and_cache_scores
from pymc_stein.results.report import log_report

Hook: TypeAlias = Callable[[Container, pm.Model], object]

logger = logging.getLogger("pymc_stein")


def sample(
    *args: Any,
    hooks: Hook | Iterable[Hook] | None = (compute_scores, stein_thin, zvcv),
    **kwargs: Any,
) -> Container:
    """Call ``pm.sample``, then each ``hook(idata, model)`` in turn, for what it writes.

    A hook that fails is undone and reported, and the later ones still run. One that is
    interrupted is undone and reported, and the later ones are skipped. Either way the draws
    are returned, with the report in ``idata.attrs["failed_hooks"]``.

    Parameters
    ----------
    *args, **kwargs
        Passed to ``pm.sample``.
    hooks
        The functions that write groups, ``functools.partial`` of them, or any function of
        ``(idata, model)``. They run inside the model's ``with`` block, and what they return is
        ignored.

    Returns
    -------
    InferenceData or DataTree
        The result of ``pm.sample``, with the groups that the hooks wrote.

    Examples
    --------
    >>> from functools import partial
    >>> hooks = [partial(pm.stein_thin, draws=50)]
    >>> idata = sample(200, tune=200, chains=1, model=model, progressbar=False, hooks=hooks)
    >>> idata["thinned_posterior"].sizes["draw"]
    50
    """
    hook_list = validate_hooks(hooks)
    if not kwargs.get("return_inferencedata", True):
        raise SteinError(
            "Hooks read and write the groups of idata, so return_inferencedata=False is not "
            "allowed. Leave it out, or call pm.sample."
        )
    model = pm.modelcontext(kwargs.get("model"))
    idata, failures = run_hooks(sample_and_cache_scores(model, args, kwargs), model, hook_list)
    # A hook's own result is not printed.
    if "zvcv" in list_groups(idata):
        log_report(read_report(idata, "zvcv"))
    if failures:
        idata.attrs["failed_hooks"] = "\n".join(failures)
        # A filter that turns warnings into errors would lose the draws. The log has the report.
        with suppress(RuntimeWarning):
            warnings.warn(idata.attrs["failed_hooks"], RuntimeWarning, stacklevel=2)
    return idata


def validate_hooks(hooks: Any) -> list[Hook]:
    """Return ``hooks`` as a list. Raise before sampling if one has the wrong signature."""
    if hooks is None:
        return []
    is_collection = isinstance(hooks, Iterable) and not isinstance(hooks, str)
    hook_list = list(hooks) if is_collection else [hooks]
    for hook in hook_list:
        try:
            inspect.signature(hook).bind("idata", "model")
        except (TypeError, ValueError) as error:
            # Some compiled functions have no signature to check.
            if isinstance(error, TypeError) or isinstance(hook, partial):
                raise SteinError(
                    f"The hook {get_hook_name(hook)} cannot be called as hook(idata, model): "
                    f"{error}. Pass a function of those two, and set other arguments by name, as "
                    "in functools.partial(pm.stein_thin, draws=100)."
                ) from error
    return hook_list


def get_hook_name(hook: Any) -> str:
    if isinstance(hook, partial):
        return get_hook_name(hook.func)
    return getattr(hook, "__name__", repr(hook))


def run_hooks(idata: Container, model: pm.Model, hooks: list[Hook]) -> tuple[Container, list[str]]:
    """Run ``hooks``, and return the result with a message for each that did not finish."""
    failures = []
    for index, hook in enumerate(hooks):
        backup = idata
        try:
            # A hook can overwrite arrays in place before it fails, so the copy must be deep.
            backup = copy.deepcopy(idata)
            with model:
                hook(idata, model)
        except Exception as error:
            idata = backup
            failures.append(
                f"The hook {get_hook_name(hook)} failed and was undone; the draws are kept. "
                f"{type(error).__name__}: {error}"
            )
            logger.error(failures[-1], exc_info=not isinstance(error, SteinError))
        except BaseException as error:
            skipped = ", ".join(map(get_hook_name, hooks[index + 1 :]))
            failures.append(
                f"The hook {get_hook_name(hook)} was interrupted ({type(error).__name__}) and was "
                f"undone; the draws are kept.{f' Not run: {skipped}.' if skipped else ''}"
            )
            logger.error(failures[-1])
            return backup, failures
    return idata, failures
