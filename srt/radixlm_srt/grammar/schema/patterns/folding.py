"""Folds a look-around of one character into the class beside it.

`(?!-)[a-z-]{1,63}(?<!-)` is how a host's label is usually written, and its automaton would give too
long a pattern.
"""

from .tree import Ahead, Behind, Chars, Choice, Regex, Repeat, Sequence, chars, other_chars


def folded(parts: list[Regex]) -> list[Regex]:
    """The parts of a sequence that matches just what these do."""
    done: list[Regex] = []
    for part in parts:
        match [*done[-2:], part]:
            case [*_, Ahead(Chars() as test, holds), Repeat(Chars() as run, least, most)] if least:
                done[-1:] = [_passing(run, test, holds), _one_fewer(run, least, most)]
            case [*_, Repeat(Chars() as run, least, most), Behind(test, holds)] if least:
                done[-1:] = [_one_fewer(run, least, most), _passing(run, test, holds)]
            case [Chars() as first, Repeat(Chars() as run, 0, most), Behind(test, holds)] if most:
                longer = Sequence((first, _one_fewer(run, 1, most), _passing(run, test, holds)))
                done[-2:] = [Choice((_passing(first, test, holds), longer))]
            case _:
                done.append(part)
    return done


def _one_fewer(run: Chars, least: int, most: int | None) -> Repeat:
    return Repeat(run, least - 1, None if most is None else most - 1)


def _passing(members: Chars, test: Chars, holds: bool) -> Chars:
    """The members that are in ``test``, or that are not."""
    failing = other_chars(test) if holds else test
    return other_chars(chars([*other_chars(members).ranges, *failing.ranges]))
