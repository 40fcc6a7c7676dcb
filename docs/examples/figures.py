"""Draw the figures of the README and the manual into docs/images, or into the directory given."""

import sys
from pathlib import Path

import numpy as np
import pymc as pm
from PIL import Image

import pymc_stein

DEFAULT_OUTPUT_DIRECTORY = Path(__file__).parents[1] / "images"


def save_figure(collection, path):
    """Save a PNG with a 64-color palette, which reduces the file to a quarter of the size."""
    collection.savefig(path, dpi=110)
    Image.open(path).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(path)


def main():
    output_directory = Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_OUTPUT_DIRECTORY
    output_directory.mkdir(exist_ok=True)
    hours = np.linspace(0.5, 12, 12)
    level = 10 * hours / (3 + hours) + np.random.default_rng(0).normal(scale=0.9, size=12)
    with pm.Model():
        plateau = pm.LogNormal("plateau", 2, 0.5)
        half_time = pm.LogNormal("half_time", 1, 0.7)
        sigma = pm.HalfNormal("sigma", 2)
        pm.Normal("level", plateau * hours / (half_time + hours), sigma, observed=level)
        sample_kwargs = {"chains": 4, "cores": 1, "random_seed": 0, "progressbar": False}

        idata = pm.sample(**sample_kwargs)
        pm.stein_thin(idata, draws=100)
        pm.zvcv(idata, fn={"rate": plateau / half_time}, var_names=list(idata.posterior))
        save_figure(pymc_stein.plot_thinned_pair(idata), output_directory / "thinned_pair.png")
        save_figure(pymc_stein.plot_ksd(idata), output_directory / "ksd.png")
        save_figure(pymc_stein.plot_zvcv(idata), output_directory / "zvcv.png")
        save_figure(pymc_stein.plot_marginals(idata), output_directory / "marginals.png")

        # Slow mixing, a distant initial point and no warm-up produce a visible burn-in.
        initvals = {"plateau": 60.0, "half_time": 60.0, "sigma": 1.0}
        step = pm.Metropolis(scaling=0.15)
        metropolis_idata = pm.sample(3000, tune=0, step=step, initvals=initvals, **sample_kwargs)
        pm.stein_thin(metropolis_idata, draws=100)
        save_figure(
            pymc_stein.plot_thinned_trace(metropolis_idata), output_directory / "thinned_trace.png"
        )
        save_figure(pymc_stein.plot_geweke(metropolis_idata), output_directory / "geweke.png")


if __name__ == "__main__":
    main()
