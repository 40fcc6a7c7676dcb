"""Scripts behind docs/performance.md. Run one with ``python -m benchmarks.<name>``."""
