"""Turns a JSON Schema into one that llguidance enforces, and that admits nothing more.

`rewrite.enforceable` runs the passes. Most schemas need only the first two and the last.

1. Check. `document` walks the schema and follows its references; `keywords` knows their forms.
2. Sort. `triage` sees whether it is plain or foreign. In between, `probe` asks llguidance.
3. Read. `reader` makes each keyword a formula of logic (`formulas`), so "not" is a negation.
4. Solve. `solver` and `scalars` work a formula out as a union of shapes. Both passes are exact.
5. Draft. `objects` with `keys`, `arrays`, `strings` with `formats`, and `numbers` put a shape in
   llguidance's keywords (`drafts`). They may leave valid values out, but never let others in.
6. Write. `graph` finds which formulas have a value, and `writer` joins their drafts.
7. Tighten. `tighten` with `bounds` closes the gaps in llguidance's own enforcement.

`patterns` is a package of its own, which rewrites look-arounds and negated patterns.
Any pass may raise UnenforceableError, which names a keyword (`limits`). For a schema that is not
strict, `relax` then drops that keyword, and the passes run again. `recent` keeps results.
"""

from .drafts import UNIQUE_MARK
from .limits import MAX_PARSER_ITEMS, Schema, UnenforceableError
from .rewrite import enforceable

__all__ = ["MAX_PARSER_ITEMS", "UNIQUE_MARK", "Schema", "UnenforceableError", "enforceable"]
