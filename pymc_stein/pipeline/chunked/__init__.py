"""The pipeline on Dask arrays. These modules schedule tasks, and ``core`` computes them."""
