"""Plot the errors, the true marginals and the thinned draws of the admissions study."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pymc as pm

import pymc_stein

DPI = 80
MARKERS = ("o", "s", "^", "D", "v")


def plot_errors(accuracy: pd.DataFrame, path: Path) -> None:
    """Plot each parameter's MSE as a marker, with one row per method."""
    panels = accuracy.reset_index().groupby("warmup")
    figure, axes = plt.subplots(1, 2, figsize=(11, 4.4), sharex=True, sharey=True, layout="tight")
    for axis, (include_warmup, rows) in zip(axes, panels, strict=True):
        labels = rows["method"].where(rows["kept"] == "all", rows["method"] + ", " + rows["kept"])
        mse_by_parameter = rows.groupby("parameter", sort=False)["mse"]
        for (parameter, mse), marker in zip(mse_by_parameter, MARKERS, strict=False):
            axis.plot(mse, labels[mse.index], marker, alpha=0.75, label=parameter)
        axis.set(xscale="log", xlabel="mean squared error")
        axis.set_title("With warm-up" if include_warmup else "Without warm-up")
        axis.grid(alpha=0.3)
    axes[0].invert_yaxis()
    axes[0].legend(loc="upper left")
    figure.savefig(path, dpi=DPI)
    plt.close(figure)


def plot_true_marginals(draws: pd.DataFrame, means: pd.Series, path: Path) -> None:
    """Plot a histogram of each parameter's exact draws, with a line at its true mean."""
    figure, axes = plt.subplots(1, len(means), figsize=(3 * len(means), 2.6), layout="tight")
    for axis, (parameter, mean) in zip(axes, means.items(), strict=True):
        axis.hist(draws[parameter], bins=80, density=True)
        axis.axvline(mean, color="black")
        axis.set(title=f"{parameter}: mean {mean:.5f}", yticks=[])
    figure.savefig(path, dpi=DPI)
    plt.close(figure)


def plot_pairs(chain, model: pm.Model, include_warmup: bool, path: Path) -> None:
    """Thin one chain to 100 draws, and plot them over all of its draws."""
    pm.stein_thin(chain, model, draws=100, include_warmup=include_warmup, progressbar=False)
    matrix = pymc_stein.plot_thinned_pair(chain, var_names=["alpha", "beta"], backend="matplotlib")
    matrix.savefig(path, dpi=DPI)
    plt.close("all")
