"""Identify an Op by its class, across PyTensor versions that define it in different modules."""

import sys
from functools import lru_cache

# The modules, of PyTensor 2 and 3, that define the Op classes which this package refers to by name.
OP_MODULES = (
    "pymc.distributions.dist_math",
    "pymc.logprob.utils",
    "pytensor.assumptions.specify",
    "pytensor.compile.ops",
    "pytensor.gradient",
    "pytensor.raise_op",
    "pytensor.scalar.basic",
    "pytensor.scalar.math",
    "pytensor.scan.op",
    "pytensor.tensor.basic",
    "pytensor.tensor.blas",
    "pytensor.tensor.blas.batched",
    "pytensor.tensor.blockwise",
    "pytensor.tensor.elemwise",
    "pytensor.tensor.extra_ops",
    "pytensor.tensor.linalg.constructors",
    "pytensor.tensor.linalg.decomposition.cholesky",
    "pytensor.tensor.linalg.inverse",
    "pytensor.tensor.linalg.solvers.general",
    "pytensor.tensor.linalg.solvers.psd",
    "pytensor.tensor.linalg.solvers.triangular",
    "pytensor.tensor.linalg.summary",
    "pytensor.tensor.math",
    "pytensor.tensor.nlinalg",
    "pytensor.tensor.shape",
    "pytensor.tensor.signal.conv",
    "pytensor.tensor.slinalg",
    "pytensor.tensor.sort",
    "pytensor.tensor.special",
    "pytensor.tensor.subtensor",
    "pytensor.xtensor.basic",
)


def find_op_class(name: str) -> type | None:
    """Return the class called ``name`` that an imported module of ``OP_MODULES`` defines."""
    for module_name in OP_MODULES:
        candidate = getattr(sys.modules.get(module_name), "__dict__", {}).get(name)
        if isinstance(candidate, type) and candidate.__module__ == module_name:
            return candidate
    return None


@lru_cache(maxsize=1024)
def get_class_key(op_class: type) -> str:
    """Return the key of ``op_class`` in tables of Ops, or ``""`` for a third-party class.

    The name of a class in ``OP_MODULES`` is the key of that class alone. Another class with that
    name, such as the sparse ``Dot``, has its qualified name as its key.
    """
    if not op_class.__module__.startswith(("pytensor.", "pymc.", "pymc_stein.")):
        return ""
    if find_op_class(op_class.__name__) in (op_class, None):
        return op_class.__name__
    return f"{op_class.__module__}.{op_class.__name__}"
