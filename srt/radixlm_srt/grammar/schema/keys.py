"""Sorts the keys that an object does not name into classes, each with one formula for its values.

llguidance wants patternProperties that do not overlap, and knows no other limit on keys.
"""

from typing import NamedTuple

from .formulas import FALSE, TRUE, Formula, Object, Scalar, one_of_values
from .limits import UnenforceableError, check_alternatives
from .patterns.native import is_native
from .patterns.tree import ANY, END, START, Choice, Repeat, Sequence, write
from .probe import UNSATISFIABLE, objection
from .solver import Solver
from .strings import certain_values, none_of, string_tree


class KeyClass(NamedTuple):
    shapes: list[Scalar]
    value: Formula


class FreeKeys(NamedTuple):
    names: list[str]  # those that the rules single out, which are then written like named keys
    patterns: dict[str, Formula]
    others: Formula


NO_FREE_KEYS = FreeKeys([], {}, FALSE)


def free_keys(shape: Object, known: list[str], solver: Solver) -> FreeKeys:
    if not shape.rules:
        return FreeKeys([], {}, TRUE)
    try:
        return _free_keys(shape, known, solver)
    except UnenforceableError as error:
        places = [rule.place for rule in shape.rules if rule.place]
        places.sort(key=lambda place: place.keyword in ("patternProperties", "propertyNames"))
        raise error.at(places[-1] if places else None) from None


def _free_keys(shape: Object, known: list[str], solver: Solver) -> FreeKeys:
    names: list[str] = []
    classes = []
    is_exact = True
    for keys, value in _classes(shape, known, solver):
        if any(match.is_format for key in keys for match in key.matches):
            is_exact = False
        names += [name for key in keys for name in certain_values(key, solver.patterns)]
        endless = [key for key in keys if key.values is None]
        if endless:
            classes.append(KeyClass(endless, value))
    taken = {*known, *names}
    classes = [KeyClass([_without(key, taken) for key in keys], value) for keys, value in classes]

    # The keys that match no pattern need none themselves, if every other class is written out.
    live = [one for one in classes if one.value is not FALSE]
    rest = next((one for one in live if is_exact and _is_rest(one.shapes)), None)
    written = [one for one in classes if one is not rest] if rest else live
    patterns = {_pattern(one, [*known, *names], solver): one.value for one in written}
    patterns = {pattern: value for pattern, value in patterns.items() if _has_text(pattern)}
    reason = patterns and objection({"patternProperties": dict.fromkeys(patterns, True)})
    if reason:
        raise UnenforceableError(f"is too much for the regex engine: {reason}")
    return FreeKeys(names, patterns, rest.value if rest else FALSE)


def _classes(shape: Object, known: list[str], solver: Solver) -> list[KeyClass]:
    unnamed = solver.shapes(one_of_values("string", tuple(known)).negation, "string")
    classes = [KeyClass(unnamed, TRUE)]
    for rule in shape.rules:
        split = []
        for keys, value in classes:
            ruled = solver.both(value, rule.value)
            ruled = FALSE if solver.is_hollow(ruled) else ruled
            if ruled is value:
                split.append(KeyClass(keys, value))
            else:
                split.append(KeyClass(solver.apply(keys, rule.keys, "string"), ruled))
                split.append(KeyClass(solver.apply(keys, rule.keys.negation, "string"), value))
        classes = [one for one in split if one.shapes]
        check_alternatives(len(classes))
    return classes


def _without(key: Scalar, taken: set[str]) -> Scalar:
    """llguidance itself keeps the named keys out of the others."""
    return key._replace(excluded=tuple(name for name in key.excluded if name not in taken))


def _is_rest(keys: list[Scalar]) -> bool:
    negated = tuple(match for match in keys[0].matches if not match.holds)
    return keys == [Scalar(matches=negated)]


def _pattern(key_class: KeyClass, names: list[str], solver: Solver) -> str:
    """One pattern for a class. It matches no name, which llguidance would hold to its value too."""
    keys = key_class.shapes
    patterns = solver.patterns
    pattern = _own_pattern(keys)
    if pattern is None:
        pattern = patterns.flatten(Choice(tuple(string_tree(key, patterns) for key in keys)))
    clashes = [name for name in names if patterns.matches(pattern, name)]
    if not clashes or key_class.value is TRUE:
        return pattern
    tree = Choice(tuple(string_tree(key, patterns) for key in keys))
    return patterns.flatten(Sequence((tree, none_of(clashes))))


def _own_pattern(keys: list[Scalar]) -> str | None:
    """A pattern that needs no automaton, if the class is only a length or a native pattern."""
    least = keys[0].least
    most = keys[0].most
    if keys == [Scalar(least=least, most=most)]:
        return write(Sequence((START, Repeat(ANY, least, most), END)))
    for match in keys[0].matches[:1]:
        is_alone = keys == [Scalar(matches=(match,))]
        if is_alone and match.holds and not match.is_format and is_native(match.source):
            return match.source
    return None


def _has_text(pattern: str) -> bool:
    return not objection({"type": "string", "pattern": pattern}).startswith(UNSATISFIABLE)
