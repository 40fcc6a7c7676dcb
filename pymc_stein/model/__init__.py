"""Compute positions and scores from a PyMC model, and find where Stein's identity holds."""
