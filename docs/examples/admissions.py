"""Compare the plain mean, thinning and ZVCV on the Graduate Admissions data, as Licata (2024) did.

Writes tables of bias, variance and mean squared error, and figures, into an output directory.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from admissions_study import data, figures, replicates
from admissions_study.regression import NODE_COUNT, Regression

FULL_SETTINGS = {"replicates": 100, "iterations": 10_000, "exact_draws": 1_000_000}
QUICK_SETTINGS = {"replicates": 3, "iterations": 2_000, "exact_draws": 50_000}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="the data; simulated if omitted")
    parser.add_argument(
        "--out", type=Path, default=Path("admissions-results"), help="the output directory"
    )
    parser.add_argument("--quick", action="store_true", help="3 replicates of 2,000 iterations")
    parser.add_argument("--replicates", type=int, help="chains per model; by default 100")
    parser.add_argument("--predictors", type=int, nargs="+", choices=[2, 4], default=[2, 4])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    settings = QUICK_SETTINGS if arguments.quick else FULL_SETTINGS
    for name, value in settings.items():
        if getattr(arguments, name, None) is None:
            setattr(arguments, name, value)
    if arguments.replicates < 2:
        parser.error(f"--replicates is {arguments.replicates}, but a variance needs at least 2")
    return arguments


def load_data(path: Path | None, rng: np.random.Generator) -> pd.DataFrame:
    """Read the CSV file at ``path``, or simulate the data if ``path`` is ``None``."""
    if path is None:
        print("No CSV was given, so the data are simulated.")
        return data.simulate_admissions(rng)
    try:
        return data.read_admissions(path)
    except UnicodeError:
        raise SystemExit(f"Cannot use {path}: it is not UTF-8. Save it as CSV UTF-8.") from None
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot use {path}: {error}") from None


def run_study(
    regression: Regression, arguments: argparse.Namespace, rng: np.random.Generator
) -> None:
    """Compare the methods on one regression, and write its tables and figures."""
    directory = arguments.out
    predictor_count = regression.x.shape[1]
    true_means = regression.compute_true_means()
    quadrature_error = (true_means - regression.compute_true_means(NODE_COUNT - 2)).abs().max()
    print(f"\n{predictor_count} predictors: true means, within {quadrature_error:.0e}")
    print(true_means.to_string(), flush=True)
    true_means.rename("mean").to_csv(
        directory / f"truth_{predictor_count}.csv", index_label="parameter"
    )

    model = regression.build_model()
    seed = int(rng.integers(2**31))
    idata = replicates.sample_chains(model, arguments.replicates, arguments.iterations, seed)
    errors = replicates.compute_errors(idata, model, regression, true_means)
    accuracy = replicates.summarize_errors(errors)
    accuracy.to_csv(directory / f"accuracy_{predictor_count}.csv", float_format="%.3e")
    mse = accuracy["mse"].unstack(sort=False)
    print(f"\nMean squared error over {arguments.replicates} chains")
    print(mse.to_string(float_format="{:.1e}".format), flush=True)

    figures.plot_errors(accuracy, directory / f"mse_{predictor_count}.png")
    exact_draws = regression.sample_exact(arguments.exact_draws, rng)
    figures.plot_true_marginals(exact_draws, true_means, directory / f"truth_{predictor_count}.png")
    for include_warmup, suffix in ((False, ""), (True, "_warmup")):
        path = directory / f"pairs_{predictor_count}{suffix}.png"
        figures.plot_pairs(idata.sel(chain=[0]), model, include_warmup, path)


def main() -> None:
    arguments = parse_arguments()
    rng = np.random.default_rng(arguments.seed)
    table = load_data(arguments.csv, rng)
    arguments.out.mkdir(parents=True, exist_ok=True)

    coefficients = data.fit_lasso(table, arguments.seed)
    print(f"Lasso coefficients\n{coefficients.to_string(float_format='{:.4f}'.format)}")
    coefficients.rename("coefficient").to_csv(arguments.out / "lasso.csv", index_label="predictor")

    standardized = data.standardize_columns(table)
    ranked_predictors = coefficients.index.drop(data.SERIAL_NUMBER)
    for predictor_count in arguments.predictors:
        predictors = ranked_predictors[:predictor_count]
        regression = Regression(standardized[predictors], standardized[data.RESPONSE])
        run_study(regression, arguments, np.random.default_rng([arguments.seed, predictor_count]))
    print(f"\nThe tables and figures are in {arguments.out}.")


if __name__ == "__main__":
    main()
