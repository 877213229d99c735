"""Turns a state's items into its messages, and those into its text."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, Protocol

from .errors import BackendError
from .ir import Call, Item, Role, has_roles

Message = dict[str, str]


class Render(Protocol):
    """Writes messages as a model's text. The keywords are those of transformers' templates."""

    def __call__(
        self,
        messages: Sequence[Message],
        *,
        continue_final_message: bool = False,
        add_generation_prompt: bool = False,
    ) -> str: ...


class Marks(Protocol):
    """Keeps the control tokens that a message spells apart from those that a template writes.

    It does so by marks in the text, which only the runtime's tokenizer is to see.
    """

    def content(self, text: str, role: str) -> str:
        """Mark the words of a message."""

    def raw(self, text: str) -> str:
        """Make text outside any role fit to stand beside marked text."""

    def remove(self, marked: str) -> str: ...


class NoMarks:
    """For a backend that is sent the messages themselves."""

    def content(self, text: str, role: str) -> str:
        return text

    def raw(self, text: str) -> str:
        return text

    def remove(self, marked: str) -> str:
        return marked


class Template:
    """A chat template, with its variables fixed. What it renders has the marks of ``marks``."""

    def __init__(
        self, render: Render, marks: Marks | None = None, reply_format: str | None = None
    ) -> None:
        self.render = render
        self.reply_format = reply_format  # its name, if the backend is ours
        self.marks = marks or NoMarks()

    @cached_property
    def reply_gap(self) -> str:
        """The space that the template puts between a reply's opening and its content, if any.

        Mistral's templates, and others, leave that space to the model, but write it for a reply
        that is given.
        """
        question = {"role": "user", "content": "?"}
        reply = {"role": "assistant", "content": "!"}
        with suppress(BackendError):
            opening = self.render([question], add_generation_prompt=True)
            with_reply = self.render([question, reply], continue_final_message=True)
            if with_reply == f"{opening} !":
                return " "
        return ""


class Transcript(NamedTuple):
    """A state's text, sorted into messages and what lies between them."""

    messages: list[Message]
    loose: dict[int, str]  # text outside any role, by the number of messages before it
    is_open: bool  # The last message has not ended.

    @classmethod
    def of(cls, items: Sequence[Item]) -> "Transcript":
        """Read the items. Every call among them must have its result."""
        messages: list[Message] = []
        loose: dict[int, str] = {}

        def keep(role: str | None, text: str) -> None:
            if role:
                messages.append({"role": role, "content": text})
            elif text:
                loose[len(messages)] = text

        role = None
        texts: list[str] = []  # since the last role began or ended
        # The end of a thought that the template opened, which it does only for the open message.
        template_closing = ""
        for item in items:
            if isinstance(item, str):
                texts.append(item)
            elif isinstance(item, Call):
                if item.result.closing:
                    if any(texts):
                        texts.append(item.result.closing)
                    else:
                        template_closing = item.result.closing
                texts.append(item.result.text)
            elif isinstance(item, Role):
                keep(role, "".join(texts))
                role = item.name if item.begins else None
                texts = []
                template_closing = ""
        if role:
            texts.insert(0, template_closing)
        keep(role, "".join(texts))
        return cls(messages, loose, is_open=role is not None)

    @property
    def ended_messages(self) -> list[Message]:
        return self.messages[:-1] if self.is_open else self.messages

    @property
    def open_role(self) -> str | None:
        return self.messages[-1]["role"] if self.is_open else None

    @property
    def opens_reply(self) -> bool:
        """Whether it ends where an assistant's message has just begun."""
        return self.is_open and self.messages[-1] == {"role": "assistant", "content": ""}

    @property
    def unfinished(self) -> str:
        """What a call would continue: the open message, or else the text after the last one."""
        if self.is_open:
            return self.messages[-1]["content"]
        return self.loose.get(len(self.messages), "")

    def text(self, template: Template | None) -> str:
        """The text that the model is given."""
        if not self.messages:
            return self.loose.get(0, "")
        assert template is not None
        return template.marks.remove(self.marked_text(template))

    def marked_text(self, template: Template) -> str:
        """The text of a conversation, with its marks.

        All of it is rendered each time, since a template may rewrite earlier turns.
        """
        text = _render(self.messages, template, is_open=self.is_open)
        offsets = {count: self._offset_after(count, text, template) for count in self.loose}
        # From the last to the first, so that no insertion moves the place of another.
        for count in sorted(offsets, reverse=True):
            offset = offsets[count]
            text = text[:offset] + template.marks.raw(self.loose[count]) + text[offset:]
        return text

    def _offset_after(self, count: int, text: str, template: Template) -> int:
        """Where in the rendered ``text`` the first ``count`` messages end."""
        if count == 0:
            return 0
        if count == len(self.messages):
            return len(text)
        head = _render(self.messages[:count], template, is_open=False)
        if text.startswith(head):
            return len(head)

        # The template writes a last turn in another way, so go by what follows that turn's content.
        mark = uuid.uuid4().hex
        marked = list(self.messages)
        turn = marked[count - 1]
        marked[count - 1] = turn | {"content": turn["content"] + mark}
        _, _, turn_end = _render(marked[:count], template, is_open=False).partition(mark)
        _, found, tail = _render(marked, template, is_open=self.is_open).partition(mark + turn_end)
        if not found or not text.endswith(tail):
            raise BackendError(
                f"This model's chat template leaves no place for text after message {count}"
            )
        return len(text) - len(tail)


def _render(messages: Sequence[Message], template: Template, *, is_open: bool) -> str:
    """Render messages so that a reply's first space is there once, whoever wrote it."""
    gap = template.reply_gap
    last = messages[-1]
    if gap:
        messages = [_without_gap(message, gap) for message in messages]
    if not (is_open and last["role"] == "assistant" and len(messages) > 1):
        return template.render(messages, continue_final_message=is_open)
    opening = template.render(messages[:-1], add_generation_prompt=True)
    if not last["content"]:
        return opening
    return opening + gap + template.marks.content(messages[-1]["content"], "assistant")


def _without_gap(message: Message, gap: str) -> Message:
    if message["role"] != "assistant":
        return message
    return message | {"content": message["content"].removeprefix(gap)}


def text_after(items: Sequence[Item], start: int, template: Template | None) -> str:
    """The end of the items' text that ``items[start:]`` account for."""
    if start == 0 or not has_roles(items[start:]):
        return Transcript.of(items[start:]).text(template)
    # A template needs the whole conversation, so render it all with a mark at the place.
    mark = uuid.uuid4().hex
    marked = Transcript.of([*items[:start], mark, *items[start:]])
    _, _, after_mark = marked.text(template).partition(mark)
    return after_mark
