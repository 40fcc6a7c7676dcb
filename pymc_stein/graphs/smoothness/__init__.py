"""Find the discontinuities and kinks of a graph."""
