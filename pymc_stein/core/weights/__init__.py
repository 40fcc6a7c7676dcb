"""Weights that minimize the kernel Stein discrepancy."""
