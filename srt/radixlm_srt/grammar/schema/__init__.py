"""Rewrites a JSON Schema into one that llguidance enforces, and that admits nothing more."""

from .tighten import MAX_PROPERTIES, UNIQUE_MARK, Schema, tighten

__all__ = ["MAX_PROPERTIES", "UNIQUE_MARK", "Schema", "tighten"]
