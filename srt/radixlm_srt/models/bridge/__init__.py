"""The bridge to transformers, whose own code runs the families that we have no blocks for."""
