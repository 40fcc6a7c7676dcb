"""A call leaves the global state of the process unchanged, and works in restricted processes."""

import importlib
import io
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py

import pymc_stein
from pymc_stein.runtime.threads import get_thread_count
from tests.support.helpers import make_container, make_dataset


def run_script(script, **options):
    """Run ``script`` in a new interpreter, and return its output split at whitespace."""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, **options
    )
    assert not process.returncode, process.stderr
    return process.stdout.split()


@pytest.mark.slow
def test_jax_keeps_float64_setting_of_pytensor():
    pytest.importorskip("jax")
    script = (
        "import jax, numpy as np, pymc_stein\n"
        "pymc_stein.core.ksd(np.eye(3), -np.eye(3), backend='jax')\n"
        "import pytensor.link.jax.dispatch\n"
        "print(jax.numpy.ones(1).dtype)"
    )
    assert run_script(script) == ["float64"]


@pytest.mark.slow
def test_overlapping_calls_restore_blas_thread_count():
    """Two live threads enter the context one after the other, and exit in the same order."""
    script = """
from concurrent.futures import ThreadPoolExecutor
from pymc_stein.runtime.threads import get_threadpool_controller, limit_blas_threads

def print_thread_count():
    pools = get_threadpool_controller().select(user_api="blas").info()
    print(max(pool["num_threads"] for pool in pools))

calls = [(ThreadPoolExecutor(1), limit_blas_threads()) for _ in range(2)]
print_thread_count()
for thread, call in calls:
    thread.submit(call.__enter__).result()
print_thread_count()
for thread, call in calls:
    thread.submit(call.__exit__, None, None, None).result()
print_thread_count()
"""
    before, during, after = run_script(script, env=os.environ | {"OPENBLAS_NUM_THREADS": "2"})
    assert (during, after) == ("1", before)


@pytest.mark.slow
def test_thinning_works_without_writable_cache(tmp_path):
    """A regular file occupies the path of each cache directory, which also blocks root."""
    package = tmp_path / "pymc_stein"
    source = Path(pymc_stein.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    for directory in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (directory / "__pycache__").touch()
    cache_home = tmp_path / "home"
    cache_home.touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(cache_home)
    script = (
        "import numpy as np, pymc_stein\n"
        "x = np.random.default_rng(0).normal(size=(200, 2))\n"
        "print(pymc_stein.__file__, len(pymc_stein.core.thin(x, -x, 5)))"
    )
    assert run_script(script, cwd=tmp_path, env=environment) == [str(package / "__init__.py"), "5"]


def test_custom_op_is_not_called_concurrently(rng):
    shared_state = {}

    @wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def copy_through_shared_state(value):
        shared_state["value"] = float(value)
        time.sleep(1e-4)
        return np.asarray(shared_state["value"])

    with pm.Model() as model:
        x = pm.Normal("x")
    results = [
        make_container(posterior=make_dataset({"x": rng.normal(size=400)})) for _ in range(2)
    ]
    with ThreadPoolExecutor(2) as pool:
        estimates = list(
            pool.map(lambda idata: pm.zvcv(idata, model, copy_through_shared_state(x)), results)
        )
    for idata, estimate in zip(results, estimates, strict=True):
        assert estimate.plain_mean["fn"] == pytest.approx(float(idata.posterior["x"].mean()))


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups exist only on Linux")
@pytest.mark.parametrize(
    ("cgroup_files", "expected"),
    [
        ({"cpu.max": "300000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_thread_count_respects_cpu_quota(monkeypatch, cgroup_files, expected):
    contents = {f"/sys/fs/cgroup/{name}": text for name, text in cgroup_files.items()}
    importlib.import_module("joblib")
    with monkeypatch.context() as patch:
        patch.delenv("NUMBA_NUM_THREADS", raising=False)
        patch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
        patch.setattr(os.path, "exists", contents.__contains__)
        patch.setattr("builtins.open", lambda path: io.StringIO(contents[path]))
        actual = get_thread_count(float("inf"))
    assert actual == expected
