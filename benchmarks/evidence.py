"""Error of log_evidence, R's bridgesampling, harmonic and SMC, against exact values."""

import json
import logging
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import special, stats

import pymc_stein
from benchmarks.posteriors import POSTERIORS
from benchmarks.report import compute_geometric_mean, report_target, time_call
from benchmarks.runs import compile_model, parse_arguments
from pymc_stein.model.scores import ModelScores
from tests.support import evidence_models


def build_radiata(data_directory, column):
    table = pd.read_csv(data_directory / "radiata_pine.csv")
    x = np.column_stack([np.ones(len(table)), table[column] - table[column].mean()])
    return evidence_models.build_regression(
        x, table["strength"].values, np.array([3000, 185]), np.array([0.06, 6]), 3, 180_000
    )


def build_radon(data_directory):
    """Return the radon model and its log evidence.

    The model is Gaussian given its two scales, so a two-dimensional quadrature suffices.
    """
    dataset = json.loads((data_directory / "posteriordb" / "radon_mn.json").read_text())
    y = np.array(dataset["log_radon"])
    counties = np.eye(dataset["J"])[np.array(dataset["county_idx"]) - 1]
    design = np.column_stack([np.ones(len(y)), dataset["floor_measure"], counties])
    gram = design.T @ design
    design_y = design.T @ y
    between_sds = np.linspace(0.05, 0.7, 66)
    within_sds = np.linspace(0.62, 0.88, 53)

    def compute_log_joint(s_a, s_y):
        variances = np.array([100, 100, *[s_a**2] * dataset["J"]])
        precision = gram + np.diag(s_y**2 / variances)
        quadratic_form = (y @ y - design_y @ np.linalg.solve(precision, design_y)) / s_y**2
        log_determinant = np.linalg.slogdet(precision)[1] + np.log(variances / s_y**2).sum()
        log_likelihood = (
            -(quadratic_form + log_determinant + len(y) * np.log(2 * np.pi * s_y**2)) / 2
        )
        return log_likelihood + stats.halfnorm.logpdf([s_a, s_y]).sum()

    log_sum = special.logsumexp([compute_log_joint(a, b) for a in between_sds for b in within_sds])
    return POSTERIORS["radon"](data_directory).model, log_sum + np.log(0.01 * 0.005)


MODELS = {
    "radiata": lambda data, rng: build_radiata(data, "density"),
    "radiata_adjusted": lambda data, rng: build_radiata(data, "adjusted_density"),
    "schools": lambda data, rng: evidence_models.build_hierarchy(
        [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18], False
    ),
    "radon_mn": lambda data, rng: build_radon(data),
    "funnel": lambda data, rng: evidence_models.build_funnel(),
    "ring": lambda data, rng: evidence_models.build_ring(),
    "mixture": lambda data, rng: evidence_models.build_mixture(rng),
    "shares": lambda data, rng: evidence_models.build_dirichlet_multinomial(
        rng, int(rng.integers(5, 15))
    ),
    "regression": lambda data, rng: evidence_models.build_random_regression(
        rng, int(rng.integers(20, 40))
    ),
    "rates": lambda data, rng: evidence_models.build_poisson_rates(rng, int(rng.integers(40, 80))),
    "hierarchy": lambda data, rng: evidence_models.build_random_hierarchy(rng, 998),
}

R_SCRIPT = Path(__file__).with_name("bridgesampling.R")


def run_bridgesampling(logp, x):
    """Return (log evidence, seconds) by method. R evaluates ``logp`` through two pipes."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        x.tofile(directory / "x")
        np.array(x.shape, float).tofile(directory / "shape")
        for pipe in ("requests", "responses"):
            os.mkfifo(directory / pipe)
        process = subprocess.Popen(
            ["Rscript", R_SCRIPT, directory], stdout=subprocess.PIPE, text=True
        )
        with (
            open(directory / "requests", "rb") as requests,
            open(directory / "responses", "wb", 0) as responses,
        ):
            while point := requests.read(8 * x.shape[2]):
                responses.write(np.float64(logp(np.frombuffer(point))).tobytes())
        rows = np.loadtxt(process.communicate()[0].replace("NA", "nan").splitlines())
    return dict(zip(("normal", "warp3"), rows, strict=True))


def run_harmonic(x, logp):
    """Estimate the learned harmonic mean, with a RealNVP flow trained on half the chains."""
    import harmonic as hm

    chains = hm.Chains(x.shape[2])
    chains.add_chains_3d(np.ascontiguousarray(x), np.ascontiguousarray(logp))
    train, infer = hm.utils.split_data(chains, training_proportion=0.5)
    flow = hm.model.RealNVPModel(x.shape[2], standardize=True, temperature=0.8)
    flow.fit(train.samples, epochs=20)
    evidence = hm.Evidence(infer.nchains, flow)
    evidence.add_chains(infer)
    return -float(evidence.ln_evidence_inv)


def run_smc(model, seed):
    idata = pm.sample_smc(
        1000,
        chains=4,
        cores=1,
        model=model,
        random_seed=seed,
        progressbar=False,
        compute_convergence_checks=False,
    )
    stages = idata.sample_stats["log_marginal_likelihood"].values.reshape(4, -1)
    return np.mean(
        [np.hstack(chain)[np.isfinite(np.hstack(chain).astype(float))][-1] for chain in stages]
    )


def run_replicates(name, model, options):
    """Yield (method, log evidence, seconds, MCSE) for each replicate and method."""
    point = model.initial_point()
    (graph,), position = pm.pytensorf.join_nonshared_inputs(point, [model.logp()], model.value_vars)
    logp = pm.compile([position], graph) if options.peers else None
    for run_index, seed in enumerate(
        range(options.first_seed, options.first_seed + options.replicates)
    ):
        path = options.cache / f"evidence-{name}-{options.first_seed}-{options.draws}-{seed}.nc"
        if not path.exists():
            settings = {
                "chains": 4,
                "draws": options.draws,
                "target_accept": 0.9,
                "save_warmup": False,
            }
            tree = nutpie.sample(
                compile_model(model), seed=seed + 1, progress_bar=False, **settings
            )
            groups = {
                "posterior": tree["posterior"].to_dataset()[[v.name for v in model.free_RVs]],
                "sample_stats": tree["sample_stats"].to_dataset()[["logp", "diverging"]],
            }
            xr.DataTree.from_dict({k: group.drop_attrs() for k, group in groups.items()}).to_netcdf(
                path
            )
        idata = xr.load_datatree(path)
        try:
            seconds, evidence = time_call(
                pymc_stein.log_evidence, idata, model, random_seed=seed, progressbar=False
            )
            yield "ours", evidence.value, seconds, evidence.mcse
        except pymc_stein.SteinError as error:
            print(name, "raised:", error)
        if run_index < options.peers:
            scores = ModelScores(model, idata["posterior"].to_dataset(), 0)
            x = scores.x.reshape(4, options.draws, -1)
            # Both peers use PyMC's density, in which an ordered prior has a mass of one half.
            shift = np.log(2) if name == "mixture" else 0.0
            for method, (value, seconds) in run_bridgesampling(logp, x).items():
                yield method, value + shift, seconds, np.nan
            if run_index < options.slow and x.shape[2] < 100:
                seconds, value = time_call(run_harmonic, x, scores.logp.reshape(4, -1))
                yield "harmonic", value + shift, seconds, np.nan
                if name != "mixture":
                    seconds, value = time_call(run_smc, model, seed)
                    yield "SMC", value, seconds, np.nan


def main():
    options = parse_arguments(__doc__, 20, MODELS, needs_data=True, draws=1000, peers=20, slow=3)
    options.cache.mkdir(exist_ok=True)
    for logger in ("pymc", "pymc.stein"):
        logging.getLogger(logger).setLevel("ERROR")
    table = {}
    for name in options.models:
        model, truth = MODELS[name](
            options.data, np.random.default_rng([options.first_seed, len(name)])
        )
        rows = pd.DataFrame(
            run_replicates(name, model, options), columns=["method", "value", "seconds", "mcse"]
        )
        rows["error"] = rows["value"] - truth
        by_method = rows.groupby("method", sort=False)
        stein_rows = rows[rows["method"] == "ours"]
        errors = by_method["error"].apply(lambda error: np.sqrt(np.mean(error**2)))
        errors = errors.reindex(errors.index.union(["ours"], sort=False))
        table[name] = {
            "dims": sum(value.size for value in model.initial_point().values()),
            **errors,
            "gain": (errors.reindex(["normal", "warp3"]).min() / errors["ours"]) ** 2,
            "bias": stein_rows["error"].mean(),
            "covered": (stein_rows["error"].abs() <= 1.96 * stein_rows["mcse"]).sum()
            / options.replicates,
            "MCSE / error": stein_rows["mcse"].median() / errors["ours"],
            **by_method["seconds"].median().add_suffix(" (s)"),
        }
        print(name, {key: float(f"{value:.3g}") for key, value in table[name].items()}, flush=True)
    table = pd.DataFrame(table).T
    print(table.to_string(float_format="{:.3g}".format))
    if options.peers:
        gain = compute_geometric_mean(table["gain"].values)
        print("geometric mean of the gains:", round(gain))
        report_target(
            "25 times less squared error, and 5 on each", gain >= 25 and table["gain"].min() >= 5
        )
    report_target("90% covered on each", table["covered"].min() >= 0.9)
    report_target("an MCSE under 3 times the real error", table["MCSE / error"].max() < 3)


if __name__ == "__main__":
    main()
