"""Schemas for addresses and encoded bytes, each admitting only what Pydantic parses."""

import re
import string
import zoneinfo
from collections.abc import Collection
from functools import cache

from ..schema import Schema
from ..schema.formats import HEX, HEXTET, IPV4, LABEL
from .core import Core, RefusedTypeError, limits_of, string_matching

ASCII = r"[\x00-\x7f]*"
TRIMMED = r"([^\s\x85]([\s\S]*[^\s\x85])?)?"

# A host whose last label is a number would be read as an IPv4 address.
DOMAIN = rf"({LABEL}\.)*[a-zA-Z][a-zA-Z0-9]*(-[a-zA-Z0-9]+)*"
SHORT_RUN = f"({HEXTET}(:{HEXTET}){{0,2}})?"
HOST = rf"({DOMAIN}|{IPV4}|\[({SHORT_RUN}::{SHORT_RUN}|{HEXTET}(:{HEXTET}){{7}})\])"
PORT = r"(:([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?"
ESCAPE = f"%{HEX}{HEX}"
USER = rf"(([\w.~-]|{ESCAPE})+(:([\w.~!$*+-]|{ESCAPE})+)?@)?"
URL_CHAR = rf"([\w.~!$&()*+,;=:@/-]|{ESCAPE})"
QUERY = rf"(\?({URL_CHAR}|\?)*)?(#({URL_CHAR}|\?)*)?"
PATH = f"/{URL_CHAR}*"
WITHOUT_HOST = rf"(mailto|urn|tel|data):\w{URL_CHAR}*"

RESERVED_DOMAINS = ("arpa", "example", "invalid", "local", "localhost", "onion", "test")
# The counts keep an address within 254 characters, 64 of them before the @.
MAILBOX = r"([\w+-]{1,64}|[\w+-]{1,31}\.[\w+-]{1,32}|[\w+-]{1,15}(\.[\w+-]{1,15}){2,3})"
MAIL_LABELS = r"([a-z0-9]{1,24}(-[a-z0-9]{1,12}){0,2}\.){1,3}"
PERSON = "[a-zA-Z]{1,30}( [a-zA-Z]{1,30}){0,5}"
BYTE_SIZE = r"\d{1,15}(\.\d{1,3})? ?(B|[KMGTPE]i?B)"


def url_schema(node: Core) -> Schema:
    if node.get("min_length") is not None:
        raise RefusedTypeError("a URL cannot be held to min_length, since parsing shortens some")
    schemes = node.get("allowed_schemes")
    hosts = HOST + PORT
    if node["type"] == "multi-host-url":
        hosts = f"{hosts}(,{hosts})*"

    forms = []
    with_host = [re.escape(scheme) for scheme in schemes or () if scheme != "file"]
    if with_host or not schemes:
        scheme = "|".join(with_host) or _word_other_than(["file"]) + r"[0-9]?(\+[a-z0-9]+)?"
        forms.append(f"({scheme})://{USER}{hosts}({PATH})?{QUERY}")
    if not node.get("host_required") and node["type"] == "url":
        if not schemes or "file" in schemes:
            forms.append(f"file://{PATH}")
        if not schemes:
            forms.append(WITHOUT_HOST)
    if not forms:
        raise RefusedTypeError("a file URL cannot be held to having a host")

    schema = string_matching("|".join(forms))
    if node.get("max_length") is not None:  # Leave room for what parsing adds.
        added = node.get("default_path") or "/"
        if node.get("default_port"):
            added += f":{node['default_port']}"
        schema["maxLength"] = node["max_length"] - len(added)
    return schema


def _word_other_than(words: Collection[str], may_end: bool = False) -> str:
    """A pattern for a short word in lower case that is none of these."""
    firsts = sorted({word[0] for word in words if word})
    others = "".join(letter for letter in string.ascii_lowercase if letter not in firsts)
    options = [f"[{others}][a-z]{{0,15}}"]
    for first in firsts:
        rests = [word[1:] for word in words if word.startswith(first)]
        options.append(first + _word_other_than(rests, may_end="" not in rests))
    return "(" + "|".join(options) + (")?" if may_end else ")")


def email_schema(node: Core, named: bool = False) -> Schema:
    if node.get("pattern") is not None:
        raise RefusedTypeError("an email address cannot be held to a pattern")
    address = f"{MAILBOX}@{MAIL_LABELS}{_word_other_than(RESERVED_DOMAINS)}"
    schema = string_matching(f"{PERSON} <{address}>" if named else address)
    lengths = {"min_length": "minLength", "max_length": "maxLength"}
    return schema | {keyword: node[name] for name, keyword in lengths.items() if name in node}


def zone_schema(node: Core) -> Schema:
    if not _zones():
        raise RefusedTypeError("ZoneInfo needs a time zone database, such as the package tzdata")
    return {"type": "string", "enum": list(_zones())}


@cache
def _zones() -> list[str]:
    return sorted(zoneinfo.available_timezones())


def encoded_schema(encoding: str, node: Core, is_text: bool = False) -> Schema:
    """Bytes in hex, base64 or base64url. A text is ASCII, so that its bytes always decode."""
    if limits_of(node):
        raise RefusedTypeError(f"a value in {encoding} cannot be held to a length or a pattern")
    if encoding == "hex":
        return string_matching(f"({HEX}{HEX})*")
    alphabet = string.ascii_uppercase + string.ascii_lowercase + string.digits
    alphabet += "-_" if encoding == "base64url" else "+/"

    def digit(zero_bits: int) -> str:
        allowed = [char for value, char in enumerate(alphabet) if not value & zero_bits]
        return "[" + "".join(allowed).replace("-", r"\-") + "]"

    # The bit of each digit that is the highest of a byte
    first, second, third = (0b100000, 0b001000, 0b000010) if is_text else (0, 0, 0)
    three_bytes = digit(first) + digit(second) + digit(third) + digit(0)
    two_bytes = digit(first) + digit(second) + digit(0b000011) + "="
    one_byte = digit(first) + digit(0b001111) + "=="
    return string_matching(f"({three_bytes})*({two_bytes}|{one_byte})?")
