"""Compute what the evidence needs besides the density: prior masses and data hashes."""
