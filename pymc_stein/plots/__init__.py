"""Plots built on arviz-plots. They never write to ``idata``."""
