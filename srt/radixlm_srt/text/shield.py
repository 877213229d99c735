"""Marks the control tokens that a conversation spells, before a chat template is given it.

What the template itself writes has no marks, and so stays control.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

from jinja2 import nodes

from ..common.errors import RequestError
from .formats.base import Turn
from .marks import MARK, Spellings, as_marked
from .reasoning import ThoughtTags
from .tokenizer import CONTROL_TOKEN, PARSED_TAGS, Tokenizer

MAX_MARKS = 2**18  # in one conversation
BARRED_NAME = re.compile(r"[|｜].*\w.*[|｜]")  # as in <|file_sep|>, which no ordinary text has
TOOL_RESULT_TAGS = ("<tool_response>", "</tool_response>")
CLOSING_BRACKETS = "|｜>]"


def control_spellings(tokenizer: Tokenizer, template_source: str, tags: Iterable[str]) -> list[str]:
    """The added tokens that only a template may write.

    Many that give a chat its structure are not called special, such as Qwen's <tool_call>. Others
    look like them and are ordinary text, such as Gemma's <table>: no template writes those.
    ``tags`` are those of the model's replies.
    """
    known = {*PARSED_TAGS, *TOOL_RESULT_TAGS, *tags}
    spellings = []
    for token in tokenizer.backend.get_added_tokens_decoder().values():
        text = token.content
        is_written = text in template_source or text in known
        is_tag = is_written and CONTROL_TOKEN.fullmatch(text)
        has_room_for_mark = len(text) > 1
        if has_room_for_mark and (token.special or is_tag or BARRED_NAME.search(text)):
            spellings.append(text)
    return spellings


class Marker:
    """Marks some spellings in a string, and the parts of one that its neighbours could complete."""

    def __init__(self, spellings: set[str], constants: set[str]) -> None:
        """``constants`` are the strings and the attributes' names that the template has."""
        self.whole = Spellings(spellings)
        self._beginnings = {text[:end] for text in spellings for end in range(1, len(text))}
        self._longest = max(map(len, spellings), default=0)
        self._firsts = {text[0] for text in spellings}

        # A template may write a bracket, a name and a bracket, as in '<' ~ key ~ '>'.
        openings = {text[at:] for text in constants for at in self._unfinished(text)}
        endings = {
            text.removeprefix(opening)
            for text in spellings
            for opening in openings
            if text.startswith(opening) and text != opening
        }
        self._endings = tuple(endings)
        # A name that the template knows is left as it is, since it may be compared.
        self._names = {name for ending in endings for name in _less_brackets(ending)} - constants

    def places(self, text: str) -> Iterable[int]:
        """The index of each character that a mark must follow, in no order."""
        if self._endings:
            unindented = text.lstrip()
            if unindented.startswith(self._endings) or unindented.rstrip() in self._names:
                yield len(text) - len(unindented)
        if any(first in text for first in self._firsts):
            yield from self.whole.starts(text)
            trimmed = text.rstrip()  # as a template may have it
            # This is ordinary text so far. A mark inside it could hide it from a template's tests.
            if list(self._unfinished(trimmed)):
                yield len(trimmed) - 1

    def _unfinished(self, text: str) -> Iterable[int]:
        """Where a spelling begins that the end of the text cuts short."""
        for first in self._firsts:
            at = text.find(first, max(len(text) - self._longest, 0))
            while at >= 0:
                if text[at:] in self._beginnings:
                    yield at
                at = text.find(first, at + 1)


def _less_brackets(ending: str) -> list[str]:
    """The ending, less each number of the brackets that close it."""
    shortest = max(len(ending.rstrip(CLOSING_BRACKETS)), 1)
    return [ending[:end] for end in range(shortest, len(ending))]


class Markers:
    """One template's two markers: for an assistant's own words, and for everything else.

    A reply holds the tags of its thought and of its calls as text. When it comes back as a message,
    they must be those tokens again, and the template must be able to split it at them.
    """

    def __init__(
        self, spellings: Iterable[str], template: nodes.Template, thought: ThoughtTags
    ) -> None:
        controls = set(spellings)
        constants = _strings_in(template)
        constants |= {node.attr for node in template.find_all(nodes.Getattr)}
        self.data = Marker(controls, constants)
        in_replies = {*PARSED_TAGS, *_separators(template)}
        if thought.open in controls:  # Otherwise the closing tag may end turns too, as in Harmony.
            in_replies |= {thought.open, thought.close}
        self.reply = Marker(controls - in_replies, constants)


def _strings_in(node: nodes.Node) -> set[str]:
    strings = {data.data for data in node.find_all(nodes.TemplateData)}
    values = (constant.value for constant in node.find_all(nodes.Const))
    return strings | {value for value in values if isinstance(value, str)}


def _separators(template: nodes.Template) -> set[str]:
    """The strings at which a template splits text."""
    separators = set()
    for call in template.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in ("split", "rsplit"):
            separators |= {arg.value for arg in call.args if isinstance(arg, nodes.Const)}
    return separators


class Shield:
    """Makes marked copies of the parts of one conversation."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._marks_left = MAX_MARKS

    def turn(self, turn: Turn) -> Turn:
        role = turn["role"]  # It has been checked, and some templates make a token of it.
        marked = {"role": role, "content": self.content(turn["content"], role)}
        return {name: marked.get(name) or self.data(value) for name, value in turn.items()}

    def content(self, text: str, role: str) -> str:
        marker = self._markers.reply if role == "assistant" else self._markers.data
        return self._mark(text, marker)

    def variable(self, value: Any) -> Any:
        """One that is only control tokens, such as a bos_token, is a setting and not text."""
        if isinstance(value, str) and self._markers.data.whole.make_up(value):
            return value
        return self.data(value)

    def data(self, value: Any) -> Any:
        """Mark every string in a value, the keys too."""
        if isinstance(value, str):
            return self._mark(value, self._markers.data)
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if isinstance(value, dict | Mapping):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if type(value) in (tuple, set, frozenset):
            return type(value)(map(self.data, value))
        return value

    def _mark(self, text: str, marker: Marker) -> str:
        text = as_marked(text)
        cuts = set()
        for place in marker.places(text):
            cuts.add(place + 1)
            self._marks_left -= 1
            if self._marks_left < 0:
                message = f"The messages spell more than {MAX_MARKS} special tokens"
                raise RequestError(message, "messages")
        if not cuts:
            return text
        return MARK.join(text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)]))
