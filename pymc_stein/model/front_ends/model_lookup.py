"""Resolve the ``model`` argument to a PyMC model, without importing the package that wraps it."""

from copy import copy
from typing import Any, TypeAlias

import pymc as pm

from pymc_stein.errors import SteinError
from pymc_stein.groups.container import Container, read_group
from pymc_stein.groups.read import is_from_bambi
from pymc_stein.model.front_ends.bambi import reparameterize_bambi_model

# A pm.Model, a bambi.Model, or a model of HSSM or pymc-marketing.
AnyModel: TypeAlias = Any


def find_model(model: AnyModel, idata: Container | None) -> pm.Model | None:
    """Return the PyMC model for ``model``, with variables that match those stored in ``idata``.

    If ``model`` is ``None``, return the model of the enclosing ``with`` block, if there is one.
    """
    if model is None:
        return pm.Model.get_context(error_if_none=False)
    if hasattr(model, "free_RVs"):
        return model
    base_classes = {
        (base.__module__.partition(".")[0], base.__name__) for base in type(model).__mro__
    }
    if any(package == "hssm" for package, _ in base_classes):
        # Most of HSSM's classes wrap a bambi.Model. The others build a PyMC model directly.
        wrapped_model = getattr(model, "model", None) or getattr(model, "pymc_model", None)
        if wrapped_model is not None and not isinstance(wrapped_model, str):
            return find_model(wrapped_model, idata)
    if ("bambi", "Model") in base_classes:
        if not model.built:
            # Build a copy, so that the user's object is not modified.
            model = copy(model)
            model.build()
        if is_postprocessed_by_bambi(idata):
            return reparameterize_bambi_model(model)
        return model.backend.model
    type_name = f"{type(model).__module__}.{type(model).__qualname__}".removeprefix("builtins.")
    if ("pymc_marketing", "ModelBuilder") in base_classes:
        if getattr(model, "model", None) is None:
            raise SteinError(
                f"This {type_name} has no PyMC model yet. Pass the one that was fitted."
            )
        return model.model
    raise SteinError(
        f"The second argument is of type {type_name}, but must be a model of PyMC, Bambi, HSSM or "
        "pymc-marketing. If it wraps a pm.Model, pass that. Pass the other arguments by name, as "
        "in stein_thin(idata, draws=100)."
    )


def is_postprocessed_by_bambi(idata: Container | None) -> bool:
    """Return whether Bambi converted the posterior from sampled to stored variables.

    It does not convert draws from variational fits. Those are recognized by their attrs, so draws
    that have lost their attrs are assumed to be converted.
    """
    posterior = None if idata is None else read_group(idata, "posterior")
    if posterior is None:
        return False
    return is_from_bambi(posterior) or "inference_library" not in posterior.attrs
