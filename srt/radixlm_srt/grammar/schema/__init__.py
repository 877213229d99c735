"""Rewrites a JSON Schema into one that llguidance enforces, and that admits nothing more.

A schema that llguidance takes as it is (triage) is only tightened. Any other is read as a formula
(reader), worked out as shapes (solver), and written back in plain keywords (graph, writer).
"""

from .drafts import UNIQUE_MARK
from .limits import MAX_PROPERTIES, Schema, UnenforceableError
from .rewrite import enforceable

__all__ = ["MAX_PROPERTIES", "UNIQUE_MARK", "Schema", "UnenforceableError", "enforceable"]
