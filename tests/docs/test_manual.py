"""Execute the Python code blocks of the README and the manual."""

import re
import warnings
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest

import pymc_stein

ROOT = Path(__file__).parents[2]
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if CODE_BLOCK_PATTERN.search(page.read_text(encoding="utf-8"))
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_code_blocks_run_in_order(page, model, idata, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
    namespace = {
        "np": np,
        "pm": pm,
        "az": az,
        "pymc_stein": pymc_stein,
        "model": model,
        "idata": idata,
    }
    text = page.read_text(encoding="utf-8")
    try:
        for block in CODE_BLOCK_PATTERN.finditer(text):
            # Pad with newlines, so that tracebacks show the line numbers of the page.
            code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            exec(compile(code, str(page), "exec"), namespace)
    finally:
        plt.close("all")
