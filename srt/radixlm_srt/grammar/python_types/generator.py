"""Writes the JSON Schema of a type so that every document of it parses, or refuses the type.

Pydantic's own schema leaves out much that it checks, such as a Decimal's digits or a URL's scheme.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticOmit, SchemaValidator, ValidationError

from ..schema import Schema
from . import numbers, texts, times
from .core import (
    Core,
    RefusedTypeError,
    choices_of,
    limits_checked_after,
    limits_of,
    map_leaves,
    node_for,
    own_validator,
    string_matching,
    with_limits,
)
from .defaults import HAS_DEFAULT, excuse_endless_fields

JSON_SCALAR = {"type": ["string", "number", "boolean", "null"]}
FIELDS = ("model-field", "dataclass-field", "typed-dict-field")
UNHASHABLE = ("list", "set", "dict", "deque", "ordered-dict", "counter", "typed-dict")
TAKES_LIMITS = ("int", "float", "str", "bytes", "tuple", "frozenset", "generator", *UNHASHABLE)
SPELLED_ONE_WAY = ("str", "int", "bool", "none", "bytes", "enum", "literal", "date")
# To Pydantic, but not to JSON Schema, \w and \d take in all of Unicode. So their opposites differ.
NEGATED_CLASS = re.compile(r"\\[WDbB]|\[\^[^\]]*\\[wd]")


def _encoded(node: Core) -> Schema:
    annotation = node["function"]["function"].__self__
    is_text = own_validator(node).startswith("EncodedStr")
    return texts.encoded_schema(annotation.encoder.get_json_format(), node, is_text)


def _byte_size(node: Core) -> Schema:
    count = {"type": "integer", "minimum": max(0, node.get("ge", 0), node.get("gt", -1) + 1)}
    names = {"lt": "exclusiveMaximum", "le": "maximum", "multiple_of": "multipleOf"}
    count |= {keyword: node[name] for name, keyword in names.items() if name in node}
    return count if limits_of(node) else {"anyOf": [count, string_matching(texts.BYTE_SIZE)]}


def _path(node: Core) -> Schema:
    example = b"a" if node["schema"]["type"] == "bytes" else "a"
    try:
        node["function"]["function"](example)
    except NotImplementedError as error:  # WindowsPath
        raise RefusedTypeError(str(error)) from error
    return {"type": "string"}


# Our schemas, by the type of a node or by the name of Pydantic's validator in it.
OWN_SCHEMAS: dict[str, Callable[[Core], Schema]] = {
    "decimal": numbers.decimal_schema,
    "fraction": numbers.fraction_schema,
    "fraction_validator": numbers.fraction_schema,
    "complex": numbers.complex_schema,
    "date": times.date_schema,
    "time": times.time_schema,
    "datetime": times.datetime_schema,
    "timedelta": times.timedelta_schema,
    "url": texts.url_schema,
    "multi-host-url": texts.url_schema,
    "EmailStr._validate": texts.email_schema,
    "NameEmail._validate": partial(texts.email_schema, named=True),
    "validate_str_is_valid_iana_tz": texts.zone_schema,
    "EncodedBytes.decode": _encoded,
    "EncodedStr.decode_str": _encoded,
    "ByteSize._validate": _byte_size,
    "path_validator": _path,
}
REFUSALS = {
    "PathType.validate_file": "FilePath depends on what is on the disk. Use Path",
    "PathType.validate_directory": "DirectoryPath depends on what is on the disk. Use Path",
    "PathType.validate_new": "NewPath depends on what is on the disk. Use Path",
    "PathType.validate_socket": "SocketPath depends on what is on the disk. Use Path",
    "import_string": "ImportString would import whatever the model names",
    "PaymentCardNumber.validate": "PaymentCardNumber has a check digit",
    "json": "Json is a document inside a string. Use the inner type",
    "pattern_bytes_validator": "Pattern[bytes] cannot be read from JSON",
    "is-subclass": "a type cannot be read from JSON",
    "callable": "a Callable cannot be read from JSON",
}


def _kind(node: Core) -> str:
    """A node's key in the two tables."""
    name = own_validator(node) or own_validator(node.get("lax_schema", {}))
    if name.startswith("Encoded"):
        encoder = node["function"]["function"].__self__.encoder
        if not encoder.__module__.startswith("pydantic."):
            name = ""  # the caller's own code, like any validator
    return name or str(node["type"])


def _is_known(node: Core) -> bool:
    return _kind(node) in OWN_SCHEMAS or _kind(node) in REFUSALS


def _is_secret(node: Core) -> bool:
    reader = node.get("lax_schema", {}).get("json_schema", {})
    return own_validator(reader) in ("SecretStr", "SecretBytes")


def _without_metadata(node: Core, key: str) -> Core:
    metadata = {name: value for name, value in node.get("metadata", {}).items() if name != key}
    return {**node, "metadata": metadata}


def _parses(node: Core, document: Any) -> bool:
    try:
        SchemaValidator(node).validate_json(json.dumps(document))  # type: ignore[arg-type]
    except ValidationError:
        return False
    return True


class ParsableSchema(GenerateJsonSchema):
    """Pydantic calls a method for each type of node. Each gets a node, and returns its schema."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._nodes: dict[str, Core] = {}  # by the name under which others refer to them

    def generate(self, *args: Any, **options: Any) -> Schema:
        schema = super().generate(*args, **options)
        excuse_endless_fields(schema)
        return schema

    def generate_inner(self, schema: Any) -> Schema:
        kind = _kind(schema)
        if kind in REFUSALS:
            raise RefusedTypeError(REFUSALS[kind])
        if limits_checked_after(schema):
            schema = _without_metadata(schema, "pydantic_js_updates")  # It would repeat them.
        elif kind in OWN_SCHEMAS or _is_secret(schema):
            schema = _without_metadata(schema, "pydantic_js_functions")  # They would replace ours.
        try:
            return super().generate_inner(schema)
        except RefusedTypeError:
            if schema["type"] in FIELDS and schema["schema"]["type"] == "default":
                raise PydanticOmit from None  # The field is left to its default.
            if schema["type"] == "nullable":  # a union with None
                return {"type": "null"}
            raise

    def build_schema_type_to_method(self) -> Any:
        """Put our table before Pydantic's methods. A caller's WithJsonSchema still wins."""

        def ours_or(method: Callable[[Any], Schema]) -> Callable[[Any], Schema]:
            return lambda node: OWN_SCHEMAS.get(_kind(node), method)(node)

        methods = super().build_schema_type_to_method()
        return {name: ours_or(method) for name, method in methods.items()}

    def definitions_schema(self, schema: Any) -> Schema:
        self._nodes |= {node["ref"]: node for node in schema["definitions"]}
        return super().definitions_schema(schema)

    def _map_leaves(self, node: Core, change: Callable[[Core], Core]) -> Core:
        def follow(leaf: Core) -> Core:
            if leaf["type"] != "definition-ref":
                return change(leaf)
            target = self._nodes[leaf["schema_ref"]]
            return self._map_leaves(target, change)

        return map_leaves(node, follow, _is_known)

    # Limits

    def function_after_schema(self, schema: Any) -> Schema:
        return self._limited(schema["schema"], limits_checked_after(schema))

    def chain_schema(self, schema: Any) -> Schema:
        """Pydantic checks a pattern in a later step if the first is not a plain string."""
        first, *later = schema["steps"]
        limits: dict[str, Any] = {}
        for step in later:
            if step["type"] == "is-instance" and first["type"] == "any":  # Hashable
                return dict(JSON_SCALAR)
            if own_validator(step) and step.get("schema", {}).get("type") == "str":
                limits |= limits_of(step["schema"])
        return self._limited(first, limits)

    def _limited(self, node: Core, limits: dict[str, Any]) -> Schema:
        def limit(leaf: Core) -> Core:
            is_callers = leaf["type"] == "function-plain" and not own_validator(leaf)
            if is_callers or _is_known(leaf) or leaf["type"] in TAKES_LIMITS:
                return with_limits(leaf, limits)
            raise RefusedTypeError(f"this {_kind(leaf)} cannot be held to {', '.join(limits)}")

        return self.generate_inner(self._map_leaves(node, limit) if limits else node)

    # Scalars

    def float_schema(self, schema: Any) -> Schema:
        finite = not schema.get("allow_inf_nan", self._config.allow_inf_nan)
        return numbers.narrow_float(super().float_schema(schema), finite)

    def str_schema(self, schema: Any) -> Schema:
        result = super().str_schema(schema)
        patterns = []
        is_stripped = schema.get("strip_whitespace", self._config.str_strip_whitespace)
        if is_stripped and result.keys() & {"minLength", "pattern"}:
            patterns.append(texts.TRIMMED)
        if schema.get("ascii_only") or NEGATED_CLASS.search(result.get("pattern", "")):
            patterns.append(texts.ASCII)
        return result | {"allOf": [string_matching(*patterns)]} if patterns else result

    def bytes_schema(self, schema: Any) -> Schema:
        encoding = self._config.val_json_bytes
        if encoding != "utf8":
            return texts.encoded_schema(encoding, schema)
        result = super().bytes_schema(schema)
        del result["format"]
        # Pydantic counts bytes, and a schema counts characters.
        return result | string_matching(texts.ASCII) if "maxLength" in result else result

    def enum_schema(self, schema: Any) -> Schema:
        return self._readable(schema, super().enum_schema(schema))

    def literal_schema(self, schema: Any) -> Schema:
        return self._readable(schema, super().literal_schema(schema))

    def _readable(self, node: Core, result: Schema) -> Schema:
        for value in result.get("enum") or [result["const"]]:
            if not _parses(node, value):
                name = node["cls"].__name__ if "cls" in node else "Literal"
                raise RefusedTypeError(f"Pydantic cannot read {value!r} from JSON as this {name}")
        return result

    # Containers

    def set_schema(self, schema: Any) -> Schema:
        may_merge = schema.get("min_length", 0) > 1

        def item(leaf: Core) -> Core:
            if may_merge and leaf["type"] not in SPELLED_ONE_WAY:
                raise RefusedTypeError(
                    f"a set of {leaf['type']} cannot be held to min_length, "
                    "since two spellings can be one item"
                )
            return self._hashable(leaf)

        items = self._map_leaves(schema.get("items_schema", {"type": "any"}), item)
        return super().set_schema(schema | {"items_schema": items})

    frozenset_schema = set_schema

    def _hashable(self, leaf: Core) -> Core:
        kind = leaf["type"]
        if kind == "any" and not leaf.get("metadata"):
            return node_for(JSON_SCALAR)
        if kind == "tuple":
            items = [self._map_leaves(one, self._hashable) for one in leaf["items_schema"]]
            return {**leaf, "items_schema": items}
        if kind in UNHASHABLE or (kind in ("model", "dataclass") and not leaf["cls"].__hash__):
            name = leaf["cls"].__name__ if "cls" in leaf else kind
            raise RefusedTypeError(f"a set cannot hold a {name}, which is not hashable")
        return leaf

    def dict_schema(self, schema: Any) -> Schema:
        values = self.generate_inner(schema.get("values_schema", {"type": "any"}))
        result = {"type": "object", "additionalProperties": values or True}
        self.update_with_validations(result, schema, self.ValidationsMapping.object)

        keys_node = self._map_leaves(schema.get("keys_schema", {"type": "any"}), self._key)
        keys = self.generate_inner(keys_node)
        if keys not in ({}, {"type": "string"}):
            result["propertyNames"] = keys
        return result

    frozendict_schema = ordered_dict_schema = counter_schema = dict_schema

    def _key(self, leaf: Core) -> Core:
        """A node for the value as it is spelled in a key, which is always a string."""
        if leaf["type"] in ("int", "float"):
            return node_for(numbers.key_schema(leaf))
        if leaf["type"] == "bool":
            return node_for({"enum": ["true", "false"]})

        result = self.generate_inner(leaf)
        if leaf["type"] in ("enum", "literal"):
            values = result.get("enum") or [result["const"]]
            names = [value if isinstance(value, str) else json.dumps(value) for value in values]
            if _parses({"type": "dict", "keys_schema": leaf}, dict.fromkeys(names)):
                return node_for({"enum": names})
        elif result.get("type", "string") == "string" or result == JSON_SCALAR:
            return leaf
        raise RefusedTypeError(f"Pydantic cannot read a dict's key from JSON as this {_kind(leaf)}")

    def union_schema(self, schema: Any) -> Schema:
        result = super().union_schema(schema)
        if result.get("anyOf") == []:
            self.generate_inner(choices_of(schema)[0])  # It raises, with the reason.
        return result

    def tagged_union_schema(self, schema: Any) -> Schema:
        """The tag is always written, so no document can fit two branches."""
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}

    # Fields

    def field_is_required(self, field: Any, total: bool) -> bool:
        """Ask for a field with a default too: a model that may leave one out always does."""
        if field["schema"]["type"] == "default":
            return field.get("init") is not False
        return super().field_is_required(field, total)

    def default_schema(self, schema: Any) -> Schema:
        """Only mark that there is a default, since it need not be JSON."""
        return self.generate_inner(schema["schema"]) | {HAS_DEFAULT: True}

    def model_field_schema(self, schema: Any) -> Schema:
        alias = schema.get("validation_alias")
        if isinstance(alias, list) and not self._config.populate_by_name:
            paths = alias if isinstance(alias[0], list) else [alias]
            if all(len(path) > 1 for path in paths):
                raise RefusedTypeError(f"the AliasPath {paths[0]} is not a key of its own")
        return super().model_field_schema(schema)
