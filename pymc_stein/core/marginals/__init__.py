"""Estimate standard deviations, correlations, quantiles and intervals from estimated means."""
