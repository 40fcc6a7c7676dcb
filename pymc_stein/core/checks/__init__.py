"""Checks for burn-in, stuck chains and bias, which run before the draws are used."""
