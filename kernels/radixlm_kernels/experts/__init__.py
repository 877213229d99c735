"""Routed experts: a router picks a few gated MLPs for each token, and sums what they give."""
