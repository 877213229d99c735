"""Sorts a state's items into messages."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field

from ..ir import Call, Item, Json, Message, Offer, Picture, Result, Role


@dataclass(slots=True)
class Transcript:
    """A state's messages, and the text that lies between them. Once made, it is never changed."""

    ended_messages: list[Message] = field(default_factory=list)
    # Text outside any role, by the number of messages before it. The last is in ``_text``.
    _earlier_loose: dict[int, str] = field(default_factory=dict)
    tools: Sequence[Json] = ()  # that the prompt lists
    pictures: dict[str, Picture] = field(default_factory=dict)  # in its text, by their references
    open_role: str | None = None

    _text: str = ""  # since the last role began or ended
    _fields: Json = field(default_factory=dict)  # of the open message, besides role and content
    # The end of a thought that the template opened, which it does only for the open message.
    _template_closing: str = ""

    def extended(self, items: Iterable[Item]) -> "Transcript":
        """A transcript that goes on with these items. Each call among them must have its result."""
        longer = copy(self)
        texts = [self._text]
        for item in with_steps(items):
            if isinstance(item, str):
                texts.append(item)
                if isinstance(item, Picture):
                    longer.pictures = longer.pictures | {item: item}
            elif isinstance(item, Call):
                longer._add_result(item.result, texts)
            elif isinstance(item, Offer):
                longer.tools = item.tools
            elif isinstance(item, Role):
                longer._change_role(item, "".join(texts), shorter=self)
                texts = []
        longer._text = "".join(texts)
        return longer

    def _add_result(self, result: Result, texts: list[str]) -> None:
        if result.closing:
            if any(texts):
                texts.append(result.closing)
            else:
                self._template_closing = result.closing
        texts.append(result.text)
        if result.fields:
            self._fields = self._fields | result.fields

    def _change_role(self, role: Role, text: str, shorter: "Transcript") -> None:
        """Put ``text`` away. What is shared with ``shorter`` is copied before it first changes."""
        if self.open_role:
            if self.ended_messages is shorter.ended_messages:
                self.ended_messages = shorter.ended_messages.copy()
            self.ended_messages.append({"role": self.open_role, "content": text, **self._fields})
        elif text:
            if self._earlier_loose is shorter._earlier_loose:
                self._earlier_loose = shorter._earlier_loose.copy()
            self._earlier_loose[len(self.ended_messages)] = text
        self.open_role = role.name if role.begins else None
        self._fields = role.fields
        self._template_closing = ""

    @property
    def has_messages(self) -> bool:
        return bool(self.ended_messages or self.open_role)

    @property
    def messages(self) -> list[Message]:
        """All the messages, with one that is still open."""
        if not self.open_role:
            return self.ended_messages
        return [*self.ended_messages, {"role": self.open_role, "content": self.unfinished}]

    @property
    def loose(self) -> dict[int, str]:
        """The text outside any role, by the number of messages before it."""
        if self.open_role or not self._text:
            return self._earlier_loose
        return self._earlier_loose | {len(self.ended_messages): self._text}

    @property
    def unfinished(self) -> str:
        """What a call would continue: the open message, or else the text after the last one."""
        return self._template_closing + self._text if self.open_role else self._text

    @property
    def opens_reply(self) -> bool:
        """Whether it ends where an assistant's message has just begun."""
        return self.open_role == "assistant" and not self.unfinished

    def without(self, start: int, end: int) -> "Transcript":
        """A transcript that lacks the ended messages from ``start`` to ``end``."""
        shorter = copy(self)
        shorter.ended_messages = self.ended_messages[:start] + self.ended_messages[end:]
        shorter._earlier_loose = {}
        for count in range(len(shorter.ended_messages) + 1):
            former_count = count if count <= start else count + end - start
            if former_count in self._earlier_loose:
                shorter._earlier_loose[count] = self._earlier_loose[former_count]
        return shorter


def with_steps(items: Iterable[Item]) -> Iterable[Item]:
    """The items, with each tool loop replaced by what it appended."""
    for item in items:
        if isinstance(item, Call) and item.steps:
            yield from item.steps
        else:
            yield item
