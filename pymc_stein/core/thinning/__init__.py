"""Select a subset of the draws. ``thin`` is the entry point, and ``balanced`` the default."""
