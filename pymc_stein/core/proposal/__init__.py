"""A normalized density that approximates the posterior, fitted from the scores."""
