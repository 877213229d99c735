"""Text to token ids and back, and the formats of a reply: thoughts and tool calls.

Uses tokenizers and Jinja directly, since transformers would import torch.
"""
