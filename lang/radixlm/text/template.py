"""What the language needs of a model's chat template."""

from collections.abc import Container, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

from ..errors import BackendError
from ..ir import Json, Message


class Render(Protocol):
    """Writes messages as a model's text. The keywords are those of transformers' templates."""

    def __call__(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Json] = (),
        continue_final_message: bool = False,
        add_generation_prompt: bool = False,
        images: Container[str] = (),  # the references that stand for one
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

    def __init__(self, render: Render, marks: Marks | None = None, compiled: Any = None) -> None:
        self.render = render
        self.marks = marks or NoMarks()
        self.compiled = compiled  # the runtime's own object, for bridge.py, if the backend is ours

    @property
    def reply_format(self) -> str | None:
        return self.compiled.format.name if self.compiled else None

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
