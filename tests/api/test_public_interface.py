"""Conventions of all public functions: keyword arguments, exports and printed output."""

import inspect

import pymc as pm
import pytest

import pymc_stein
from pymc_stein.results.estimate import format_with_mcse
from tests.support.helpers import make_idata


def test_functions_with_var_names_accept_filter_vars():
    exports = [getattr(pymc_stein, name) for name in pymc_stein.__all__]
    signatures = [
        inspect.signature(export).parameters for export in exports if inspect.isfunction(export)
    ]
    with_var_names = [parameters for parameters in signatures if "var_names" in parameters]
    assert len(with_var_names) >= 10
    assert all("filter_vars" in parameters for parameters in with_var_names)
    assert pymc_stein.JointTest in exports


@pytest.mark.parametrize(
    ("pattern", "filter_vars", "expected"),
    [("et", "like", ["beta"]), ("a$", "regex", ["beta", "sigma"]), ("~m", "like", ["beta"])],
)
def test_filter_vars_selects_variables_like_arviz(idata, model, pattern, filter_vars, expected):
    assert (
        sorted(pm.zvcv(idata, model, var_names=pattern, filter_vars=filter_vars).mean) == expected
    )


def test_printout_formats_exact_estimate_of_one_parameter(rng):
    with pm.Model() as model:
        pm.Normal("x", 5)
    text = str(pm.zvcv(make_idata({"x": rng.normal(5, size=2000)}), model))
    assert "of 1 parameter\n" in text
    assert text.splitlines()[3].split()[:3] == ["x", "5", "(exact)"]
    assert text.splitlines()[3].endswith(" exact")


def test_estimate_is_rounded_to_precision_of_mcse():
    assert format_with_mcse(1.23456789, 0.00123, 0.02) == "1.2346 ± 0.0012"
