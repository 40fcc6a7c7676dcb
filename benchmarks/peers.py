"""Adapters that call goodpoints and coreax on float64 arrays, with pymc_stein's kernel."""

import logging
from functools import cache

import jax
import numpy as np
from coreax import Data
from coreax.kernels import PCIMQKernel, SteinKernel
from coreax.solvers import SteinThinning
from goodpoints.jax import dtc
from goodpoints.jax.kernel.precond_stein import PrecondSteinKernel
from goodpoints.jax.kernel.scalar import imq
from goodpoints.jax.mmd import compute_mmd
from goodpoints.jax.sliceable_points import SliceablePoints
from goodpoints.jax.st import stein_thin
from scipy.spatial.distance import pdist

jax.config.update("jax_enable_x64", True)
logging.disable(logging.INFO)


@cache
def build_unit_kernel(dim):
    """Build one unit-scale kernel per dimension, as goodpoints recompiles for each kernel."""
    return PrecondSteinKernel(imq, np.eye(dim), 1.0)


class GoodpointsAdapter:
    """Call goodpoints. The default kernel scale is the covariance and the median distance."""

    def __init__(self, x, score, length_scale=None):
        cholesky = np.eye(x.shape[1])
        if length_scale is None:
            cholesky = np.linalg.cholesky(np.atleast_2d(np.cov(x.T)))
        # A preconditioned kernel is the isotropic kernel in the whitened space.
        self.x = np.linalg.solve(cholesky, x.T).T
        self.score = score @ cholesky
        self.length_scale = length_scale or float(
            np.median(pdist(self.x[:: max(len(x) // 1000, 1)]))
        )
        self.kernel = build_unit_kernel(x.shape[1])
        # Equivalent to goodpoints' prepare_input, which would allocate draws × dims² elements.
        x = self.x / self.length_scale
        score = self.score * self.length_scale
        arrays = {"p": x, "s": score, "Ms": score, "LT_p": x}
        self.points = SliceablePoints({name: jax.numpy.array(a) for name, a in arrays.items()})

    def thin_greedy(self, thinned_count):
        return np.asarray(stein_thin(self.kernel, self.points, thinned_count)[1])

    def compute_ksd(self):
        return float(np.sqrt(compute_mmd(self.kernel, self.points))) / self.length_scale

    def run_kernel_thinning(self, thinned_count, seed=0):
        weights, _ = dtc.skt(self.kernel, self.points, thinned_count, seed)
        return np.repeat(
            np.arange(len(self.x)), np.rint(np.asarray(weights) * thinned_count).astype(int)
        )

    def compute_weights(self, thinned_count, method):
        """Compute non-negative weights with ``method`` ``"sr"`` or the low-rank ``"lsr"``."""
        return np.asarray(getattr(dtc, method)(self.kernel, self.points, thinned_count, 0)[0]).clip(
            0
        )


def make_coreax_thinning(x, score_function, thinned_count, length_scale, regularize=False):
    kernel = SteinKernel(PCIMQKernel(length_scale=length_scale / 2**0.5), score_function)
    solver = SteinThinning(thinned_count, kernel=kernel, unique=False, regularise=regularize)
    reduce = jax.jit(lambda data: solver.reduce(data)[0].unweighted_indices)
    data = Data(jax.numpy.asarray(x))
    return lambda: np.asarray(reduce(data))


def make_coreax_ksd(x, score_function, length_scale):
    kernel = SteinKernel(PCIMQKernel(length_scale=length_scale / 2**0.5), score_function)
    mean = jax.jit(lambda data: kernel.compute_mean(data, data, block_size=256))
    return lambda: float(np.sqrt(mean(x)))
