"""How often 95% intervals cover on generated posteriors and quantities, by kind."""

import argparse
from contextlib import suppress
from pathlib import Path

import numpy as np
import nutpie
import pandas as pd
import pymc as pm
from scipy import special, stats

import pymc_stein
from benchmarks.report import report_target
from tests.support.generated_pairs import ModelQuantityPairs, sample_log_uniform

RUN_SHAPES = ((4, 1000), (2, 250))


def generate_rows(idata, model, fn, truth, **labels):
    """Yield one row of estimates and errors per quantity, or none if zvcv raises SteinError."""
    with suppress(pymc_stein.SteinError):
        table = pymc_stein.zvcv(idata, model, fn, progressbar=False).summary()
        run_shape = "{chain} × {draw:,}".format(**idata.posterior.sizes)
        for name, row in table.iterrows():
            error, plain_error = (abs(row[k] - truth[name]) for k in ("mean", "plain_mean"))
            yield {
                "quantity": name,
                "draws": run_shape,
                **labels,
                **row,
                "error": error,
                "plain_error": plain_error,
            }


def run_exact_draws(rng, index, replicate_count):
    pairs = ModelQuantityPairs.from_rng(rng)
    for run_shape in RUN_SHAPES * replicate_count:
        idata = pairs.sample_idata(*run_shape, rng)
        yield from generate_rows(
            idata, pairs.model, pairs.fn, pairs.truth, posterior=pairs.family, index=index
        )


def run_nuts(model, fn, truth, rng, replicate_count, **labels):
    compiled = nutpie.compile_pymc_model(model)
    for chain_count, draw_count in RUN_SHAPES * replicate_count:
        settings = {"chains": chain_count, "draws": draw_count, "cores": 1, "progress_bar": False}
        idata = nutpie.sample(compiled, seed=int(rng.integers(1, 2**31)), **settings)
        divergence_count = int(idata.sample_stats["diverging"].sum())
        yield from generate_rows(idata, model, fn, truth, diverged=divergence_count, **labels)


def run_funnels(rng, index, replicate_count):
    """Yield rows for a Gaussian hierarchy that may diverge, against quadrature in tau."""
    group_count = int(rng.integers(4, 16))
    is_centered = index % 3 > 0
    noise_sds = rng.uniform(0.7, 1.5, group_count) * sample_log_uniform(rng, 1, 12)
    y = rng.normal(2, np.hypot(noise_sds, 4))
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfCauchy("tau", 5)
        if is_centered:
            effect = pm.Normal("effect", mu, tau, shape=group_count)
        else:
            effect = mu + tau * pm.Normal("effect", 0, 1, shape=group_count)
        pm.Normal("y", effect, noise_sds, observed=y)
    grid = np.exp(np.linspace(-12, 9, 42_001))
    variances = noise_sds**2 + grid[:, None] ** 2
    precision = 1 / 25 + (1 / variances).sum(axis=1)
    weighted_sum = (y / variances).sum(axis=1)
    deviance = (
        (y**2 / variances + np.log(variances)).sum(axis=1)
        + np.log(precision)
        - weighted_sum**2 / precision
    )
    masses = special.softmax(stats.halfcauchy(scale=5).logpdf(grid) + np.log(grid) - deviance / 2)
    fn = {"scale": tau, "log scale": pm.math.log(tau), "location": mu}
    truth = dict(zip(fn, [grid, np.log(grid), weighted_sum / precision] @ masses, strict=True))
    kind = "centered funnel" if is_centered else "non-centered funnel"
    yield from run_nuts(model, fn, truth, rng, replicate_count, posterior=kind, index=index)


def run_symmetric_posteriors(rng, index, replicate_count):
    """Yield rows for a posterior whose symmetry makes the quantity's mean zero."""
    with pm.Model() as model:
        if index % 2:
            row_count = int(rng.integers(15, 50))
            column_count = int(rng.integers(3, 7))
            y = rng.normal(size=(row_count, 1)) * rng.normal(1, 0.3, column_count) + rng.normal(
                0, 0.5, (row_count, column_count)
            )
            loading = pm.Normal("loading", shape=column_count)
            pm.Normal(
                "y",
                pm.Normal("factor", shape=(row_count, 1)) * loading,
                pm.HalfNormal("s"),
                observed=y,
            )
            kind = "sign symmetry"
            quantity = loading[0]
        else:
            component_count = int(rng.integers(2, 5))
            y = rng.normal(
                5 * rng.integers(component_count, size=150) - 2.5 * (component_count - 1)
            )
            mu = pm.Normal("mu", 0, 6, shape=component_count)
            pm.NormalMixture(
                "y",
                pm.Dirichlet("w", np.full(component_count, 4)),
                mu,
                pm.HalfNormal("s"),
                observed=y,
            )
            kind = "label switching"
            quantity = mu[0] - mu.mean()
    labels = {"posterior": kind, "index": index}
    yield from run_nuts(model, {"odd": quantity}, {"odd": 0}, rng, replicate_count, **labels)


def report_coverage(rows, by):
    """Print coverage grouped by ``by``. Infinite MCSEs always cover, so are counted apart."""
    finite = rows[np.isfinite(rows["mcse"])]
    flags = finite.assign(
        covered=finite["error"] <= 1.96 * finite["mcse"],
        plain=finite["plain_error"] <= 1.96 * finite["plain_mcse"],
        beyond_4=finite["error"] > 4 * finite["mcse"],
        plain_beyond_4=finite["plain_error"] > 4 * finite["plain_mcse"],
    )
    table = flags.groupby(by)[["covered", "plain", "beyond_4", "plain_beyond_4"]].mean()
    pairs = finite.groupby(list({*by, "index", "quantity"}))
    mcse_ratio = pairs["mcse"].median() / pairs["error"].apply(
        lambda error: np.sqrt(np.mean(error**2))
    )
    table["MCSE / error"] = mcse_ratio.groupby(by).median()
    table["infinite"] = 1 - finite.groupby(by).size() / rows.groupby(by).size()
    table["intervals"] = finite.groupby(by).size()
    print(f"\n{table.round(4).to_string()}")
    report_target(
        "90% covered, or as often as the plain mean",
        (table["covered"] >= table["plain"].clip(upper=0.9)).all(),
    )
    report_target("under 0.5% beyond 4 MCSE", (table["beyond_4"] < 0.005).all())


def main():
    parts = {
        "exact": (run_exact_draws, 80),
        "funnels": (run_funnels, 18),
        "mirrors": (run_symmetric_posteriors, 8),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--replicates", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="a CSV file for the rows of the last part")
    options = parser.parse_args()
    for name in options.parts:
        run_part, posterior_count = parts[name]
        rng = np.random.default_rng(options.seed)
        rows = pd.DataFrame(
            [
                row
                for index in range(posterior_count)
                for row in run_part(rng, index, options.replicates)
            ]
        )
        if options.save:
            rows.to_csv(options.save)
        for kind in ("quantity", "posterior") if name == "exact" else ("posterior",):
            report_coverage(rows, [kind, "draws"])


if __name__ == "__main__":
    main()
