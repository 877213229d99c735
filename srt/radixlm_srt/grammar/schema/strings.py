"""Writes the shape of a string, as a schema or as one pattern for keys."""

from .drafts import Draft, Drafts
from .formats import NATIVE_FORMATS
from .formulas import Match, Scalar
from .limits import Schema, UnenforceableError
from .patterns.native import Patterns, all_of_patterns
from .patterns.tree import ANY, END, Ahead, Choice, Regex, Repeat, Sequence, whole_text
from .probe import UNSATISFIABLE, objection
from .scalars import safe_pattern, verdict
from .tighten import add_format_pattern


def certain_values(shape: Scalar, patterns: Patterns) -> list[str]:
    """The listed values of a shape, but those that a format leaves in doubt."""
    values = shape.values or ()
    return [text for text in values if all(verdict(one, text, patterns) for one in shape.matches)]


def string_drafts(shape: Scalar, patterns: Patterns) -> Drafts:
    for match in shape.matches:
        if match.is_format and not match.holds and not safe_pattern(match):
            return [UnenforceableError("cannot be negated", match.place)]
    try:
        schema = _string_schema(shape, patterns)
        reason = _objection_to(schema)
        if reason and not reason.startswith(UNSATISFIABLE):
            # llguidance gave up on whether the parts have a text in common, so make them one.
            schema = {"type": "string", "pattern": patterns.flatten(string_tree(shape, patterns))}
            reason = _objection_to(schema)
        if reason and not reason.startswith(UNSATISFIABLE):
            raise UnenforceableError(f"is too much for the regex engine: {reason}")
    except UnenforceableError as error:
        raise error.at(shape.matches[-1].place if shape.matches else None) from None
    return [] if reason else [Draft(schema)]


def _string_schema(shape: Scalar, patterns: Patterns) -> Schema:
    schema: Schema = {"type": "string"}
    if shape.least:
        schema["minLength"] = shape.least
    if shape.most is not None:
        schema["maxLength"] = shape.most
    parts = []
    for match in shape.matches:
        is_native = match.is_format and match.holds and match.source in NATIVE_FORMATS
        if is_native and "format" not in schema:
            schema["format"] = match.source
        else:
            parts += _native_patterns(match, patterns)
    if shape.excluded:
        parts.append(patterns.flatten(none_of(shape.excluded)))
    return schema | all_of_patterns(parts)


def _native_patterns(match: Match, patterns: Patterns) -> list[str]:
    try:
        return patterns.native(safe_pattern(match), match.holds)
    except UnenforceableError as error:
        raise error.at(match.place) from None


def _objection_to(schema: Schema) -> str:
    if not schema.keys() & {"pattern", "format", "allOf"}:
        return ""
    final = schema | {"allOf": list(schema.get("allOf", []))}
    add_format_pattern(final)
    return objection(final)


def none_of(texts: tuple[str, ...] | list[str]) -> Regex:
    return Ahead(Choice(tuple(map(whole_text, texts))), holds=False)


def string_tree(shape: Scalar, patterns: Patterns) -> Regex:
    """Assertions that hold at the start of a text only if it has the shape."""
    parts = [patterns.tree(safe_pattern(match), match.holds) for match in shape.matches]
    if shape.least or shape.most is not None:
        parts.append(Ahead(Sequence((Repeat(ANY, shape.least, shape.most), END)), holds=True))
    return Sequence((*parts, none_of(shape.excluded)))
