"""The quantities to estimate: their values, metadata and level sets."""
