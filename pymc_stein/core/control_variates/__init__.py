"""Posterior means with control variates. The entry point is the module ``estimate``."""
