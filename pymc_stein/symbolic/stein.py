"""The Stein operator, and the Stein kernel and discrepancy of a base kernel, as graphs."""

import pytensor.tensor as pt
from pytensor.gradient import grad
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor import TensorLike, TensorVariable

from pymc_stein.symbolic.kernels import Profile, imq


def stein_operator(trial: TensorVariable, x: TensorVariable, score: TensorLike) -> TensorVariable:
    """Apply the Stein operator to a trial function ``u``: ``Δu + ∇u · score``.

    The result has mean zero under the distribution with this score.

    Parameters
    ----------
    trial
        An expression of ``x``, of any shape. The operator acts on each element.
    x
        A symbolic vector: one position.
    score
        The gradient of the log density at ``x``.

    Examples
    --------
    >>> import pytensor.tensor as pt
    >>> x = pt.vector("x")
    >>> float(stein_operator(x[0] ** 2, x, score=-x).eval({x: [3.0]}))
    -16.0
    """
    direction = x.type("direction")
    slope, curvature = build_slope_and_curvature(trial, x, direction)
    axis_curvatures = vectorize_graph(curvature, {direction: pt.eye(x.shape[0], dtype=x.dtype)})
    return axis_curvatures.sum(axis=0) + vectorize_graph(slope, {direction: pt.as_tensor(score)})


def build_slope_and_curvature(
    trial: TensorVariable, x: TensorVariable, direction: TensorVariable
) -> tuple[TensorVariable, TensorVariable]:
    """Build the first and second derivatives of each element of ``trial`` along ``direction``."""
    slope = build_directional_derivative(trial, x, direction)
    return slope, build_directional_derivative(slope, x, direction)


def build_directional_derivative(
    output: TensorVariable, x: TensorVariable, direction: TensorVariable
) -> TensorVariable:
    """Build the Jacobian-vector product ``(∂output/∂x) direction``.

    It uses two reverse-mode passes, which every Op with a gradient supports.
    """
    cotangent = output.type()
    vjp = grad(None, x, known_grads={output: cotangent}, disconnected_inputs="ignore")
    jvp = grad(pt.sum(vjp * direction), cotangent, disconnected_inputs="ignore")
    # The added zero keeps direction in the graph where the derivative is identically zero.
    return vectorize_graph(jvp, {cotangent: pt.zeros_like(output)}) + pt.zeros_like(direction)[0]


def build_first_order_kernel(
    kernel: Profile,
    squared_distance: TensorVariable,
    squared_scaled_norm: TensorVariable,
    drift: TensorVariable,
    score_product: TensorVariable,
    trace: TensorLike,
) -> TensorVariable:
    """Build the Stein kernel of ``φ(uᵀΛu)``, with ``u = x − y``, from sums over coordinates.

    Parameters
    ----------
    kernel
        The profile ``φ``.
    squared_distance, squared_scaled_norm
        ``uᵀΛu`` and ``|Λu|²``.
    drift, score_product
        ``(Λu) · (sx − sy)`` and ``sx · sy``, where ``sx`` and ``sy`` are the scores.
    trace
        ``tr Λ``.
    """
    value = kernel(squared_distance)
    slope = differentiate_elementwise(value, squared_distance)
    curvature = differentiate_elementwise(slope, squared_distance)
    return value * score_product - 2 * slope * (drift + trace) - 4 * curvature * squared_scaled_norm


def build_second_order_kernel(
    kernel: Profile,
    squared_distance: TensorVariable,
    directional_score: TensorVariable,
    drift: TensorVariable,
    score_product: TensorVariable,
    dim: TensorLike,
) -> TensorVariable:
    """Apply ``Δ + score · ∇`` to both arguments of ``φ(|u|²)``, with ``u = x − y``.

    Parameters
    ----------
    kernel
        The profile ``φ``.
    squared_distance, directional_score
        ``|u|²`` and ``u · sx``.
    drift, score_product
        ``u · (sx − sy)`` and ``sx · sy``, where ``sx`` and ``sy`` are the scores.
    dim
        The number of coordinates.
    """

    def apply_operator(radial: TensorVariable, score_term: TensorLike) -> TensorVariable:
        slope = differentiate_elementwise(radial, squared_distance)
        curvature = differentiate_elementwise(slope, squared_distance)
        return 4 * squared_distance * curvature + 2 * slope * (dim + score_term)

    # Applied in y, the operator gives laplacian + factor × (u · sy).
    value = kernel(squared_distance)
    laplacian = apply_operator(value, 0)
    factor = -2 * differentiate_elementwise(value, squared_distance)
    # The product rule on factor × (u · sy) adds 2 ∇factor · sy, which acts as two more dimensions.
    factor_term = apply_operator(factor, directional_score + 2)
    product_term = (directional_score - drift) * factor_term + factor * score_product
    return apply_operator(laplacian, directional_score) + product_term


def differentiate_elementwise(value: TensorVariable, argument: TensorVariable) -> TensorVariable:
    return grad(value.sum(), argument, disconnected_inputs="ignore")


def stein_kernel(
    x: TensorLike,
    y: TensorLike,
    score_x: TensorLike,
    score_y: TensorLike,
    *,
    kernel: Profile = imq,
    precision: TensorLike | None = None,
) -> TensorVariable:
    """Build the Stein kernel, ``∇x·∇y k + ∇x k · sy + ∇y k · sx + k sx · sy``.

    Parameters
    ----------
    x, y, score_x, score_y
        Positions and their scores. Coordinates run along the last axis; other axes broadcast.
    kernel
        ``φ`` in ``k(x, y) = φ((x − y)ᵀ Λ (x − y))``. PyTensor takes its derivatives.
    precision
        The matrix ``Λ``; the identity by default.
    """
    x, y, score_x, score_y = map(pt.as_tensor, (x, y, score_x, score_y))
    difference = x - y
    scaled = difference if precision is None else difference @ precision
    return build_first_order_kernel(
        kernel,
        squared_distance=(scaled * difference).sum(-1),
        squared_scaled_norm=(scaled * scaled).sum(-1),
        drift=(scaled * (score_x - score_y)).sum(-1),
        score_product=(score_x * score_y).sum(-1),
        trace=difference.shape[-1] if precision is None else pt.diagonal(precision).sum(),
    )


def ksd(
    x: TensorLike, score: TensorLike, *, kernel: Profile = imq, precision: TensorLike | None = None
) -> TensorVariable:
    """Build the kernel Stein discrepancy of ``(draw, dim)`` arrays: ``√(Σᵢⱼ k(xᵢ, xⱼ)) / n``.

    The graph holds every pair in memory at once. For many draws, use :func:`pymc_stein.core.ksd`.
    """
    x = pt.as_tensor(x)
    score = pt.as_tensor(score)
    matrix = stein_kernel(x[:, None], x, score[:, None], score, kernel=kernel, precision=precision)
    return pt.sqrt(matrix.mean())
