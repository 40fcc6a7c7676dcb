"""Re-export every private name of PyMC and PyTensor that the package uses.

A new release of either can move these names, and then only this file changes.
"""

# ruff: noqa: F401
from typing import Any

from pymc.backends.arviz import find_constants, find_observations
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.discrete import DiscreteUniformRV
from pymc.distributions.distribution import (
    DiracDeltaRV,
    PartialObservedRV,
    SymbolicRandomVariable,
    support_point,
)
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.mixture import _BaseMixtureRV as BaseMixtureRV
from pymc.distributions.moments import mean as distribution_mean
from pymc.distributions.multivariate import ICARRV
from pymc.distributions.simulator import SimulatorRV
from pymc.distributions.transforms import Interval
from pymc.distributions.transforms import _default_transform as default_transform
from pymc.distributions.truncated import TruncatedRV
from pymc.exceptions import UndefinedMomentException
from pymc.logprob.abstract import _logcdf as registered_logcdf
from pymc.logprob.abstract import _logprob as registered_logp
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.transforms import CircularTransform, Transform
from pymc.logprob.utils import (
    local_check_parameter_to_ninf_switch,
    local_remove_check_parameter,
    replace_rvs_by_values,
)
from pymc.progress_bar import create_simple_progress
from pymc.pytensorf import replace_vars_in_graphs, rewrite_pregrad
from pymc.sampling.mcmc import assign_step_methods, instantiate_steppers
from pymc.step_methods.arraystep import PopulationArrayStepShared
from pymc.step_methods.compound import BlockedStep, CompoundStep
from pytensor.tensor.subtensor import AdvancedIncSubtensor, indices_from_subtensor
from pytensor.tensor.utils import import_func_from_string


def numba_funcify(*arguments: Any, **options: Any) -> Any:
    """Call PyTensor's ``numba_funcify``, deferring the import of Numba until then."""
    from pytensor.link.numba import dispatch

    return dispatch.numba_funcify(*arguments, **options)


def jax_funcify(graph: Any) -> Any:
    """Call PyTensor's ``jax_funcify``, deferring the import of JAX until then."""
    from pytensor.link.jax import dispatch

    return dispatch.jax_funcify(graph)
