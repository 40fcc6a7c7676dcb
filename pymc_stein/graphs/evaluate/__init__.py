"""Evaluate a graph on many draws. The entry point is ``batched.BatchedFunction``."""
