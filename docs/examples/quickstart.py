"""Sample a regression, thin it to 100 draws, and reduce the error of its posterior means."""

import arviz as az
import numpy as np
import pymc as pm

import pymc_stein  # noqa: F401  (adds pm.stein_thin and pm.zvcv)


def main():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 2))
    y = 1 + x @ [0.8, 0.15] + rng.normal(size=100)

    with pm.Model(coords={"predictor": ["dose", "age"]}):
        alpha = pm.Normal("alpha", 0, 5)
        beta = pm.Normal("beta", 0, 5, dims="predictor")
        sigma = pm.HalfNormal("sigma", 2)
        pm.Normal("y", alpha + x @ beta, sigma, observed=y)

        idata = pm.sample(chains=4, random_seed=0)
        thinned = pm.stein_thin(idata, draws=100)
        result = pm.zvcv(
            idata,
            fn={"variance": lambda sigma: sigma**2, "age_matters": beta[1] > 0},
            var_names=["alpha", "beta"],
        )

    print("\nAll 4,000 draws", az.summary(idata, kind="stats", round_to=3), sep="\n")
    print("\nThe 100 thinned draws", az.summary(thinned, kind="stats", round_to=3), sep="\n")
    print(f"\n{result}")


if __name__ == "__main__":
    main()
