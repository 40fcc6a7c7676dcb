"""The scores of a posterior: stored, cached or computed, and verified against the model."""
