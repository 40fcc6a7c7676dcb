"""Steps from ``idata`` and a model to arrays, and back to labeled results."""
