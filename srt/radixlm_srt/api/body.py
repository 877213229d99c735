"""Turns a request's bytes into a typed body.

Null means absent. A known field works or is refused, and an unknown one is logged and ignored.
"""

import codecs
import logging
import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import msgspec
import orjson

from ..common.errors import RequestError
from .errors import UNSUPPORTED

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64
MAX_BRACKETS = 2**19  # Building more objects than this holds the GIL for long.
MAX_LOGGED_FIELDS = 256
MAX_LOGGED_NAME = 80  # characters
EXACT_FLOATS_BELOW = 2**53
CONTAINERS = frozenset({dict, list})

logger = logging.getLogger("radixlm")

# For `Body.REFUSED`: a field that is refused whatever its value.
ALWAYS = ()


class RefusedFieldError(RequestError):
    """It names the field as the client sent it, which may be our own name for another."""


def unless(*harmless: object) -> tuple[object, ...]:
    """For `Body.REFUSED`: a field that is accepted with these values, which ask for nothing."""
    return harmless


class Body(msgspec.Struct, kw_only=True):
    """The base of every request's body. A subclass declares the fields that work."""

    # Fields that would change the answer, and are not implemented.
    REFUSED: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # What to do instead of sending some of those.
    REMEDIES: ClassVar[Mapping[str, str]] = {}
    # Fields that cannot change the answer.
    INERT: ClassVar[tuple[str, ...]] = ()


B = TypeVar("B", bound=Body)


def parse_json(data: bytes) -> dict[str, Any]:
    """Parse a JSON object, within the limits on its number of containers and their depth."""
    if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
        raise RequestError(f"The request has more than {MAX_BRACKETS} opening brackets")
    try:
        value = orjson.loads(data.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The request is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("The request must be a JSON object")
    _check_nesting(value)
    return value


def _check_nesting(value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        level = _containers_inside(level)
        if not level:
            return
    raise RequestError(f"The request is nested more than {MAX_NESTING} levels deep")


def _containers_inside(containers: list[Any]) -> list[Any]:
    inside = []
    for container in containers:
        members = container.values() if isinstance(container, dict) else container
        # Testing the types first passes quickly over a long list of token ids.
        if not CONTAINERS.isdisjoint(map(type, members)):
            inside += [member for member in members if type(member) in CONTAINERS]
    return inside


class BodyReader:
    """Makes bodies from parsed JSON, and logs each unknown field once."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def read(self, fields: Mapping[str, Any], kind: type[B], prefix: str = "") -> B:
        """Check ``fields`` against ``kind``. In an error, ``prefix`` goes before a field's name."""
        given = {}
        for name, value in fields.items():
            if value is None or name in kind.INERT:
                continue
            if name in kind.__struct_fields__:
                given[name] = _int_if_whole(value)
            elif name not in kind.REFUSED:
                self._log_unknown(prefix + name)
            elif value not in kind.REFUSED[name]:
                remedy = kind.REMEDIES.get(name, "leave it out")
                message = f"{prefix}{name} is not supported by this server: {remedy}"
                raise RefusedFieldError(message, prefix + name, UNSUPPORTED)
        try:
            return msgspec.convert(given, kind, str_keys=True)
        except msgspec.ValidationError as error:
            raise _request_error(error, prefix) from None

    def _log_unknown(self, name: str) -> None:
        name = name[:MAX_LOGGED_NAME]
        if name not in self._logged and len(self._logged) < MAX_LOGGED_FIELDS:
            self._logged.add(name)
            logger.warning("Ignoring the unknown request field %r", name)


def _int_if_whole(value: object) -> object:
    """Make 5 of 5.0, so that it can stand where an integer is wanted."""
    if isinstance(value, float) and value.is_integer() and abs(value) < EXACT_FLOATS_BELOW:
        return int(value)
    return value


def _request_error(error: msgspec.ValidationError, prefix: str) -> RequestError:
    """Reword msgspec's error, and take the field's name from it."""
    missing = re.fullmatch(r"Object missing required field `(?P<name>\w+)`", str(error))
    if missing:
        param = prefix + missing["name"]
        return RequestError(f"{param} is required", param)
    # The others read like: Expected `int`, got `str` - at `$.stop_token_ids[0]`
    problem, _, place = str(error).partition(" - at ")
    _, _, path = place.rstrip("`").partition("$.")
    param = prefix + path.removesuffix("[...]")  # That stands for a key of a mapping.
    unknown = re.fullmatch(r"Invalid (?:enum )?value (?P<value>.*)", problem)
    if unknown and param.endswith(".type"):
        message = f"{param} is {unknown['value']:.80}, which is not supported by this server"
        return RequestError(message, param, UNSUPPORTED)
    return RequestError(f"{param}: {problem}", param)
