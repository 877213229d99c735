"""The three ways in which formats write a call's arguments. Each is read back as JSON.

Their grammars are in grammar/arguments.py.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from .kinds import ALL_KINDS, JSON_WORDS, OPENERS, Kinds, parameter_kinds, scalar_json
from .reader import Reader, Reading

WORD = re.compile(r"[-+.\w]*")
BARE_VALUE = re.compile(r"[^,\]}]*")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class JsonArguments:
    """One JSON object."""

    def read(self, reply: Reader, schema: Any) -> Reading[None]:
        yield from reply.json_container()

    def write(self, arguments: Any) -> str:
        return to_json(arguments)


@dataclass(frozen=True)
class TaggedArguments:
    """Each parameter between tags: a string as it is, and any other value as JSON."""

    before_key: str
    after_key: str
    after_value: str
    after_json_key: str = ""  # in place of `after_key`, where that says "a string follows"
    empty: str = ""  # what stands in the place of no parameters

    def read(self, reply: Reader, schema: Any) -> Reading[None]:
        key_characters = re.compile(f"[^{re.escape(self.after_key[0])}]*")
        separator = ""
        reply.add_arguments("{")
        while (yield from reply.skip(self.before_key)):
            key = yield from reply.run(key_characters)
            reply.add_arguments(f"{separator}{to_json(key)}: ")
            separator = ", "
            if not self.after_json_key:
                yield from reply.past(self.after_key)
                yield from self._read_value(reply, parameter_kinds(schema, key))
            elif (yield from reply.skip(self.after_key)):
                yield from reply.raw_string(self.after_value)
            else:
                yield from reply.past(self.after_json_key)
                yield from self._read_value(reply, ALL_KINDS)
        reply.add_arguments("}")

    def _read_value(self, reply: Reader, kinds: Kinds) -> Reading[None]:
        if OPENERS.get((yield from reply.peek())) in kinds:
            yield from reply.json_container()
            yield from reply.past(self.after_value)
            return

        word = "" if kinds == {"string"} else (yield from reply.run(WORD))
        scalar = scalar_json(word, kinds)
        if scalar and (yield from reply.peek()) == self.after_value[0]:
            reply.add_arguments(scalar)
            yield from reply.past(self.after_value)
        else:
            yield from reply.raw_string(self.after_value, begun=word)

    def write(self, arguments: Any) -> str:
        text = ""
        for key, value in arguments.items() if isinstance(arguments, dict) else ():
            if isinstance(value, str):
                written = self.after_key + value
            else:
                written = (self.after_json_key or self.after_key) + to_json(value)
            text += self.before_key + key + written + self.after_value
        return text or self.empty


@dataclass(frozen=True)
class BareKeyArguments:
    """Like JSON, but with bare keys in sorted order, no spaces, and raw strings between tags."""

    quote: str

    def read(self, reply: Reader, schema: Any) -> Reading[None]:
        brackets: list[str] = []  # those that are open
        while True:
            mark = yield from reply.skip(self.quote, *"{[,]}")
            if mark is None:
                word = yield from reply.run(BARE_VALUE)
                reply.add_arguments(JSON_WORDS.get(word, word))
            elif mark == self.quote:
                yield from reply.raw_string(self.quote)
            elif mark in "]}":
                reply.add_arguments(mark)
                del brackets[-1:]
            else:
                reply.add_arguments(", " if mark == "," else mark)
                if mark != ",":
                    brackets.append(mark)
                if brackets[-1:] == ["{"] and (yield from reply.peek()) != "}":
                    key = yield from reply.past(":")
                    reply.add_arguments(f"{to_json(key)}: ")
            if not brackets:
                return

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, str):
            return self.quote + arguments + self.quote
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        if isinstance(arguments, dict):
            keys = sorted(arguments, key=str.lower)
            return "{" + ",".join(f"{key}:{self.write(arguments[key])}" for key in keys) + "}"
        return to_json(arguments)


Arguments = JsonArguments | TaggedArguments | BareKeyArguments
