"""Simulate parameters and data from a model, for ``joint_test``."""
