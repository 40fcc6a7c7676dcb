"""Reparameterize Bambi's PyMC model in the variables that Bambi stores.

Bambi stores each group effect and drops the standardized offset that it sampled. It samples the
intercept at the predictors' means, and stores the intercept at zero under the same name. Both are
affine changes of variable.
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_stein.model.front_ends.reparameterization import AffineMap, ReparameterizedModel
from pymc_stein.model.signature import compute_model_signature

# Maps each original model to its cache key and its reparameterized copy. Returning the same copy
# each time keeps its cached scores valid.
REPARAMETERIZED_CACHE: WeakKeyDictionary[pm.Model, tuple[list[Any], pm.Model]] = WeakKeyDictionary()


def reparameterize_bambi_model(bambi_model: Any) -> pm.Model:
    """Return a PyMC model whose free variables are those that ``bambi_model.fit`` stores."""
    model = bambi_model.backend.model
    affine_maps = find_group_effect_maps(model) | find_intercept_maps(bambi_model.backend)
    if not affine_maps:
        return model
    key = [compute_model_signature(model), dict(model.named_vars)]
    if model in REPARAMETERIZED_CACHE:
        cached_key, cached_model = REPARAMETERIZED_CACHE[model]
        if cached_key == key:
            return cached_model
    reparameterized = ReparameterizedModel.from_model(model, affine_maps)
    REPARAMETERIZED_CACHE[model] = (key, reparameterized)
    return reparameterized


def find_group_effect_maps(model: pm.Model) -> dict[Variable, AffineMap]:
    """Map each sampled offset to its stored group effect, ``effect = scale × offset``."""
    deterministics = {variable.name: variable for variable in model.deterministics}
    affine_maps = {}
    for offset in model.free_RVs:
        effect = deterministics.get(offset.name.removesuffix("_offset"))
        if effect is not None:
            (product,) = effect.owner.inputs
            (scale,) = (factor for factor in product.owner.inputs if factor is not offset)
            affine_maps[offset] = AffineMap(effect.name, shift=pt.zeros(()), scale=scale)
    return affine_maps


def find_intercept_maps(backend: Any) -> dict[Variable, AffineMap]:
    """Map each sampled intercept to the stored one, ``sampled − mean(design) · slopes``."""

    def get_term_variable(term: Any) -> Variable:
        return backend.model[term.alias or term.name]

    affine_maps = {}
    for component in backend.distributional_components.values():
        design = component.design_matrix_without_intercept
        if design is None:
            continue
        intercept = get_term_variable(component.component.intercept_term)
        # One row per column of the design matrix. A categorical response adds an axis.
        slopes = [
            pt.atleast_Nd(get_term_variable(term), n=intercept.ndim + 1)
            for term in component.component.common_terms.values()
        ]
        shift = -pt.dot(np.mean(design, axis=0), pt.concatenate(slopes))
        affine_maps[intercept] = AffineMap(intercept.name, shift=shift, scale=pt.ones(()))
    return affine_maps
