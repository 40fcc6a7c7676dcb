"""Sample from the joint distribution of a model's parameters and data."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors
from pytensor.tensor.random.type import RandomType

from pymc_stein import internals
from pymc_stein.errors import SteinError

# The sampler's state: the value of each value variable, by name.
Point: TypeAlias = dict[str, np.ndarray]

IMPROPER_OP_TYPES = (internals.FlatRV, internals.HalfFlatRV, internals.ICARRV)


class ZeroDensityError(Exception):
    """A state has a non-finite log density, which proves a bug in the sampler or a custom logp.

    ``args`` holds the variable's name and a message.
    """


def require_generative(model: pm.Model) -> None:
    """Raise `SteinError` if ``model`` has no joint distribution to sample from."""
    if not model.free_RVs:
        raise SteinError("The model has no free variable, so there is no sampler to test.")
    improper_rvs = [rv for rv in model.basic_RVs if is_improper(model, rv)]
    if improper_rvs:
        raise SteinError(
            f"The prior of {format_names(improper_rvs)} is improper, so it cannot be drawn from. "
            "Give the test a model with proper priors."
        )
    if model.potentials:
        raise SteinError(
            f"The Potential {format_names(model.potentials)} changes the density but not the "
            "model's draws, so even a correct sampler would fail. Write it as a distribution, such "
            "as a pm.CustomDist with logp and random."
        )
    variables = list(dict.fromkeys(model.basic_RVs))
    for rv, term in zip(variables, model.logp(variables, sum=False), strict=True):
        if any(isinstance(variable.type, RandomType) for variable in ancestors([term])):
            raise SteinError(
                f"The log density of {rv.name!r} is random, as with pm.Minibatch or pm.Simulator, "
                "so no sampler is exact for it. Test a model with a likelihood on the full data."
            )


def is_improper(model: pm.Model, rv: Variable) -> bool:
    """Return whether ``rv``, or a distribution nested in it, is improper."""
    other_rvs = set(model.basic_RVs) - {rv}
    components = set(ancestors([rv], blockers=other_rvs)) - other_rvs
    return any(
        component.owner and isinstance(component.owner.op, IMPROPER_OP_TYPES)
        for component in components
    )


def format_names(variables: Sequence[Variable]) -> str:
    return ", ".join(repr(variable.name) for variable in variables)


def strip_dims(variable: Variable) -> Variable:
    """Return ``variable`` as a tensor, without the named dims of ``pymc.dims``."""
    return getattr(variable, "values", variable)


class JointSimulator:
    """Samples parameters and data, and computes the statistics that ``joint_test`` compares.

    The state is a `Point` together with the values of ``data_variables``, which the sampling
    methods overwrite.

    Parameters
    ----------
    model_view : pm.Model
        A view from `make_data_replaceable`.
    data_variables : sequence of SharedVariable
        The data of each observed variable of the view.
    rng : Generator
        The source of the compiled functions' seeds.

    Attributes
    ----------
    resampled_rvs, fixed_rvs : list of Variable
        The free variables that `resample_data` redraws with the data, and those that it keeps.
    """

    def __init__(
        self,
        model_view: pm.Model,
        data_variables: Sequence[SharedVariable],
        rng: np.random.Generator,
    ) -> None:
        self.model_view = model_view
        self.data_variables = data_variables
        free_rvs = model_view.free_RVs
        # A free variable is redrawn if it depends on the data, or shares a node with them.
        data_outputs = {output for rv in model_view.observed_RVs for output in rv.owner.outputs}
        self.resampled_rvs = [rv for rv in free_rvs if data_outputs.intersection(ancestors([rv]))]
        self.fixed_rvs = [rv for rv in free_rvs if rv not in self.resampled_rvs]

        prior_outputs = [*self._build_sample_graphs(free_rvs), *free_rvs]
        self._prior_function = self._compile_function([], prior_outputs, rng)

        likelihood_outputs = internals.replace_rvs_by_values(
            self._build_sample_graphs(self.resampled_rvs),
            rvs_to_values={rv: model_view.rvs_to_values[rv] for rv in self.fixed_rvs},
            rvs_to_transforms={rv: model_view.rvs_to_transforms[rv] for rv in self.fixed_rvs},
        )
        self._likelihood_function = self._compile_function(self.fixed_rvs, likelihood_outputs, rng)

        logps = model_view.logp(model_view.basic_RVs, sum=False)
        terms = [strip_dims(logp).sum() for logp in logps]
        values = model_view.replace_rvs_by_values(free_rvs)
        statistics = [pt.stack(terms), *values]
        self._statistics_function = self._compile_function(free_rvs, statistics, rng)

    def sample_prior(self) -> Point:
        """Draw parameters and data exactly, store the data, and return the parameters."""
        free_rvs = self.model_view.free_RVs
        outputs = self._call_sampler(self._prior_function, [])
        point = self._apply_sample({}, free_rvs, outputs[: -len(free_rvs)])
        # A value survives the round trip through its transform only if it is in the range.
        drawn_values = outputs[-len(free_rvs) :]
        _, *round_trip_values = self._statistics_function(*point.values())
        for rv, actual, expected in zip(free_rvs, round_trip_values, drawn_values, strict=True):
            tolerance = 1e-4 * np.abs(expected).max(initial=0) + 1e-6
            if np.isfinite(expected).all() and not (np.abs(actual - expected) <= tolerance).all():
                raise SteinError(
                    f"The prior of {rv.name!r} draws values that its transform cannot reach, as "
                    "with an ordered one, so even a correct sampler would fail. Build the "
                    "constraint into the prior, or test the model without that transform."
                )
        return point

    def resample_data(self, point: Point) -> Point:
        """Draw and store new data given ``point``, and return it with ``resampled_rvs`` updated."""
        arguments = self._get_arguments(point, self.fixed_rvs)
        sample = self._call_sampler(self._likelihood_function, arguments)
        return self._apply_sample(point, self.resampled_rvs, sample)

    def compute_statistics(self, point: Point, *, is_after_step: bool = False) -> np.ndarray:
        """Compute the test statistics at ``point``.

        Parameters
        ----------
        point : Point
        is_after_step : bool
            Whether ``point`` comes from a step of the sampler, and not from the model's draws.

        Returns
        -------
        ndarray of shape (statistic,)
            Each variable's term of the log density, then each element of the free variables.
        """
        arguments = self._get_arguments(point, self.model_view.free_RVs)
        terms, *values = self._statistics_function(*arguments)
        if not np.isfinite(terms).all():
            index = np.flatnonzero(~np.isfinite(terms))[0]
            self._raise_nonfinite_logp(
                self.model_view.basic_RVs[index], terms[index], is_after_step
            )
        # In float32, an element that varies only by float64 rounding is constant.
        return np.concatenate([terms, *map(np.ravel, values)], dtype=np.float32)

    def get_statistic_names(self, point: Point) -> np.ndarray:
        """Return the variable name for each element of the result of `compute_statistics`."""
        arguments = self._get_arguments(point, self.model_view.free_RVs)
        _, *values = self._statistics_function(*arguments)
        term_names = np.array([rv.name for rv in self.model_view.basic_RVs])
        # basic_RVs lists the free variables first.
        element_names = term_names[: len(values)].repeat([value.size for value in values])
        return np.concatenate([term_names, element_names])

    def _raise_nonfinite_logp(self, rv: Variable, logp: float, is_after_step: bool) -> None:
        """Raise `ZeroDensityError` if the code under test is at fault, or else `SteinError`."""
        is_custom = isinstance(rv.owner.op, internals.CustomDistRV | internals.CustomSymbolicDistRV)
        if is_after_step or is_custom:
            context = "after a step" if is_after_step else "at a value that it drew itself"
            raise ZeroDensityError(rv.name, f"The logp of {rv.name!r} is {logp} {context}.")
        raise SteinError(
            f"The log density of {rv.name!r} is {logp} at a value that the model drew itself. Its "
            "priors allow invalid parameters, or are so wide that values overflow or round onto "
            "a bound. Give the test narrower priors."
        )

    def _build_sample_graphs(self, free_rvs: Sequence[Variable]) -> list[Variable]:
        """Build random graphs of the positions of ``free_rvs``, followed by the data."""
        positions = []
        for rv in free_rvs:
            transform = self.model_view.rvs_to_transforms[rv]
            positions.append(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
        return [*positions, *self.model_view.observed_RVs]

    def _compile_function(
        self, input_rvs: Sequence[Variable], outputs: Sequence[Variable], rng: np.random.Generator
    ) -> Callable[..., Any]:
        """Compile ``outputs`` as a function of the value variables of ``input_rvs``."""
        inputs = [self.model_view.rvs_to_values[rv] for rv in input_rvs]
        with self.model_view:
            return pm.compile(
                inputs,
                [strip_dims(output) for output in outputs],
                random_seed=int(rng.integers(2**63)),
                on_unused_input="ignore",
            )

    def _get_arguments(self, point: Point, input_rvs: Sequence[Variable]) -> list[np.ndarray]:
        return [point[self.model_view.rvs_to_values[rv].name] for rv in input_rvs]

    def _call_sampler(self, function: Callable[..., Any], arguments: list[Any]) -> list[np.ndarray]:
        """Call a compiled random ``function``, and convert its errors to `SteinError`."""
        try:
            return function(*arguments)
        except (NotImplementedError, OverflowError, ValueError) as error:
            raise SteinError(
                f"The model cannot be drawn from: {str(error).splitlines()[0]} Each CustomDist "
                "needs a random or a dist, and the priors must give valid parameters."
            ) from error

    def _apply_sample(
        self, point: Point, free_rvs: Sequence[Variable], sample: list[np.ndarray]
    ) -> Point:
        """Store the data in ``sample``, and return ``point`` updated with its positions.

        ``sample`` holds the values of ``_build_sample_graphs(free_rvs)``.
        """
        positions = sample[: len(free_rvs)]
        observations = sample[len(free_rvs) :]
        for rv, data_variable, data in zip(
            self.model_view.observed_RVs, self.data_variables, observations, strict=True
        ):
            expected_shape = data_variable.get_value(borrow=True).shape
            if data.shape != expected_shape:
                raise SteinError(
                    f"The model draws {rv.name!r} with shape {data.shape}, but its data have "
                    f"shape {expected_shape}. Give the variable the shape of its data."
                )
            data_variable.set_value(data.astype(data_variable.dtype), borrow=True)
        new_point = dict(point)
        for rv, position in zip(free_rvs, positions, strict=True):
            value_variable = self.model_view.rvs_to_values[rv]
            new_point[value_variable.name] = position.astype(value_variable.dtype)
        return new_point
