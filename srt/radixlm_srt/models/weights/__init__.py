"""Where a model's tensors come from: a checkpoint in any format, or random numbers."""
