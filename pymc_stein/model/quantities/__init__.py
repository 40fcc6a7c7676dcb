"""Compute the values, jumps, gradients and predictive means of user-defined quantities."""
