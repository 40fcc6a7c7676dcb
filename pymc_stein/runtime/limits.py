"""The limit on the cost of the kernel evaluations in one call."""

from pymc_stein.errors import SteinError

# The cost of the scalar kernel formula per pair of draws, in units of one coordinate.
KERNEL_FORMULA_COST = 8
# The pair count times the cost per pair: about 15 minutes on two cores.
MAX_COST = 1e13


def check_kernel_cost(pair_count: float, dim: int, hint: str) -> None:
    """Raise an error that ends with ``hint`` if the kernel evaluations exceed ``MAX_COST``."""
    cost = pair_count * (dim + KERNEL_FORMULA_COST)
    if cost > MAX_COST:
        raise SteinError(
            f"This call needs {pair_count:.1e} kernel evaluations in {dim} dimensions, which is "
            f"{cost / MAX_COST:.2g} times the limit. {hint}"
        )
