"""Takes apart a schema that `enforceable` has made simple.

In such a schema a reference, a union and a list of values each stand alone, and every other
keyword speaks of one type.
"""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from ..text.formats.kinds import kind_of
from .schema import Schema
from .schema.formats import STRING_FORMATS
from .schema.tighten import subschemas
from .subgrammars import Subgrammar, lark_literal

TYPES = ["string", "number", "boolean", "null", "array", "object"]
OF_THE_ROOT = ("$defs", "definitions", "$schema", "x-guidance")
NOT_ANCHORS = re.compile(r"\\[^Az]|\[\^")
ANY_TEXT = "(?s:.*)"


class SimpleSchema:
    def __init__(self, subgrammar: Subgrammar) -> None:
        self.root: Schema = subgrammar["json_schema"]

    def options(self, node: Schema | bool) -> list[Schema]:
        """The schemas, of one `type` each, whose union is ``node``. A `const` becomes an `enum`."""
        options: list[Schema] = []
        seen = set()
        unread = [node]
        for one in unread:  # The list grows.
            if one is False or id(one) in seen:
                continue
            seen.add(id(one))
            schema = {} if one is True else one
            if "$ref" in schema:
                unread.append(self._target(schema["$ref"]))
            elif "anyOf" in schema:
                unread += schema["anyOf"]
            else:
                options += _by_type(schema)
        return options

    def subgrammar(self, options: list[Schema]) -> Subgrammar:
        """The subgrammar for some of this schema's options as JSON, with all that they refer to."""
        schema = _copied(options[0] if len(options) == 1 else {"anyOf": options})
        names: dict[str, str] = {}
        definitions = {}
        unread = [schema]
        for part in unread:  # The list grows.
            for node in subschemas(part):
                reference = node.get("$ref")
                if not isinstance(reference, str):
                    continue
                if reference not in names:
                    names[reference] = f"d{len(names)}"
                    definitions[names[reference]] = _copied(self._target(reference))
                    unread.append(definitions[names[reference]])
                node["$ref"] = f"#/$defs/{names[reference]}"
        settings = {"$defs": definitions, "x-guidance": self.root["x-guidance"]}
        return {"json_schema": schema | settings}

    def _target(self, reference: str) -> Any:
        if reference == "#":
            return _without_root_keywords(self.root)
        _, group, name = reference.split("/")
        return self.root.get(group, {}).get(name, {})  # One in an annotation may lead nowhere.


def _by_type(schema: Schema) -> list[Schema]:
    types = schema.get("type", TYPES)
    types = types if isinstance(types, list) else [types]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values is None:
        return [_without_root_keywords(schema) | {"type": name} for name in types]

    by_kind: dict[str, list[Any]] = {}
    for value in values:
        kind = kind_of(value)
        if kind in types or (kind == "number" and "integer" in types and value % 1 == 0):
            by_kind.setdefault(kind, []).append(value)
    return [{"type": kind, "enum": listed} for kind, listed in by_kind.items()]


def _without_root_keywords(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key not in OF_THE_ROOT}


def _copied(value: Any) -> Any:
    return json.loads(json.dumps(value))


def string_terminal(schema: Schema) -> str:
    """A Lark terminal for the texts of a schema of strings, without quotes or escapes."""
    if "enum" in schema:
        return " | ".join(map(lark_literal, schema["enum"]))
    patterns = [part["pattern"] for part in (schema, *schema.get("allOf", ())) if "pattern" in part]
    if schema.get("format") in STRING_FORMATS:
        patterns.append(STRING_FORMATS[schema["format"]].narrow)
    parts = list(map(pattern_terminal, patterns))
    if schema.keys() & {"minLength", "maxLength"}:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        parts.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
    return " & ".join(parts) or "TEXT"


def pattern_terminal(pattern: str) -> str:
    """A Lark terminal for texts that hold a match. An anchor counts for every branch."""
    anchors = NOT_ANCHORS.sub("", pattern)
    before = "" if "^" in anchors or "\\A" in anchors else ANY_TEXT
    after = "" if "$" in anchors or "\\z" in anchors else ANY_TEXT
    return f"/{before}(?:{regex_to_lark(pattern, 'dw')}){after}/"
