"""The public functions on InferenceData, one to a file."""
