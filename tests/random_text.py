"""Random text, and random ways to divide it, for the seeded tests of parsers."""

from itertools import pairwise

# Whole characters of every length, and bytes that are cut short or are not UTF-8 at all.
BYTE_ATOMS = [
    b"a",
    b"b",
    b" ",
    "é海".encode(),
    "🦉".encode(),
    b"\xff",
    b"\x80",
    b"\xf0\x9f",
    b"\xed\xa0",
    b"\xc0",
    b"\0",
]
MAX_CUTS = 30


def mixture(rng, atoms, most):
    """Join up to ``most`` random atoms, which are all text or all bytes."""
    nothing = b"" if isinstance(atoms[0], bytes) else ""
    count = rng.randint(0, most)
    return nothing.join(rng.choice(atoms) for _ in range(count))


def divided(rng, text):
    """Cut a text into pieces at random places. Some pieces may be empty."""
    count = rng.randint(0, min(len(text), MAX_CUTS))
    cuts = sorted(rng.randint(0, len(text)) for _ in range(count))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
