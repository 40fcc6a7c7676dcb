"""The families of control variates that the default estimator combines."""
