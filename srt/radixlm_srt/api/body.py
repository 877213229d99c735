"""From a request's bytes to a typed body. Null means absent; a known field works or is refused."""

import codecs
import logging
import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import msgspec
import orjson

from ..common.errors import RequestError

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64
MAX_BRACKETS = 2**19
MAX_LOGGED_FIELDS = 256

logger = logging.getLogger("radixlm")


class Body(msgspec.Struct, kw_only=True):
    # Fields that would change the answer and are not implemented, with the values that ask for nothing.
    REFUSED: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Fields that cannot change the answer.
    INERT: ClassVar[tuple[str, ...]] = ()


B = TypeVar("B", bound=Body)


def parse_json(data: bytes) -> dict[str, Any]:
    if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:  # Building that many objects holds the GIL for long.
        raise RequestError(f"The request has more than {MAX_BRACKETS} opening brackets")
    try:
        value = orjson.loads(data.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The request is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("The request must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        members = [each.values() if isinstance(each, dict) else each for each in level]
        # Testing the types first passes quickly over a long list of token ids.
        level = [x for each in members if {dict, list} & set(map(type, each)) for x in each if type(x) in (dict, list)]
        if not level:
            return value
    raise RequestError(f"The request is nested more than {MAX_NESTING} levels deep")


class BodyReader:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def read(self, fields: Mapping[str, Any], kind: type[B], prefix: str = "") -> B:
        given = {}
        for name, value in fields.items():
            if value is None or name in kind.INERT:
                continue
            if name in kind.__struct_fields__:
                given[name] = (
                    int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
                )
            elif name not in kind.REFUSED:
                self._log_unknown(prefix + name)
            elif value not in kind.REFUSED[name]:
                message = f"{prefix}{name} is not supported by this server: leave it out"
                raise RequestError(message, prefix + name, "unsupported_parameter")
        try:
            return msgspec.convert(given, kind, str_keys=True)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at ")
            if missing := re.fullmatch(r"Object missing required field `(\w+)`", str(error)):
                raise RequestError(f"{prefix}{missing[1]} is required", prefix + missing[1]) from None
            param = prefix + path.partition("$.")[2].rstrip("`").removesuffix("[...]")
            raise RequestError(f"{param}: {problem}", param) from None

    def _log_unknown(self, name: str) -> None:
        name = name[:80]
        if name not in self._logged and len(self._logged) < MAX_LOGGED_FIELDS:
            self._logged.add(name)
            logger.warning("Ignoring the unknown request field %r", name)
