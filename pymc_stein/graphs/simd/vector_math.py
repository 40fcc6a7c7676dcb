"""Emit arithmetic and special functions as LLVM vector instructions.

On most processors, NumPy and Numba compute exponentials and logarithms one element at a time. The
functions here have no branches and no calls, and are accurate to a few units in the last place.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partialmethod
from typing import Any

import numpy as np
import scipy
from llvmlite import ir

LANE_COUNT = 8
FLOAT_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)
INTEGER_VECTOR = ir.VectorType(ir.IntType(64), LANE_COUNT)
MASK_VECTOR = ir.VectorType(ir.IntType(1), LANE_COUNT)
# The IEEE 754 layout of a float64.
MANTISSA_BITS = 52
EXPONENT_BIAS = 1023
# log(2) = LN2_HIGH + LN2_LOW. LN2_HIGH has few significant bits, so its multiples are exact.
LN2_HIGH = 0.693359375
LN2_LOW = -2.121944400546905827679e-4
# Adding this rounds a float to an integer, which is left in the low bits of the mantissa.
ROUNDING_OFFSET = 1.5 * 2.0**MANTISSA_BITS
ERFCX_CENTER = 3.75


@dataclass(frozen=True, eq=False)
class SimdVector:
    """An LLVM vector of ``LANE_COUNT`` floats or booleans, whose operators emit instructions.

    Floats and booleans are converted to each other where an instruction requires it.

    Attributes
    ----------
    builder : llvmlite.ir.IRBuilder
        Receives the instructions.
    value : llvmlite.ir.Value
        Of type ``FLOAT_VECTOR`` or ``MASK_VECTOR``.
    """

    builder: Any
    value: Any

    def emit_instruction(self, instruction: str, *arguments: Any, **options: Any) -> "SimdVector":
        """Call the builder's method ``instruction`` on LLVM values, and wrap the result."""
        return SimdVector(self.builder, getattr(self.builder, instruction)(*arguments, **options))

    def to_floats(self) -> Any:
        if self.value.type == MASK_VECTOR:
            return self.builder.uitofp(self.value, FLOAT_VECTOR)
        return self.value

    def to_mask(self) -> Any:
        return self.value if self.value.type == MASK_VECTOR else (~self.is_equal(0)).value

    def emit_arithmetic(
        self, instruction: str, other: "SimdVector | float", is_reflected: bool = False
    ) -> "SimdVector":
        """Emit a binary ``instruction``, with ``other`` on the left if ``is_reflected``."""
        operands = [self.to_floats(), to_float_vector(other)]
        if is_reflected:
            operands.reverse()
        # The flag allows fused multiply-adds.
        return self.emit_instruction(instruction, *operands, flags=["contract"])

    def emit_comparison(self, relation: str, other: "SimdVector | float") -> "SimdVector":
        """Emit a comparison, which is false if either operand is NaN."""
        return self.emit_instruction(
            "fcmp_ordered", relation, self.to_floats(), to_float_vector(other)
        )

    def emit_intrinsic(self, name: str) -> "SimdVector":
        """Emit a call of the unary intrinsic ``llvm.<name>``, declaring it on first use."""
        full_name = f"llvm.{name}.v{LANE_COUNT}f64"
        module = self.builder.module
        signature = ir.FunctionType(FLOAT_VECTOR, [FLOAT_VECTOR])
        function = module.globals.get(full_name) or ir.Function(module, signature, full_name)
        return self.emit_instruction("call", function, [self.to_floats()])

    __add__ = __radd__ = partialmethod(emit_arithmetic, "fadd")
    __mul__ = __rmul__ = partialmethod(emit_arithmetic, "fmul")
    __sub__ = partialmethod(emit_arithmetic, "fsub")
    __rsub__ = partialmethod(emit_arithmetic, "fsub", is_reflected=True)
    __truediv__ = partialmethod(emit_arithmetic, "fdiv")
    __rtruediv__ = partialmethod(emit_arithmetic, "fdiv", is_reflected=True)
    __lt__ = partialmethod(emit_comparison, "<")
    __le__ = partialmethod(emit_comparison, "<=")
    __gt__ = partialmethod(emit_comparison, ">")
    __ge__ = partialmethod(emit_comparison, ">=")
    is_equal = partialmethod(emit_comparison, "==")
    __abs__ = partialmethod(emit_intrinsic, "fabs")
    sqrt = partialmethod(emit_intrinsic, "sqrt")

    def __neg__(self) -> "SimdVector":
        return self.emit_instruction("fneg", self.to_floats())

    def __invert__(self) -> "SimdVector":
        return self.emit_instruction("not_", self.to_mask())

    def __and__(self, other: "SimdVector") -> "SimdVector":
        return self.emit_instruction("and_", self.to_mask(), other.to_mask())

    def __or__(self, other: "SimdVector") -> "SimdVector":
        return self.emit_instruction("or_", self.to_mask(), other.to_mask())

    def select_lanes(
        self, if_true: "SimdVector | float", if_false: "SimdVector | float"
    ) -> "SimdVector":
        """Emit the equivalent of ``np.where(self, if_true, if_false)``."""
        return self.emit_instruction(
            "select", self.to_mask(), to_float_vector(if_true), to_float_vector(if_false)
        )

    def transform_bits(self, *steps: tuple[str, int]) -> "SimdVector":
        """Apply integer ``steps``, each an instruction and its operand, to the floats' bits."""
        bits = self.builder.bitcast(self.to_floats(), INTEGER_VECTOR)
        for instruction, operand in steps:
            bits = getattr(self.builder, instruction)(bits, INTEGER_VECTOR([operand] * LANE_COUNT))
        return self.emit_instruction("bitcast", bits, FLOAT_VECTOR)


def to_float_vector(operand: SimdVector | float) -> Any:
    """Convert ``operand`` to an LLVM ``FLOAT_VECTOR``, repeating a scalar in every lane."""
    if isinstance(operand, SimdVector):
        return operand.to_floats()
    return FLOAT_VECTOR([float(operand)] * LANE_COUNT)


def float_to_bits(number: float) -> int:
    return int(np.float64(number).view(np.int64))


def evaluate_polynomial(coefficients: Sequence[Any], x: SimdVector) -> SimdVector:
    """Emit ``sum(coefficients[k] * x**k)``, for two or more coefficients.

    Unlike those of Horner's scheme, the steps of Estrin's scheme can execute in parallel.
    """
    pairs = [coefficients[k] + coefficients[k + 1] * x for k in range(0, len(coefficients) - 1, 2)]
    pairs += coefficients[2 * len(pairs) :]
    return pairs[0] if len(pairs) == 1 else evaluate_polynomial(pairs, x * x)


def exp(x: SimdVector) -> SimdVector:
    """Emit ``exp(x) = 2**n exp(r)``, with ``n = round(x / log(2))`` and ``r = x - n log(2)``."""
    # Beyond these limits, the result is 0 or infinite.
    x = (x < -746).select_lanes(-746, (x > 710).select_lanes(710, x))
    n = x * math.log2(math.e) + ROUNDING_OFFSET - ROUNDING_OFFSET
    r = x - n * LN2_HIGH - n * LN2_LOW
    result = 1 + r * evaluate_polynomial([1 / math.factorial(k) for k in range(1, 14)], r)
    # Apply 2**n as two factors, so that the result overflows and underflows where exp(x) does.
    half_n = n * 0.5 + ROUNDING_OFFSET - ROUNDING_OFFSET
    for exponent in (half_n, n - half_n):
        biased_exponent = exponent + (ROUNDING_OFFSET + EXPONENT_BIAS)
        result *= biased_exponent.transform_bits(("shl", MANTISSA_BITS))
    return result


def log(x: SimdVector) -> SimdVector:
    """Emit ``log(x) = n log(2) + 2 atanh((m - 1) / (m + 1))``, for ``x = 2**n m``, √½ ≤ m < √2."""
    # Scaling by 2**64 turns a subnormal number into a normal one.
    is_tiny = x < 1e-300
    scaled = is_tiny.select_lanes(x * 2.0**64, x)
    # With this offset, the exponent field increments at m = √2 and not at m = 2.
    sqrt_half_bits = float_to_bits(0.5**0.5)
    add_offset = ("add", float_to_bits(1.0) - sqrt_half_bits)
    m = scaled.transform_bits(add_offset, ("and_", 2**MANTISSA_BITS - 1), ("add", sqrt_half_bits))
    n = scaled.transform_bits(
        add_offset, ("lshr", MANTISSA_BITS), ("or_", float_to_bits(ROUNDING_OFFSET))
    )
    bias = ROUNDING_OFFSET + EXPONENT_BIAS
    n -= is_tiny.select_lanes(bias + 64, bias)
    ratio = (m - 1) / (m + 1)
    series = evaluate_polynomial([2 / k for k in range(1, 22, 2)], ratio * ratio)
    result = n * LN2_HIGH + (ratio * series + n * LN2_LOW)
    is_regular = (x > 0) & (x < math.inf)
    special_value = x.is_equal(0).select_lanes(-math.inf, (x > 0).select_lanes(x, math.nan))
    return is_regular.select_lanes(result, special_value)


def log1p(x: SimdVector) -> SimdVector:
    """Emit ``log(1 + x)``, with a first-order correction for the rounding of ``1 + x``."""
    rounded = 1 + x
    correction = (x - (rounded - 1)) / rounded
    return log(rounded) + (abs(correction) < 1).select_lanes(correction, 0)


@cache
def fit_erfcx_series() -> list[float]:
    """Fit ``(1 + 2x) erfcx(x)``, for x ≥ 0, by a polynomial in ``(x - c) / (x + c)``.

    ``c`` is ``ERFCX_CENTER``. The coefficients are returned in order of increasing degree.
    """
    nodes = np.polynomial.chebyshev.chebpts1(400)
    x = ERFCX_CENTER * (1 + nodes) / (1 - nodes)
    series = np.polynomial.chebyshev.chebfit(nodes, (1 + 2 * x) * scipy.special.erfcx(x), 21)
    return np.polynomial.chebyshev.cheb2poly(series).tolist()


def compute_erfcx_abs(x: SimdVector) -> SimdVector:
    """Emit ``erfcx(|x|)``, from the polynomial of ``fit_erfcx_series``."""
    ratio = 1 - 2 * ERFCX_CENTER / (abs(x) + ERFCX_CENTER)
    return evaluate_polynomial(fit_erfcx_series(), ratio) * 0.5 / (0.5 + abs(x))


def erfcx(x: SimdVector) -> SimdVector:
    """Emit ``exp(x²) erfc(x)``, using ``erfcx(x) = 2 exp(x²) - erfcx(-x)`` for negative x."""
    erfcx_abs = compute_erfcx_abs(x)
    return (x < 0).select_lanes(2 * exp(x * x) - erfcx_abs, erfcx_abs)


def erfc(x: SimdVector) -> SimdVector:
    tail = exp(-(x * x)) * compute_erfcx_abs(x)
    return (x < 0).select_lanes(2 - tail, tail)


def erf(x: SimdVector) -> SimdVector:
    """Emit ``1 - erfc(x)``, or the Taylor series near zero, where that would lose precision."""
    series = [2 / math.pi**0.5 * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(8)]
    return (abs(x) < 0.2).select_lanes(x * evaluate_polynomial(series, x * x), 1 - erfc(x))
