"""Gated DeltaNet layers, over a pool of states."""
