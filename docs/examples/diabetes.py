"""Print the README's tables for the diabetes data of Efron et al. (2004). Needs scikit-learn."""

import arviz as az
import pymc as pm
from sklearn.datasets import load_diabetes

import pymc_stein

PREDICTORS = ["bmi", "bp"]
COLUMNS = ["mean", "sd", "eti94_lb", "eti94_ub", "mcse_mean", "mcse_sd"]


def main():
    patients = load_diabetes(as_frame=True).frame
    x = (patients[PREDICTORS] / patients[PREDICTORS].std()).to_numpy()
    with pm.Model(coords={"predictor": PREDICTORS}):
        beta = pm.Normal("beta", 0, 50, dims="predictor")
        mean = pm.Normal("alpha", 150, 100) + x @ beta
        pm.Normal("progression", mean, pm.HalfNormal("sigma", 100), observed=patients["target"])
        pm.Deterministic("bmi - bp", beta[0] - beta[1])
        idata = pm.sample(chains=4, random_seed=0)

        options = {"var_names": ["beta", "bmi - bp"], "ci_prob": 0.94, "ci_kind": "eti"}
        print(az.summary(idata, round_to=4, **options)[COLUMNS])
        table = pymc_stein.summary(idata, **options)
        print(table[[*COLUMNS, "mcse_lb", "mcse_ub"]].round(4).to_string())


if __name__ == "__main__":
    main()
