"""Standard errors, convergence diagnostics, tail indices and tests of a mean."""
