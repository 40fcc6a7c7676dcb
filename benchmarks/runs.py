"""Sample the benchmark models with nutpie, and cache the draws on disk."""

import argparse
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import nutpie
import pymc as pm
import xarray as xr

from benchmarks.posteriors import EXTENDED_POSTERIORS, POSTERIORS

LONG_RUN_SEED = 1_000_000
DEFAULT_CACHE_DIRECTORY = Path(tempfile.gettempdir()) / "stein-runs"


def parse_arguments(
    description, replicates, models=POSTERIORS, needs_data=False, **integer_options
):
    """Parse the shared command-line options, plus one for each default in ``integer_options``."""
    parser = argparse.ArgumentParser(description=description)
    for name, default in integer_options.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    if needs_data or models.keys() >= POSTERIORS.keys():
        parser.add_argument(
            "data", type=Path, help="directory with admissions.csv and posteriordb/"
        )
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--replicates", type=int, default=replicates)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE_DIRECTORY)
    return parser.parse_args()


class CachedRuns:
    """The sampler runs of one posterior, cached under ``cache_directory / name``."""

    def __init__(self, name, data_directory, cache_directory, posterior=None):
        self.name = name
        self.posterior = posterior or EXTENDED_POSTERIORS[name](data_directory)
        self.model = self.posterior.model
        self.directory = cache_directory / name
        self.directory.mkdir(parents=True, exist_ok=True)

    def load_replicate(self, seed):
        """Return 4 chains of 1,000 NUTS draws."""
        return self._load_or_sample(
            f"seed-{seed}", seed=seed + 1, draws=1000, tune=1000, target_accept=0.9
        )

    def load_long_run(self):
        """Return 400,000 draws: exact if possible, otherwise from NUTS with a small step size."""
        if self.posterior.exact is None:
            settings = {"tune": 3000, "target_accept": 0.95, "adaptation": "low_rank"}
            return self._load_or_sample("long", seed=LONG_RUN_SEED, draws=100_000, **settings)
        draws = self.posterior.exact.sample(400_000, np.random.default_rng(LONG_RUN_SEED))
        posterior = xr.Dataset(
            {
                name: (["chain", "draw", f"{name}_dim_0"][: value.ndim + 1], np.split(value, 4))
                for name, value in draws.items()
            },
            coords={"chain": range(4), "draw": range(100_000)},
        )
        deterministics = pm.compute_deterministics(posterior, model=self.model, progressbar=False)
        return xr.DataTree.from_dict({"posterior": posterior.merge(deterministics)})

    def _load_or_sample(self, label, **settings):
        path = self.directory / f"{label}.nc"
        if not path.exists():
            tree = nutpie.sample(
                compile_model(self.model),
                chains=4,
                progress_bar=False,
                save_warmup=False,
                **settings,
            )
            groups = {
                "posterior": tree["posterior"]
                .to_dataset()[self._get_variable_names()]
                .drop_attrs(),
                "sample_stats": tree["sample_stats"].to_dataset()[["logp"]].drop_attrs(),
            }
            xr.DataTree.from_dict(groups).to_netcdf(path)
        return xr.load_datatree(path)

    def _get_variable_names(self):
        return [variable.name for variable in self.model.free_RVs + self.model.deterministics]


compile_model = cache(nutpie.compile_pymc_model)
