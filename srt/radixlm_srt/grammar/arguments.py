"""Holds a call's arguments to their schema in a format's own syntax (text/formats/arguments.py).

As in JSON, an object's keys come in one order: the schema's, or sorted if the template sorts them.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ..text.formats import ReplyFormat
from ..text.formats.arguments import BareKeyArguments, TaggedArguments
from ..text.formats.kinds import ALL_KINDS, OPENERS, SCALARS, Kinds, parameter_kinds
from .lark_writer import NOTHING, LarkWriter
from .schema import UNIQUE_MARK, Schema, UnenforceableError
from .simple_schema import SimpleSchema, pattern_terminal, string_terminal
from .subgrammars import Subgrammar, lark_literal

FREE_KEY = r'/[^\x00-\x1f"<>:{}]+/'  # for a key that the schema does not name
NULLS = ('"null"', '"None"')  # A model that is denied its own spelling would write a string.


def arguments_grammar(
    writer: LarkWriter, form: ReplyFormat, subgrammar: Subgrammar, given: Any, strict: bool
) -> str:
    """An expression for the arguments that ``subgrammar`` allows. ``given`` is the tool's schema.

    What the syntax cannot hold raises UnenforceableError if ``strict``, and else is left out.
    """
    booleans = ("True", "False") if form.style.python_booleans else ("true", "false")
    context = _Context(writer, SimpleSchema(subgrammar), booleans, strict)
    match form.arguments:
        case TaggedArguments() as syntax:
            return _Tagged(context, syntax, given).arguments()
        case BareKeyArguments() as syntax:
            return _BareKeys(context, syntax).arguments()
    return writer.subgrammar(subgrammar)


class _Key(NamedTuple):
    """A key that a schema names, or else a terminal for those that it does not."""

    name: str | None
    terminal: str = ""


# From a key and its value's schema, the expressions for the two together.
MemberWriter = Callable[[_Key, Any], list[str]]


class _Context(NamedTuple):
    """What the two syntaxes share."""

    writer: LarkWriter
    schema: SimpleSchema
    booleans: tuple[str, str]
    strict: bool

    def refuse(self, reason: str) -> None:
        if self.strict:
            raise UnenforceableError(f"{reason} in this model's format of calls")

    def words(self, option: Schema) -> list[str]:
        """The expressions for a schema of booleans, or of null."""
        if option["type"] == "null":
            return list(NULLS)
        allowed = option.get("enum", (True, False))
        spellings = zip((True, False), self.booleans, strict=True)
        return [lark_literal(word) for value, word in spellings if value in allowed]

    def members(
        self, option: Schema, names: list[str], member: MemberWriter, separator: str, empty: str
    ) -> str:
        """An expression for an object's members: the named ones in order, and then any others."""
        rule = self.writer.rule
        required = option.get("required", ())
        # From the last member backwards: all that may follow another, and all that may come first.
        further, first, may_be_empty = self._free_members(option, names, member, separator)
        for name in reversed(names):
            value = option.get("properties", {}).get(name, option.get("additionalProperties", True))
            expressions = member(_Key(name), value)
            if not expressions:
                if name in required:
                    self.refuse(f'has "required" name {name!r}, which cannot be written')
                continue
            own = rule(*expressions)
            if name in required:
                first = [f"{own} {further}"]
                further = rule(f"{separator} {own} {further}")
                may_be_empty = False
            else:
                first = [rule(f"{own} {further}", *first)]
                further = rule(f"({separator} {own})? {further}")
        return rule(*first, empty) if may_be_empty else rule(*first)

    def _free_members(
        self, option: Schema, names: list[str], member: MemberWriter, separator: str
    ) -> tuple[str, list[str], bool]:
        """For the keys without a name: as `members` keeps them, and whether there may be none."""
        key = FREE_KEY
        if names:
            key += f" & ~({' | '.join(map(lark_literal, names))})"
        patterns = option.get("patternProperties", {})
        expressions = []
        for pattern, value in patterns.items():
            expressions += member(_Key(None, f"{key} & {pattern_terminal(pattern)}"), value)
        key += "".join(f" & ~{pattern_terminal(pattern)}" for pattern in patterns)
        expressions += member(_Key(None, key), option.get("additionalProperties", True))

        required = len(option.get("required", ()))
        least = max(option.get("minProperties", 0) - required, 0)
        most = option["maxProperties"] - required if "maxProperties" in option else None
        if not expressions or most == 0:
            return NOTHING, [], True
        free = self.writer.rule(*expressions)
        further = _repeated(f"{separator} {free}", least, most)
        after_first = _repeated(f"{separator} {free}", least - 1, most and most - 1)
        return further, [f"{free} {after_first}"], least == 0


def _repeated(expression: str, least: int, most: int | None) -> str:
    if most == 0:
        return NOTHING
    return f"({expression}){{{max(int(least), 0)},{'' if most is None else int(most)}}}"


def _names(option: Schema) -> list[str]:
    return list(dict.fromkeys([*option.get("properties", ()), *option.get("required", ())]))


def _unlisted(options: list[Schema]) -> list[Schema]:
    """The options, with each array or object that an enum lists as a schema of its own."""
    found: list[Schema] = []
    for option in options:
        if "enum" in option and option["type"] in ("array", "object"):
            found += map(_schema_of, option["enum"])
        else:
            found.append(option)
    return found


def _schema_of(value: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


class _Tagged:
    """Only the parameters have tags. Any value but a string is JSON, and a subgrammar's job."""

    def __init__(self, context: _Context, syntax: TaggedArguments, given: Any) -> None:
        self._context = context
        self._writer = context.writer
        self._syntax = syntax
        self._given = given

    def arguments(self) -> str:
        context = self._context
        empty = self._writer.exactly(self._syntax.empty)
        objects = [
            context.members(option, _names(option), self._parameter, separator="", empty=empty)
            for option in _unlisted(context.schema.options(context.schema.root))
            if option["type"] == "object"
        ]
        return self._writer.rule(*objects)

    def _parameter(self, key: _Key, schema: Any) -> list[str]:
        syntax = self._syntax
        if key.name is not None and syntax.after_key[0] in key.name:
            return []
        options = self._context.schema.options(schema)
        rivals: Kinds = frozenset()  # the kinds that the parser could take a string for
        if not syntax.after_json_key:
            is_certain = key.name is not None or "anyOf" not in self._context.schema.root
            rivals = parameter_kinds(self._given, key.name) if is_certain else ALL_KINDS

        strings = self._strings([one for one in options if one["type"] == "string"], rivals)
        others = self._others([one for one in options if one["type"] != "string"])
        by_tag = ((syntax.after_key, strings), (syntax.after_json_key or syntax.after_key, others))
        return [f"{self._key(key, after)} {value}" for after, value in by_tag if value]

    def _key(self, key: _Key, after: str) -> str:
        writer = self._writer
        before = writer.exactly(self._syntax.before_key)
        if key.name is None:
            return f"{before} {writer.ended_by(key.terminal, after)}"
        return f"{before} {writer.followed_by(lark_literal(key.name), after)}"

    def _strings(self, options: list[Schema], rivals: Kinds) -> str | None:
        if not options:
            return None
        end = self._syntax.after_value
        lookalikes = [f"{lark_literal(mark)} TEXT" for mark in OPENERS if OPENERS[mark] in rivals]
        for kind in SCALARS:
            if kind in rivals:
                lookalikes.append(f"/{SCALARS[kind]}/ ({lark_literal(end[0])} TEXT)?")
        text = " | ".join(f"({string_terminal(option)})" for option in options)
        if lookalikes:
            text = f"({text}) & ~({' | '.join(lookalikes)})"
        return self._writer.ended_by(text, end)

    def _others(self, options: list[Schema]) -> str | None:
        context = self._context
        values = []
        in_json = []
        for option in options:
            if option["type"] in ("boolean", "null"):
                values += context.words(option)
            else:
                in_json.append(option)
        if in_json:
            values.append(self._writer.subgrammar(context.schema.subgrammar(in_json)))
        if not values:
            return None
        return f"{self._writer.rule(*values)} {self._writer.exactly(self._syntax.after_value)}"


class _BareKeys:
    """Every value has the format's syntax, so each of its schemas is a rule."""

    def __init__(self, context: _Context, syntax: BareKeyArguments) -> None:
        self._context = context
        self._writer = context.writer
        self._quote = syntax.quote
        self._rules: dict[str, str] = {}  # by the schema's text
        # A schema may refer to itself, so each rule is named first and written later.
        self._unwritten: list[tuple[str, list[Schema], str]] = []

    def arguments(self) -> str:
        start = self._value(self._context.schema.root, where="the arguments")
        assert start
        for name, options, where in self._unwritten:  # The list grows.
            expressions = [self._option(option, where) for option in options]
            self._writer.define(name, *expressions)
        return start

    def _value(self, schema: Any, where: str) -> str | None:
        options = _unlisted(self._context.schema.options(schema))
        text = json.dumps(options)
        if options and text not in self._rules:
            self._rules[text] = self._writer.new_name()
            self._unwritten.append((self._rules[text], options, where))
        return self._rules.get(text)

    def _option(self, option: Schema, where: str) -> str:
        context = self._context
        writer = self._writer
        match option["type"]:
            case "string":
                text = writer.ended_by(string_terminal(option), self._quote)
                return f"{writer.exactly(self._quote)} {text}"
            case "boolean" | "null":
                return writer.rule(*context.words(option))
            case "array":
                return f'"[" {self._items(option, where)} "]"'
            case "object":
                names = sorted(_names(option), key=str.lower)
                members = context.members(option, names, self._member, '","', empty=NOTHING)
                return f'"{{" {members} "}}"'
        return writer.subgrammar(context.schema.subgrammar([option]))

    def _member(self, key: _Key, schema: Any) -> list[str]:
        if key.name is None:
            text = key.terminal
        elif ":" in key.name or key.name.startswith("}"):
            return []
        else:
            text = lark_literal(key.name)
        value = self._value(schema, where=repr(key.name) if key.name else "a value")
        return [f"{self._writer.followed_by(text, ':')} {value}"] if value else []

    def _items(self, option: Schema, where: str) -> str:
        if option.get(UNIQUE_MARK):
            self._context.refuse(f'has "uniqueItems" on {where}, which cannot be held')
        least = option.get("minItems", 0)
        most = option.get("maxItems")
        rest = self._value(option.get("items", True), where)
        # The first item is set apart in any case, since no comma comes before it.
        leading = [self._value(one, where) for one in option.get("prefixItems", ())] or [rest]
        leading = leading[: None if most is None else int(most)]

        further = NOTHING
        if rest and leading:
            count = len(leading)
            further = _repeated(f'"," {rest}', least - count, most and most - count)
        for at, item in reversed(list(enumerate(leading))):
            comma = '","' if at else ""
            options = [f"{comma} {item} {further}"] if item else []
            further = self._writer.rule(*options, *([NOTHING] if at >= least else []))
        return further
