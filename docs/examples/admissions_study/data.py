"""Read or simulate the Graduate Admissions data, and choose its predictors."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LassoCV
from sklearn.model_selection import KFold

SERIAL_NUMBER = "Serial No."
RESPONSE = "Chance of Admit"
COLUMN_RANGES = {
    "GRE Score": (0, 340),
    "TOEFL Score": (0, 120),
    "University Rating": (0, 5),
    "SOP": (0, 5),
    "LOR": (0, 5),
    "CGPA": (0, 10),
    "Research": (0, 1),
    RESPONSE: (0, 1),
}
BOOLEAN_CODES = {"yes": "1", "no": "0", "true": "1", "false": "0"}
MIN_ROW_COUNT = 30


def normalize_name(name: str) -> str:
    """Reduce a column name to lowercase letters, so that ``"LOR "`` matches ``"lor"``."""
    return re.sub("[^a-z]", "", name.lower())


def read_admissions(path: Path) -> pd.DataFrame:
    """Read the columns of ``COLUMN_RANGES`` as numbers, detecting the header and the delimiter."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    is_header = [normalize_name(RESPONSE) in normalize_name(line) for line in lines]
    if not any(is_header):
        raise ValueError(f"no line names the column {RESPONSE!r}. Add that column, or a header.")
    header_index = is_header.index(True)
    cells = pd.read_csv(
        path,
        sep=max(",;\t|", key=lines[header_index].count),
        skiprows=header_index,
        dtype=str,
        encoding="utf-8-sig",
        index_col=False,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    cells = cells.rename(columns=normalize_name).map(str.strip)
    # Index the rows by line number, for error messages.
    cells.index += header_index + 2
    missing_names = [name for name in COLUMN_RANGES if normalize_name(name) not in cells]
    if missing_names:
        raise ValueError(f"line {header_index + 1} lacks the columns {', '.join(missing_names)}.")
    cells = cells[(cells != "").any(axis=1)]
    if len(cells) < MIN_ROW_COUNT:
        raise ValueError(f"it has {len(cells)} rows, and the study needs at least {MIN_ROW_COUNT}.")
    columns = {name: parse_column(name, cells[normalize_name(name)]) for name in COLUMN_RANGES}
    return pd.DataFrame(columns).reset_index(drop=True)


def parse_column(name: str, cells: pd.Series) -> pd.Series:
    """Convert the strings of the column ``name``, indexed by line number, to valid numbers."""
    is_boolean = name == "Research"
    text = cells.str.lower().replace(BOOLEAN_CODES if is_boolean else {})
    # No column reaches 1,000, so a comma can only be a decimal separator.
    text = text.str.replace(",", ".")
    values = pd.to_numeric(text.str.removesuffix("%").str.strip(), errors="coerce")
    values = values / np.where(text.str.endswith("%"), 100, 1)
    lower, upper = COLUMN_RANGES[name]
    is_valid = values.isin([0, 1]) if is_boolean else values.between(lower, upper)
    if not is_valid.all():
        line_number = is_valid.idxmin()
        expected = "yes, no, 1 or 0" if is_boolean else f"a number from {lower} to {upper}"
        raise ValueError(
            f"line {line_number} has {cells[line_number]!r} for {name}, which must be {expected}. "
            "Correct the value or delete the row."
        )
    if values.nunique() == 1:
        raise ValueError(f"{name} is the same in every row, so it cannot be standardized.")
    return values


def simulate_admissions(rng: np.random.Generator, row_count: int = 400) -> pd.DataFrame:
    """Simulate applicants from a one-factor model, on the scales of the real data."""
    ability = rng.normal(size=row_count)

    def simulate_column(
        name: str, mean: float, sd: float, loading: float, step: float
    ) -> np.ndarray:
        standardized = loading * ability + np.sqrt(1 - loading**2) * rng.normal(size=row_count)
        return (np.round((mean + sd * standardized) / step) * step).clip(*COLUMN_RANGES[name])

    table = pd.DataFrame(
        {
            "GRE Score": simulate_column("GRE Score", 317, 11.5, 0.88, 1),
            "TOEFL Score": simulate_column("TOEFL Score", 107, 6, 0.88, 1),
            "University Rating": simulate_column("University Rating", 3.1, 1.1, 0.8, 1),
            "SOP": simulate_column("SOP", 3.4, 1, 0.8, 0.5),
            "LOR": simulate_column("LOR", 3.5, 0.9, 0.72, 0.5),
            "CGPA": simulate_column("CGPA", 8.6, 0.6, 0.93, 0.01),
            "Research": simulate_column("Research", 0.55, 0.4, 0.7, 1),
        }
    )
    effects = [0.002, 0.003, 0.01, 0, 0.02, 0.11, 0.03]
    response = 0.72 + (table - table.mean()) @ effects + rng.normal(scale=0.06, size=row_count)
    return table.assign(**{RESPONSE: response.round(2).clip(0, 1)})


def fit_lasso(table: pd.DataFrame, seed: int) -> pd.Series:
    """Fit a lasso by ten-fold cross-validation, and return its coefficients, largest first.

    The coefficients are on the scale of the raw columns. As in R's glmnet, the penalty acts on
    standardized columns. The thesis includes the serial number as a candidate, so this does too.
    """
    x = table.drop(columns=RESPONSE).assign(**{SERIAL_NUMBER: np.arange(1, len(table) + 1)})
    folds = KFold(10, shuffle=True, random_state=seed)
    lasso = LassoCV(cv=folds, tol=1e-8, max_iter=100_000)
    lasso.fit((x - x.mean()) / x.std(ddof=0), table[RESPONSE])
    # Adding 0.0 converts -0.0 to 0.0.
    coefficients = lasso.coef_ / x.std(ddof=0) + 0.0
    return coefficients.sort_values(key=abs, ascending=False)


def standardize_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Standardize every column except the binary ``Research``."""
    return ((table - table.mean()) / table.std()).assign(Research=table["Research"])
