"""Read and write groups. No other subpackage distinguishes InferenceData from DataTree."""
