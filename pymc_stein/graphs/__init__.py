"""Evaluate PyTensor graphs on many draws, and find their discontinuities."""
