"""Control variates from user-defined trial functions, by automatic differentiation."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph import Variable, ancestors
from pytensor.tensor import TensorVariable

from pymc_stein.core.draws import Draws, flatten_chains
from pymc_stein.core.stats.tails import has_infinite_variance
from pymc_stein.core.stats.zero_mean import compute_zero_mean_pvalues
from pymc_stein.errors import SteinError, wrap_errors
from pymc_stein.graphs.evaluate.batched import BatchedFunction, to_plain_tensors
from pymc_stein.graphs.smoothness.discontinuities import DiscontinuityFinder
from pymc_stein.graphs.smoothness.value_and_gradient import ValueAndGradient
from pymc_stein.internals import rewrite_pregrad
from pymc_stein.symbolic.stein import build_slope_and_curvature

Basis = Callable[[TensorVariable], Any]
MAX_FUNCTIONS = 2000
MAX_DERIVATIVES = 2e9
FALSE_POSITIVE_RATE = 1e-5


def evaluate_basis_controls(
    basis: Basis, x: np.ndarray, score: np.ndarray, smooth: np.ndarray
) -> np.ndarray:
    """Evaluate the control variate ``Δu + ∇u · score`` of each trial function ``u``.

    Parameters
    ----------
    basis
        Maps a symbolic position to the trial functions: an expression, or a list of them.
    x, score
        The positions and scores, shape (draw, coordinate).
    smooth
        A mask of the coordinates along which to differentiate. The others are conditioned on.

    Returns
    -------
    numpy.ndarray
        Shape (draw, function).
    """
    smooth_x = x[:, smooth]
    arguments = [smooth_x, x[:, ~smooth]]
    inputs = [pt.tensor(dtype="float64", shape=argument.shape[1:]) for argument in arguments]
    smooth_input = inputs[0]
    original_order = np.argsort(np.argsort(~smooth, kind="stable"))
    position = smooth_input if smooth.all() else pt.concatenate(inputs)[original_order]
    trial = build_basis_vector(basis, position)
    if not smooth.any() or smooth_input not in set(ancestors([trial])):
        raise SteinError(
            "basis depends on no variable that has a score. Write it in terms of continuous "
            "variables without a hard boundary."
        )

    evaluate_trial = BatchedFunction(inputs, [trial], rewrite="never")
    (values,) = evaluate_trial(*(argument[:2] for argument in arguments))
    function_count = values.shape[1]
    if function_count > MAX_FUNCTIONS or function_count * smooth_x.size > MAX_DERIVATIVES:
        raise SteinError(
            f"basis has {function_count:,} functions of {smooth.sum():,} coordinates. The limits "
            f"are {MAX_FUNCTIONS:,} functions, and {MAX_DERIVATIVES:.0e} for functions × "
            "coordinates × draws. Pass fewer functions."
        )

    direction = smooth_input.type()
    trial = pt.specify_shape(trial, function_count)
    try:
        derivatives = build_slope_and_curvature(trial, smooth_input, direction)
    except (NotImplementedError, NullTypeGradError) as error:
        raise SteinError(
            f"basis must have two derivatives, and PyTensor cannot compute them: {error}"
        ) from error
    evaluate_derivatives = BatchedFunction(
        [*inputs, direction], [trial, *derivatives], rewrite="auto"
    )
    values, controls, _ = evaluate_derivatives(*arguments, score[:, smooth])
    # The Laplacian is summed one axis at a time: a graph of all axes takes minutes to vectorize.
    for axis in np.eye(smooth_x.shape[1]):
        controls += evaluate_derivatives(*arguments, np.broadcast_to(axis, smooth_x.shape))[2]
    is_finite = np.isfinite(values).all(axis=1) & np.isfinite(controls).all(axis=1)
    if not is_finite.all():
        raise SteinError(
            f"basis or its derivatives are NaN or infinite at {np.count_nonzero(~is_finite):,} "
            "draws. Use functions that are finite over the whole posterior."
        )
    require_smooth(trial, inputs, arguments, values)
    return controls


def build_basis_vector(basis: Basis, position: TensorVariable) -> TensorVariable:
    """Call ``basis`` on a symbolic position, and flatten its outputs into one float64 vector."""
    with wrap_errors("basis failed on symbolic variables", "Write it with pytensor.tensor."):
        outputs = basis(position)
        if not isinstance(outputs, list | tuple):
            outputs = [outputs]
        graphs = to_plain_tensors(
            [output if isinstance(output, Variable) else pt.as_tensor(output) for output in outputs]
        )
        vector = pt.concatenate([graph.ravel().astype("float64") for graph in graphs])
        return rewrite_pregrad(vector)


def require_smooth(
    trial: TensorVariable,
    inputs: list[TensorVariable],
    arguments: list[np.ndarray],
    values: np.ndarray,
) -> None:
    """Raise if a trial function or its gradient is discontinuous near the draws.

    At a jump or a kink the Laplacian has a delta function, which automatic differentiation omits.

    Parameters
    ----------
    trial
        The symbolic vector of trial functions.
    inputs, arguments
        The smooth and the conditioned coordinates: as symbolic vectors, and as arrays of shape
        (draw, coordinate).
    values
        ``trial`` at the draws, shape (draw, function).
    """
    # One random combination of the functions, along one random direction, tests them all.
    rng = np.random.default_rng(0)
    combination = trial @ (rng.normal(size=values.shape[1]) / (values.std(axis=0) + 1e-12))
    direction = rng.normal(size=arguments[0].shape[1]) * arguments[0].std(axis=0)
    terms = [combination, grad(combination, inputs[0]) @ direction]
    shapes = [argument.shape[1:] for argument in arguments]
    graph = ValueAndGradient(inputs, shapes, terms, pt.zeros(()), inputs[1:])
    value, _, *gradients = graph.function(*arguments)
    with np.errstate(all="ignore"):
        finder = DiscontinuityFinder(
            graph, {inputs[0]}, np.hstack(arguments), value, np.hstack(gradients)
        )
        if finder.find_discontinuous():
            raise SteinError(
                "basis has a jump or a kink near the draws, so its control variates would not "
                "average to zero. Use functions with a continuous gradient, such as "
                "maximum(x, 0) ** 2 instead of maximum(x, 0)."
            )


def require_mean_zero(draws: Draws) -> None:
    """Raise if a control variate in ``draws.basis`` has a nonzero mean or an infinite variance.

    A trial function that grows faster than the density decays violates Stein's identity.
    """
    sd = draws.basis.std(axis=(0, 1))
    if not sd.any():
        return
    controls = draws.basis[..., sd > 0] / sd[sd > 0]
    if draws.weights is not None:
        controls = controls * draws.weights[..., None]
    is_biased = compute_zero_mean_pvalues(controls).min() < FALSE_POSITIVE_RATE / controls.shape[2]
    if is_biased or has_infinite_variance(flatten_chains(controls), draws).any():
        raise SteinError(
            "A function in basis has a pole, or grows too fast for the posterior's tails: its "
            "control variate has no finite variance, or does not average to zero. Remove it, "
            "or make it bounded."
        )
