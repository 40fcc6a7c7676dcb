"""Hypothesis tests of draws and of samplers."""
