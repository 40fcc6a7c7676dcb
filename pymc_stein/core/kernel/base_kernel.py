"""Resolve a named or custom base kernel to a validated graph for the compiled loops."""

import hashlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.mode import Mode
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph import Constant, ancestors, graph_replace, rewrite_graph, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import Elemwise

from pymc_stein import runtime
from pymc_stein.errors import SteinError
from pymc_stein.graphs.evaluate.options import Backend, validate_backend
from pymc_stein.graphs.flags import set_graph_flags
from pymc_stein.symbolic import kernels, stein
from pymc_stein.symbolic.kernels import KERNELS, OFFSET, Profile

Kernel: TypeAlias = str | Profile
KERNEL_HINT = (
    "Pass an elementwise PyTensor function of the squared distance, such as "
    f"lambda r: (1 + r) ** -0.25, or one of {', '.join(KERNELS)}."
)


@dataclass(frozen=True)
class BaseKernel:
    """A base kernel and the Stein operator to apply to it.

    Attributes
    ----------
    profile
        The kernel as a function of the squared distance.
    order
        The order of the Stein operator: 1 for ``div g + s · g``, 2 for ``Δg + s · ∇g``.
    digest
        A hash of the profile, the order and the source code. It is part of Numba's cache key, so
        that a loop cached on disk is never stale.
    backend
        The backend that evaluates the kernel.
    """

    profile: Profile
    order: int
    digest: int
    backend: Backend = None

    def build_stein_graph(self, *sums: TensorVariable) -> TensorVariable:
        """Build the Stein kernel of one pair of draws from its five sums over coordinates."""
        if self.order == 1:
            return stein.build_first_order_kernel(self.profile, *sums)
        return stein.build_second_order_kernel(self.profile, *sums)


# Compiled code can capture an integer but not a graph, so it looks kernels up by digest.
KERNEL_REGISTRY: dict[int, BaseKernel] = {}


def resolve_kernel(kernel: Kernel, order: int = 1, backend: Backend = None) -> BaseKernel:
    """Validate and register ``kernel``, which is a name or a function of the squared distance."""
    if order not in (1, 2):
        raise SteinError(f"stein_order={order!r} is not supported. Use 1 or 2.")
    name = next((name for name, profile in KERNELS.items() if kernel is profile), kernel)
    if isinstance(name, str) and name in KERNELS:
        profile = KERNELS[name]
    elif callable(kernel):
        profile, name = trace_profile(kernel)
    else:
        raise SteinError(f"kernel={kernel!r} is unknown. {KERNEL_HINT}")
    cache_key = f"{hash_sources()}{order}{name}".encode()
    # Seven bytes always fit a signed 64-bit integer.
    digest = int.from_bytes(hashlib.sha256(cache_key).digest()[:7])
    if digest not in KERNEL_REGISTRY:
        if name not in KERNELS:
            profile = validate_profile(profile, order)
        KERNEL_REGISTRY[digest] = BaseKernel(profile, order, digest)
    return replace(KERNEL_REGISTRY[digest], backend=validate_backend(backend))


@cache
def hash_sources() -> str:
    """Hash the source files of the compiled loops, together with the PyTensor version."""
    paths = [Path(module.__file__ or "") for module in (kernels, stein)]
    paths += [Path(__file__), Path(__file__).with_stem("marginal_terms")]
    paths += [Path(runtime.__file__).with_stem("jit")]
    paths += sorted(Path(__file__).with_name("cpu").glob("*.py"))
    source = b"".join(path.read_bytes() for path in paths)
    return pytensor.__version__ + hashlib.sha256(source).hexdigest()


def trace_profile(kernel: Profile) -> tuple[Profile, str]:
    """Trace a custom kernel, freezing the current values of the variables that it refers to.

    Returns
    -------
    profile
        The frozen function of the squared distance.
    signature
        A string that identifies the function's graph.
    """
    squared_distance = pt.dscalar("squared_distance")
    try:
        output = pt.as_tensor(kernel(squared_distance))
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise SteinError(f"kernel failed on a symbolic scalar: {error}. {KERNEL_HINT}") from error
    constants = {
        variable: pt.constant(variable.get_value())
        for variable in ancestors([output])
        if isinstance(variable, SharedVariable)
    }
    output = rewrite_graph(graph_replace(output, constants), include=("canonicalize",))
    nodes = list(toposort([output]))
    inputs = {
        variable
        for variable in ancestors([output])
        if variable.owner is None and not isinstance(variable, Constant)
    }
    is_elementwise = all(isinstance(node.op, Elemwise) for node in nodes)
    if output.ndim or inputs != {squared_distance} or not is_elementwise:
        raise SteinError(
            f"kernel={kernel!r} is not an elementwise function of its one argument. {KERNEL_HINT}"
        )
    labels = {squared_distance: "r"} | {node.out: str(index) for index, node in enumerate(nodes)}
    operations = [
        (str(node.op), [labels.get(value) or repr(value.data.item()) for value in node.inputs])
        for node in nodes
    ]
    return lambda r: vectorize_graph(output, {squared_distance: r}), repr(operations)


def validate_profile(profile: Profile, order: int) -> Profile:
    """Reject a profile that has no Stein kernel of this order, or is not positive definite.

    If the profile or a derivative is not finite at zero, the returned profile adds ``OFFSET`` to
    the squared distance.
    """
    grid = np.geomspace(1e-3, 30, 60)
    grid_squared_distances = np.subtract.outer(grid, grid).ravel() ** 2
    squared_distance = pt.dvector()
    derivatives = [profile(squared_distance)]
    try:
        for _ in range(2 * order):
            derivatives.append(
                grad(derivatives[-1].sum(), squared_distance, disconnected_inputs="ignore")
            )
    except (NotImplementedError, NullTypeGradError) as error:
        raise SteinError(f"kernel cannot be differentiated: {error}. {KERNEL_HINT}") from error
    with np.errstate(all="ignore"), set_graph_flags():
        evaluate_derivatives = pytensor.function(
            [squared_distance], derivatives, mode=Mode("py", None)
        )
        offset = 0.0 if np.isfinite(evaluate_derivatives(np.zeros(1))).all() else OFFSET
        on_grid = np.array(evaluate_derivatives(grid_squared_distances + offset))
        near_zero = evaluate_derivatives(OFFSET * np.array([1, 10]))
    has_limit_at_zero = np.isclose(near_zero[order][0], near_zero[order][1], rtol=0.05)
    if not (np.isfinite(on_grid).all() and has_limit_at_zero):
        raise SteinError(f"kernel is not smooth enough for stein_order={order}. {KERNEL_HINT}")
    eigenvalues = np.linalg.eigvalsh(on_grid[0].reshape(len(grid), -1))
    slope_at_zero = near_zero[1][0]
    if slope_at_zero >= 0 or eigenvalues[0] < -1e-8 * eigenvalues[-1]:
        raise SteinError(f"kernel is not positive definite. {KERNEL_HINT}")
    return lambda r: profile(r + offset)
