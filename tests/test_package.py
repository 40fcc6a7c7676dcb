"""The package keeps its import layers, imports lazily, and passes its docstring examples."""

import ast
import doctest
import graphlib
import importlib
import re
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pymc as pm
import pytest

import pymc_stein
from tests.support.helpers import make_idata

PACKAGE = Path(pymc_stein.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))
# Each layer may import only the layers listed after it.
LAYERS = """plots api pipeline results model core groups graphs symbolic runtime internals
errors""".split()  # noqa: SIM905
CORE_LAYERS = """diagnostics evidence marginals discrete mean_estimator control_variates surrogates
weights thinning kernel checks proposal regression operator stats level_sets draws ess
whitening""".split()  # noqa: SIM905
FORBIDDEN_IMPORTS = {("model", "core"), ("core", "groups")}


def get_module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {get_module_name(path): path for path in SOURCES}


def iterate_imports(path):
    """Yield each imported name, including in functions; ``from a import b`` yields ``a.b``."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {
    module: {
        name if name in MODULES else name.rpartition(".")[0]
        for name in iterate_imports(path)
        if name.startswith("pymc_stein.")
    }
    for module, path in MODULES.items()
}


def test_imports_follow_layer_order():
    for module, imported in IMPORTS.items():
        for dependency in imported:
            upper = module.split(".")[1]
            lower = dependency.split(".")[1]
            assert LAYERS.index(upper) <= LAYERS.index(lower), (module, dependency)
            assert (upper, lower) not in FORBIDDEN_IMPORTS, (module, dependency)
            if upper == lower == "core":
                upper = module.split(".")[2]
                lower = dependency.split(".")[2]
                assert CORE_LAYERS.index(upper) <= CORE_LAYERS.index(lower), (module, dependency)


def test_imports_have_no_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(MODULES)


def test_directories_have_at_most_15_modules():
    counts = Counter(path.parent for path in SOURCES if path.stem != "__init__")
    assert max(counts.values()) <= 15


def test_only_internals_module_imports_private_apis():
    private_pattern = re.compile(r"pymc\.\w|pytensor\.(link|tensor\.(utils|subtensor)|(.*\.)?_)")
    importers = {
        name
        for name, path in MODULES.items()
        if any(map(private_pattern.match, iterate_imports(path)))
    }
    assert importers == {"pymc_stein.internals"}


@pytest.mark.slow
def test_package_import_does_not_load_plots():
    script = "import sys, pymc_stein; sys.exit('pymc_stein.plots' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_public_functions_are_added_to_pymc():
    assert (pm.stein_thin, pm.zvcv) == (pymc_stein.stein_thin, pymc_stein.zvcv)


@pytest.mark.parametrize(
    "path",
    [path for path in SOURCES if ">>>" in path.read_text(encoding="utf-8")],
    ids=get_module_name,
)
def test_docstring_examples_pass(path, rng):
    with pm.Model() as model:
        pm.Normal("mu")
    module = importlib.import_module(get_module_name(path))
    namespace = {
        "pm": pm,
        "np": np,
        "model": model,
        "idata": make_idata({"mu": rng.normal(size=2000)}),
    }
    outcome = doctest.testmod(module, extraglobs=namespace)
    assert outcome.attempted > 0
    assert outcome.failed == 0


def test_package_import_loads_no_heavy_dependency():
    script = (
        "import sys, pymc; before = set(sys.modules); import pymc_stein\n"
        "heavy = {'arviz', 'dask', 'jax', 'matplotlib', 'numba', 'scipy.linalg', 'scipy.special'}\n"
        "print(sorted(heavy & set(sys.modules) - before))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert process.stdout.strip() == "[]"


def test_thinning_joins_threads_and_allows_fork(rng, model):
    x = rng.normal(size=(30_000, 4))
    initial_thread_count = threading.active_count()
    pymc_stein.core.thin(x, -x, 20)
    assert threading.active_count() == initial_thread_count
    options = {
        "cores": 2,
        "mp_ctx": "fork",
        "progressbar": False,
        "compute_convergence_checks": False,
    }
    idata = pm.sample(20, tune=20, chains=2, model=model, nuts_sampler="pymc", **options)
    assert idata.posterior.sizes["chain"] == 2


@pytest.mark.slow
def test_compiled_loop_is_loaded_from_disk_cache(tmp_path, monkeypatch):
    # Use a separate cache, since processes that share one can overwrite each other's entries.
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    script = (
        "import numpy as np, pymc_stein.core.kernel.cpu.loops as module, pymc_stein\n"
        "from pymc_stein.core.kernel.base_kernel import resolve_kernel\n"
        "pymc_stein.core.thin(np.eye(3), -np.eye(3), 2)\n"
        "stats = module.compile_loops(resolve_kernel('imq').digest, 0).add_column.stats\n"
        "print(len(stats.cache_hits), len(stats.cache_misses))"
    )
    outputs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert [output.split() for output in outputs] == [["0", "1"], ["1", "0"]]
