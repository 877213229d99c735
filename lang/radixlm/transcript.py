"""From a state's items to its messages and its text."""

import uuid
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from .errors import BackendError
from .ir import Call, Item, Role

Message = dict[str, str]


class Template(Protocol):
    def __call__(
        self, messages: Sequence[Message], continue_final_message: bool, add_generation_prompt: bool
    ) -> str: ...


class Transcript(NamedTuple):
    messages: list[Message]
    loose: dict[int, str]  # text outside any role, by the number of messages before it
    is_open: bool  # The last message has not ended.

    @classmethod
    def of(cls, items: Sequence[Item]) -> "Transcript":
        """Every call among the items must have its result."""
        transcript, texts, role = cls([], {}, False), list[str](), None
        for item in (*items, None):
            if isinstance(item, str | Call):
                texts.append(item if isinstance(item, str) else item.result.text)
                continue
            if role:
                transcript.messages.append({"role": role, "content": "".join(texts)})
            elif any(texts):
                transcript.loose[len(transcript.messages)] = "".join(texts)
            if isinstance(item, Role):
                texts, role = [], item.name if item.begins else None
        return transcript._replace(is_open=role is not None)

    def text(self, template: Template | None) -> str:
        """The whole conversation is rendered each time, since a template may rewrite earlier turns."""
        messages = self.messages
        if not messages:
            return self.loose.get(0, "")
        assert template is not None
        if self.is_open and messages[-1]["role"] == "assistant" and len(messages) > 1:
            text = template(messages[:-1], False, True) + messages[-1]["content"]
        else:
            text = template(messages, self.is_open, False)
        for count, extra in sorted(self.loose.items(), reverse=True):
            head = text if count == len(messages) else template(messages[:count], False, False) if count else ""
            if not text.startswith(head):
                raise BackendError(f"This model's chat template leaves no place for text after message {count}")
            text = head + extra + text[len(head) :]
        return text


def text_after(items: Sequence[Item], start: int, template: Template | None) -> str:
    """The part of the text that ``items[start:]`` account for."""
    if not start or not any(isinstance(item, Role) for item in items[start:]):
        return Transcript.of(items[start:]).text(template)
    mark = uuid.uuid4().hex
    return Transcript.of([*items[:start], mark, *items[start:]]).text(template).partition(mark)[2]
