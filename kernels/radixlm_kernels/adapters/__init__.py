"""Low-rank additions to linear layers, where each token of a step may have its own adapter."""
