"""Build the user's step methods on a view of the model, with tuning off."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_stein import internals
from pymc_stein.errors import SteinError

ARRAY_TYPES = (np.ndarray, pd.Series, pd.DataFrame)
STEP_FACTORY_HINT = "Pass a function that builds it, as in step=lambda model: MyStep(...)."


def build_step(model_view: pm.Model, step: Any, rng: np.random.Generator) -> internals.CompoundStep:
    """Build a seeded compound step that updates every free variable of ``model_view``.

    ``step`` is the argument of ``joint_test``. Variables that it does not cover get the step method
    that ``pm.sample`` would assign.
    """
    with model_view:
        requested_methods = [] if step is None else list(resolve_step_methods(model_view, step))
        for method in requested_methods:
            if isinstance(method, internals.PopulationArrayStepShared):
                raise SteinError(
                    f"{type(method).__name__} moves a population of chains, and joint_test runs "
                    "one at a time. Pass a step method for a single chain."
                )
        assignments = internals.assign_step_methods(model_view, requested_methods)
        all_methods = internals.instantiate_steppers(model_view, *assignments)
    compound_step = internals.CompoundStep(resolve_step_methods(model_view, all_methods))
    if hasattr(compound_step, "setup_chain"):
        compound_step.setup_chain(rng, 0, 0)
    else:
        compound_step.set_rng(rng)
    compound_step.stop_tuning()
    return compound_step


def resolve_step_methods(model_view: pm.Model, step: Any) -> Iterator[internals.BlockedStep]:
    """Yield the step methods that ``step`` specifies, each built on ``model_view``.

    ``step`` is a step method, its class, a sequence of those, or a function that returns one.
    """
    if isinstance(step, internals.BlockedStep):
        yield rebuild_step(model_view, step)
    elif isinstance(step, internals.CompoundStep | list | tuple):
        for method in getattr(step, "methods", step):
            yield from resolve_step_methods(model_view, method)
    elif isinstance(step, type) and issubclass(step, internals.BlockedStep):
        first = next(iter(get_constructor_parameters(step).values()), None)
        requires_variables = first and first.name == "vars" and first.default is first.empty
        args = [model_view.value_vars] if requires_variables else []
        yield from resolve_step_methods(model_view, instantiate_step(step, args, {}))
    elif callable(step):
        result = step(model_view) if inspect.signature(step).parameters else step()
        yield from resolve_step_methods(model_view, result)
    else:
        raise SteinError(
            f"step is of type {type(step).__name__}. Pass a PyMC step method, its class, a list "
            "of those, or a function of the model that returns one."
        )


def get_constructor_parameters(step_class: type) -> dict[str, inspect.Parameter]:
    """Return the parameters of ``step_class.__init__`` by name, without ``self``."""
    signature = inspect.signature(step_class.__init__)  # type: ignore[misc]
    return dict(list(signature.parameters.items())[1:])


def instantiate_step(step_class: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call ``step_class(*args, **kwargs)``, and convert its errors to `SteinError`."""
    try:
        return step_class(*args, **kwargs)
    except (AttributeError, TypeError, ValueError) as error:
        raise SteinError(
            f"{step_class.__name__} could not be built for new data: {error}. {STEP_FACTORY_HINT}"
        ) from error


def rebuild_step(model_view: pm.Model, step: internals.BlockedStep) -> internals.BlockedStep:
    """Construct ``step`` again on ``model_view``, from the arguments that PyMC recorded.

    A step method has its model's data compiled in, so the original would not see new data.
    """
    for variable in step.vars:
        if variable not in model_view.value_vars:
            raise SteinError(
                f"{type(step).__name__} moves {variable.name!r}, which is not a value variable of "
                "this model. Build the step in the model that is tested, from its value_vars."
            )
    (variables, *args), kwargs = step.__getnewargs_ex__()
    if kwargs["model"] is model_view:
        return step
    parameters = get_constructor_parameters(type(step))
    # PyMC records these two whether or not they were passed, and always records a list first.
    overrides = {"model": model_view, "blocked": getattr(step, "blocked", True)}
    kwargs = {key: value for key, value in kwargs.items() if key not in overrides}
    first_name = next(iter(parameters), "kwargs")
    if first_name in ("vars", "args"):
        args.insert(0, list(step.vars))
    elif first_name not in ("kwargs", *kwargs, *overrides):
        # PyMC does not record whether a single variable was passed without a list, so infer that
        # from a singular parameter name.
        takes_one_variable = len(variables) == 1 and not first_name.endswith("s")
        args.insert(0, variables[0] if takes_one_variable else variables)
    keyword_names = list(parameters)[len(args) :]
    kwargs |= {key: value for key, value in overrides.items() if key in keyword_names}
    return instantiate_step(type(step), args, kwargs)


def check_stale_data(step: internals.CompoundStep, observations: dict[str, np.ndarray]) -> None:
    """Raise `SteinError` if a custom step method holds a copy of any of the ``observations``.

    Such a method never sees new data, so it fails the test even if it is correct.
    """
    for method in step.methods:
        if type(method).__module__.startswith("pymc."):
            continue
        arrays = [value for value in vars(method).values() if isinstance(value, ARRAY_TYPES)]
        for name, data in observations.items():
            # Constant data, such as zeros, can equal an unrelated array by coincidence.
            if len(np.unique(data)) > 1 and any(np.array_equal(array, data) for array in arrays):
                raise SteinError(
                    f"{type(method).__name__} keeps its own copy of the data of {name!r}, so it "
                    "would not see new data. Put the data in a pm.Data, and have the step call "
                    "its get_value() each time."
                )
