"""Rewrite a scalar graph so that a loop over it vectorizes and needs only one division."""

from functools import reduce
from math import factorial, floor, log, sqrt
from operator import mul

import pytensor.scalar as ps
from pytensor.graph import Constant, Variable

# Smaller values of these three lose precision.
SQUARING_COUNT = 10
TAYLOR_TERMS = 14
LOG_TERMS = 10
MAX_UNROLLED_POWER = 12
# The logarithm is accurate between 2**-LOG_RANGE and 2**LOG_RANGE.
LOG_RANGE = 128


def make_constant(value: float) -> Variable:
    return ps.constant(value, dtype="float64")


class ScalarRewriter:
    """Apply scalar Ops, replacing ``exp``, ``pow`` and division with cheaper arithmetic.

    A call to the C library's ``exp`` or ``pow`` would prevent SIMD vectorization, and a division
    takes as long as ten multiplications.
    """

    def __init__(self) -> None:
        self.reciprocal_cache: dict[Variable, Variable] = {}
        self.root_cache: dict[tuple[Variable, float], Variable] = {}

    def __call__(self, op: ps.ScalarOp, *inputs: Variable) -> Variable:
        if isinstance(op, ps.Exp):
            return self.build_exp(*inputs)
        if isinstance(op, ps.TrueDiv):
            return inputs[0] * self.build_reciprocal(inputs[1])
        if isinstance(op, ps.Pow) and isinstance(inputs[1], Constant):
            return self.build_power(inputs[0], float(inputs[1].data))
        return op(*inputs)

    def build_reciprocal(self, x: Variable) -> Variable:
        """Build ``1 / x``, reusing the reciprocals of the factors of a product."""
        if x not in self.reciprocal_cache:
            if x.owner is not None and isinstance(x.owner.op, ps.Mul):
                reciprocal = reduce(mul, map(self.build_reciprocal, x.owner.inputs))
            else:
                reciprocal = make_constant(1) / x
            self.reciprocal_cache[x] = reciprocal
        return self.reciprocal_cache[x]

    def build_power(self, x: Variable, exponent: float) -> Variable:
        """Build ``x ** exponent`` as an integer power times a root.

        The exponents of a power and of its derivatives differ by integers, so they share a root.
        """
        integer_part = floor(exponent)
        if abs(integer_part) > MAX_UNROLLED_POWER:
            return x ** make_constant(exponent)
        base = x if integer_part > 0 else self.build_reciprocal(x)
        factors = [base] * abs(integer_part)
        fractional_part = round(exponent - integer_part, 14)
        if fractional_part:
            if fractional_part == 0.5:
                root = ps.sqrt(x)
            else:
                root = self.build_exp(make_constant(fractional_part) * self.build_log(x))
            factors.append(self.root_cache.setdefault((x, fractional_part), root))
        return reduce(mul, factors, make_constant(1))

    @staticmethod
    def build_log(x: Variable) -> Variable:
        """Build ``log x`` from a short series, after scaling by powers of two into ``[1, 2)``.

        The series is ``log(m / √2) = 2 artanh((m − √2) / (m + √2))``, for the mantissa ``m``.
        """
        mantissa = x * make_constant(2.0**LOG_RANGE)
        exponent = make_constant(0.5 - LOG_RANGE)
        step = LOG_RANGE
        while step:
            is_large = mantissa >= make_constant(2.0**step)
            mantissa = ps.switch(is_large, mantissa * make_constant(2.0**-step), mantissa)
            exponent = ps.switch(is_large, exponent + make_constant(step), exponent)
            step //= 2
        ratio = (mantissa - make_constant(sqrt(2))) / (mantissa + make_constant(sqrt(2)))
        series = make_constant(0)
        for term in reversed(range(LOG_TERMS)):
            series = series * (ratio * ratio) + make_constant(2 / (2 * term + 1))
        return exponent * make_constant(log(2)) + ratio * series

    @staticmethod
    def build_exp(x: Variable) -> Variable:
        """Build ``exp x`` from a Taylor series, by scaling and squaring."""
        # The lower bound keeps products of the result away from subnormal floats, which are slow.
        clipped = ps.switch(x < -200.0, make_constant(-200), x)
        scaled = clipped * make_constant(2.0**-SQUARING_COUNT)
        result = make_constant(1 / factorial(TAYLOR_TERMS - 1))
        for power in reversed(range(TAYLOR_TERMS - 1)):
            result = result * scaled + make_constant(1 / factorial(power))
        for _ in range(SQUARING_COUNT):
            result = result * result
        return result
