"""Text to token ids and back. Uses tokenizers and Jinja directly: transformers would import torch."""
