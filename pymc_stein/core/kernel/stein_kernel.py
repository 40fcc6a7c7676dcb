"""Create the Stein kernel of a set of draws on the requested backend."""

from pymc_stein.core.kernel.base_kernel import KERNEL_REGISTRY, BaseKernel
from pymc_stein.core.kernel.interface import SteinKernel
from pymc_stein.core.kernel.preconditioner import KernelSpace


def get_kernel_class(base_kernel: BaseKernel) -> type[SteinKernel]:
    """Register ``base_kernel``, and return the kernel class of its backend."""
    # A Dask worker receives the kernel by unpickling, so its registry may lack the entry.
    KERNEL_REGISTRY.setdefault(base_kernel.digest, base_kernel)
    # Importing Numba or JAX takes half a second or more, so the import is deferred.
    if base_kernel.backend == "jax":
        from pymc_stein.core.kernel.jax_backend import DeviceKernel

        return DeviceKernel
    from pymc_stein.core.kernel.cpu.backend import CpuKernel

    return CpuKernel


def create_stein_kernel(space: KernelSpace, base_kernel: BaseKernel) -> SteinKernel:
    return get_kernel_class(base_kernel)(space, base_kernel)
