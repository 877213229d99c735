"""Collects the parts of one grammar, in llguidance's Lark.

Its lexer is greedy and never backs up. So free text and the tag that ends it are one terminal.
"""

import json
import re
from collections.abc import Iterable
from itertools import count
from typing import Any

from ..text.tokenizer import Tokenizer
from .hints import AWAITED
from .subgrammars import Subgrammar, lark_literal
from .vocabulary import token_name

NOTHING = '""'


class LarkWriter:
    """Each method returns an expression. A part that is asked for twice is written once.

    A tag is written as the model would write it: as one token where it has one, and else as text.
    """

    def __init__(self, tokenizer: Tokenizer, tags: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        controls = [re.escape(tag) for tag in tags if self.control(tag)]
        self._control_tags = re.compile(f"({'|'.join(controls) or '(?!)'})")
        self._lines = ["TEXT: /(?s:.*)/"]
        self._awaited: set[str] = set()
        self._numbers = count()
        self._names: dict[tuple[str, str], str] = {}
        self._subgrammars: dict[str, Subgrammar] = {}  # by their text

    def new_name(self, prefix: str = "r") -> str:
        """A name for a rule that is referred to before it is defined."""
        return f"{prefix}{next(self._numbers)}"

    def define(self, name: str, *options: str) -> None:
        self._lines.append(f"{name}: {' | '.join(options)}")

    def rule(self, *options: str) -> str:
        return self._named("r", options)

    def terminal(self, expression: str) -> str:
        return self._named("T", [expression])

    def subgrammar(self, subgrammar: Subgrammar) -> str:
        named = subgrammar | {"name": f"g{len(self._subgrammars)}"}
        return f"@{self._subgrammars.setdefault(json.dumps(subgrammar), named)['name']}"

    def literal(self, text: str) -> str:
        """A fixed text, all in ordinary tokens."""
        return lark_literal(text)

    def control(self, tag: str) -> str | None:
        """The model's control token for a tag, if it has one."""
        token = self._tokenizer.backend.token_to_id(tag)
        return token_name(token) if token in self._tokenizer.control_ids else None

    def exactly(self, text: str) -> str:
        """A fixed text, with its tags as tokens."""
        pieces = [piece for piece in self._control_tags.split(text) if piece]
        return " ".join(self.control(piece) or lark_literal(piece) for piece in pieces) or NOTHING

    def followed_by(self, text: str, end: str) -> str:
        """What the terminal ``text`` matches, and then a fixed text."""
        plain, *_ = self._control_tags.split(end)
        terminal = self.terminal(f"({text}) {lark_literal(plain)}" if plain else text)
        return terminal if plain == end else f"{terminal} {self.exactly(end.removeprefix(plain))}"

    def ended_by(self, text: str, end: str) -> str:
        """What the terminal ``text`` matches, if that does not hold ``end``, and then ``end``."""
        self._await(end)
        return self.followed_by(f"({text}) & ~(TEXT {lark_literal(end)} TEXT)", end)

    def until(self, tag: str, text: str = "TEXT") -> str:
        """Free text and then a tag, which counts spelled out too: the reply is parsed as text."""
        self._await(tag)
        spelled_out = self._named("r", [f"{text} {lark_literal(tag)}"], attribute="[lazy]")
        if not self._control_tags.search(tag):
            return spelled_out
        return self.rule(spelled_out, self.followed_by(text, tag))

    def finish(self, start: str, **notes: Any) -> str:
        """The whole grammar in llguidance's JSON, which ignores ``notes``."""
        outline = {"lark_grammar": "\n".join([f"start: {start}", *self._lines])}
        notes[AWAITED] = sorted(self._awaited - {""})
        return json.dumps({"grammars": [outline, *self._subgrammars.values()], **notes})

    def _await(self, end: str) -> None:
        """The search for an ending sees a control token in its mask, but cannot guess text."""
        self._awaited.add(self._control_tags.split(end)[0])

    def _named(self, prefix: str, options: Iterable[str], attribute: str = "") -> str:
        key = (prefix + attribute, " | ".join(options))
        if key not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + attribute, key[1])
        return self._names[key]
