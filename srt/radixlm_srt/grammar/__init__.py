"""Constrained generation on llguidance. Host data only: both processes use it."""
