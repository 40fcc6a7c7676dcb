"""The inputs that every public function resolves first."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import pymc as pm
import xarray as xr

from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.options import Backend, EvalOptions
from pymc_stein.groups.chunked import is_chunked, load_dataset
from pymc_stein.groups.container import Container
from pymc_stein.groups.read import count_divergences, read_posterior
from pymc_stein.model.front_ends.model_lookup import AnyModel, find_model


@dataclass(frozen=True, eq=False)
class PosteriorContext:
    """The draws and the model of one call, and how to evaluate the model.

    Attributes
    ----------
    idata
        The user's result of sampling.
    model
        The PyMC model, or ``None`` if only stored scores are available.
    draws
        Variables with shape (chain, draw, ...), which may be Dask arrays.
    warmup_count
        The number of warm-up draws at the start of each chain of ``draws``.
    evaluation
        The backend that runs the model's graphs.
    """

    idata: Container
    model: pm.Model | None
    draws: xr.Dataset
    warmup_count: int
    evaluation: EvalOptions

    @classmethod
    def from_arguments(
        cls,
        idata: Container,
        model: AnyModel,
        backend: Backend = None,
        compile_kwargs: Mapping[str, Any] | None = None,
        *,
        include_warmup: bool = False,
        allow_chunked: bool = False,
    ) -> Self:
        """Resolve a public function's arguments. Load Dask arrays, unless ``allow_chunked``."""
        evaluation = EvalOptions.from_arguments(backend, compile_kwargs)
        pymc_model = find_model(model, idata)
        draws, warmup_count = read_posterior(idata, include_warmup, lazily=allow_chunked)
        return cls(idata, pymc_model, draws, warmup_count, evaluation)

    @cached_property
    def posterior(self) -> xr.Dataset:
        """The draws without the warm-up."""
        return self.draws.isel(draw=slice(self.warmup_count, None))

    @cached_property
    def divergence_count(self) -> int:
        return count_divergences(self.idata, self.posterior)

    @property
    def sample_count(self) -> int:
        """The number of draws in all chains."""
        return self.draws.sizes["chain"] * self.draws.sizes["draw"]

    @property
    def is_chunked(self) -> bool:
        return is_chunked(self.draws)

    def load_draws(self) -> Self:
        """Return this context with its draws in memory. Raise ``SteinError`` if too large."""
        return replace(self, draws=load_dataset(self.draws))

    def require_model(self, function_name: str) -> pm.Model:
        """Return the root model, for a function that stored scores cannot serve."""
        if self.model is None:
            raise SteinError(
                f"There is no model, and {function_name} evaluates its density at new points. Pass "
                "the model, or call this inside its `with` block."
            )
        return self.model.root
