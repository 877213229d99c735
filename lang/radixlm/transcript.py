"""From a state's items to its messages and its text."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from .errors import BackendError
from .ir import Call, Item, Role

Message = dict[str, str]


class Template:
    def __init__(self, render: Callable[[Sequence[Message], bool, bool], str]) -> None:
        """``render(messages, continue_final_message, add_generation_prompt)``"""
        self.render = render

    @cached_property
    def reply_gap(self) -> str:
        """Mistral's templates, and others, leave a reply's first space to the model, but write it for a given one."""
        question = [{"role": "user", "content": "?"}]
        with suppress(BackendError):
            opening = self.render(question, False, True)
            if self.render([*question, {"role": "assistant", "content": "!"}], True, False) == f"{opening} !":
                return " "
        return ""


class Transcript(NamedTuple):
    messages: list[Message]
    loose: dict[int, str]  # text outside any role, by the number of messages before it
    is_open: bool  # The last message has not ended.

    @classmethod
    def of(cls, items: Sequence[Item]) -> "Transcript":
        """Every call among the items must have its result."""
        transcript, texts, role = cls([], {}, False), list[str](), None
        closing = ""  # of a thought that the template opened, which it does only for the open message
        for item in (*items, None):
            if isinstance(item, Call) and item.result.closing:
                if any(texts):
                    texts.append(item.result.closing)
                else:
                    closing = item.result.closing
            if isinstance(item, str | Call):
                texts.append(item if isinstance(item, str) else item.result.text)
                continue
            if role:
                transcript.messages.append({"role": role, "content": closing * (item is None) + "".join(texts)})
            elif any(texts):
                transcript.loose[len(transcript.messages)] = "".join(texts)
            if isinstance(item, Role):
                texts, closing, role = [], "", item.name if item.begins else None
        return transcript._replace(is_open=role is not None)

    @property
    def opens_reply(self) -> bool:
        return self.is_open and self.messages[-1] == {"role": "assistant", "content": ""}

    @property
    def unfinished(self) -> str:
        """What a call would continue: the open message, or else the text after the last one."""
        return self.messages[-1]["content"] if self.is_open else self.loose.get(len(self.messages), "")

    def text(self, template: Template | None) -> str:
        """The whole conversation is rendered each time, since a template may rewrite earlier turns."""
        if not self.messages:
            return self.loose.get(0, "")
        assert template is not None
        text = _render(self.messages, self.is_open, template)
        places = {count: self._place(count, text, template) for count in self.loose}
        for count in sorted(places, reverse=True):
            text = text[: places[count]] + self.loose[count] + text[places[count] :]
        return text

    def _place(self, count: int, text: str, template: Template) -> int:
        """Where in the rendered text the first ``count`` messages end."""
        if count in (0, len(self.messages)):
            return count and len(text)
        if text.startswith(head := _render(self.messages[:count], False, template)):
            return len(head)
        # The template writes the last turn in another way, so go by what follows that turn's content.
        marked, mark = list(self.messages), uuid.uuid4().hex
        marked[count - 1] = marked[count - 1] | {"content": marked[count - 1]["content"] + mark}
        closing = _render(marked[:count], False, template).partition(mark)[2]
        _, found, tail = _render(marked, self.is_open, template).partition(mark + closing)
        if not found or not text.endswith(tail):
            raise BackendError(f"This model's chat template leaves no place for text after message {count}")
        return len(text) - len(tail)


def _render(messages: Sequence[Message], is_open: bool, template: Template) -> str:
    gap, last = template.reply_gap, messages[-1]
    if gap:
        messages = [
            m | {"content": m["content"].removeprefix(gap)} if m["role"] == "assistant" else m for m in messages
        ]
    if is_open and last["role"] == "assistant" and len(messages) > 1:
        return template.render(messages[:-1], False, True) + gap * bool(last["content"]) + messages[-1]["content"]
    return template.render(messages, is_open, False)


def text_after(items: Sequence[Item], start: int, template: Template | None) -> str:
    """The part of the text that ``items[start:]`` account for."""
    if not start or not any(isinstance(item, Role) for item in items[start:]):
        return Transcript.of(items[start:]).text(template)
    mark = uuid.uuid4().hex
    return Transcript.of([*items[:start], mark, *items[start:]]).text(template).partition(mark)[2]
