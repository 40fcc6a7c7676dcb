"""Unit tests of the admissions study. CI also runs the full script with --quick."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from admissions_study import data, replicates
from admissions_study.regression import Regression
from scipy import stats

import pymc_stein
from tests.support.helpers import make_idata

TABLE = data.simulate_admissions(np.random.default_rng(0))

CSV_WRITERS = {
    "plain": lambda table: table.to_csv(index=False),
    "yes and no": lambda table: table.replace({"Research": {1: "Yes", 0: "no"}}).to_csv(
        index=False
    ),
    "serial and spaces": lambda table: table.add_suffix(" ").to_csv(index_label="Serial No."),
    "names from R": lambda table: table.rename(
        columns=lambda name: name.replace(" ", ".")
    ).to_csv(),
    "semicolons": lambda table: table.to_csv(index=False, sep=";", decimal=","),
    "spreadsheet": lambda table: f"\ufeffAdmissions\n\n{table.to_csv(index=False)},,,,,,,\n",
    "percent": lambda table: table.assign(
        **{data.RESPONSE: table[data.RESPONSE].map("{:.0%}".format)}
    ).to_csv(),
}


def read_csv_text(directory, text):
    """Write ``text`` to a file in ``directory``, and read it with ``read_admissions``."""
    path = directory / "admissions.csv"
    path.write_text(text, encoding="utf-8")
    return data.read_admissions(path)


@pytest.mark.parametrize("csv_format", CSV_WRITERS)
def test_read_admissions_accepts_each_csv_format(tmp_path, csv_format):
    actual = read_csv_text(tmp_path, CSV_WRITERS[csv_format](TABLE))
    pd.testing.assert_frame_equal(actual, TABLE, check_dtype=False)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.drop(columns="LOR"), "lacks the columns LOR"),
        (TABLE.assign(SOP=TABLE["SOP"].mask(TABLE.index == 3)), "line 5 has '' for SOP"),
        (TABLE.assign(Research="maybe"), "line 2 has 'maybe' for Research"),
        (TABLE.assign(CGPA=8), "CGPA is the same"),
        (TABLE.head(3), "3 rows"),
    ],
)
def test_read_admissions_rejects_invalid_files(tmp_path, table, message):
    with pytest.raises(ValueError, match=message):
        read_csv_text(tmp_path, table.to_csv(index=False))


def test_lasso_recovers_simulated_effects_on_raw_scale():
    coefficients = data.fit_lasso(TABLE, 0)
    assert coefficients.index[0] == "CGPA"
    assert coefficients["CGPA"] == pytest.approx(0.11, abs=0.03)


def test_exact_posterior_matches_pymc_model(rng):
    """With 30 rows the prior matters, and ZVCV is unbiased only for the model's own posterior."""
    standardized = data.standardize_columns(TABLE.head(30))
    regression = Regression(standardized[["CGPA", "Research"]], standardized[data.RESPONSE])
    true_means = regression.compute_true_means(20)
    draws = regression.sample_exact(4000, rng).to_numpy()
    residuals = regression.y.values - draws[:, :1] - draws[:, 1:] @ regression.x.values.T
    sigma = np.sqrt((residuals**2).sum(axis=1) / stats.chi2(29).rvs(4000, rng))
    model = regression.build_model()
    idata = make_idata({"alpha": draws[:, 0], "beta": draws[:, 1:], "sigma": sigma}, model)
    scores = pymc_stein.compute_scores(idata, model).isel(chain=0)
    np.testing.assert_allclose(
        regression.compute_score(scores["position"].values), scores["score"], rtol=1e-6, atol=1e-6
    )
    estimate = pm.zvcv(idata, model)
    assert not estimate.notes
    np.testing.assert_allclose(replicates.get_coefficients(estimate.mean)[0], true_means, atol=1e-4)


def test_mse_equals_squared_bias_plus_variance():
    errors = pd.DataFrame({**dict.fromkeys(replicates.GROUP_COLUMNS, 0), "error": [1.0, 3.0]})
    assert replicates.summarize_errors(errors).values.tolist() == [[2, 1, 5]]
