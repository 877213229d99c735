"""Rewrites the patterns that llguidance does not take: look-arounds, and negated patterns.

`parser` reads a pattern as a `tree`, with some `folding`. `automaton` makes that deterministic, and
`elimination` writes it as a plain pattern again. `native` does as little of this as it can.
`quotes` works around a fault in how llguidance reads any pattern.
interegular cannot stand in: it has no anchors, no way back to a pattern, and no limit on its work.
"""
