"""What a model and its blocks are, as plain data: sizes, splits over ranks, and caches."""
