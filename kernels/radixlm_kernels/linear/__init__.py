"""Products with a matrix of weights."""
