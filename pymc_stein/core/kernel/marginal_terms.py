"""The rows of ``MarginalKernel.weights``, which the compiled loops read as one array."""

ENERGY_TERM, LINEAR_TERM, QUADRATIC_TERM, CROSS_TERM = range(4)
