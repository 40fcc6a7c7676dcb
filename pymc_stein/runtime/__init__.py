"""Threads, Dask tasks, compiled loops and array views, with no dependency on the statistics."""
