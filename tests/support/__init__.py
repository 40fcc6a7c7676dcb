"""Models, generators and assertions that several test modules and benchmarks share."""
