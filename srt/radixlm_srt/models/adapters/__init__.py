"""LoRA adapters: their files, checked against a model without torch, and their weights."""
