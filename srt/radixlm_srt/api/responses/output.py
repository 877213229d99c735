"""The items of a response's output. Each kind knows its shape, and the events that stream it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ..conversation import whole_arguments
from ..service import Json
from .items import pack_thought
from .store import item_id
from .tools import CUSTOM_ARGUMENT, Origin


class OutputItem(ABC):
    """An item that is being written. `begin`, `add` and `end` return its events."""

    TYPE: ClassVar[str]
    ID_PREFIX: ClassVar[str]
    HAS_STATUS: ClassVar[bool] = True

    def __init__(self, response_id: str, index: int) -> None:
        self._id = item_id(self.ID_PREFIX, response_id, index)
        self._index = index
        self._pieces: list[str] = []

    def begin(self) -> list[Json]:
        return [self._item_event("added", "in_progress", self._fields(None))]

    def add(self, piece: str) -> list[Json]:
        self._pieces.append(piece)
        return self._delta_events(piece) if piece else []

    def end(self, status: str) -> list[Json]:
        """The last event holds the finished item."""
        text = "".join(self._pieces)
        return [*self._done_events(text), self._item_event("done", status, self._fields(text))]

    @abstractmethod
    def _fields(self, text: str | None) -> Json:
        """The item's own fields: with all its text, or with None as it begins."""

    @abstractmethod
    def _delta_events(self, piece: str) -> list[Json]: ...

    @abstractmethod
    def _done_events(self, text: str) -> list[Json]: ...

    def _item_event(self, name: str, status: str, fields: Json) -> Json:
        item = {"id": self._id, "type": self.TYPE, **fields}
        if self.HAS_STATUS:
            item["status"] = status
        return {"type": f"response.output_item.{name}", "output_index": self._index, "item": item}

    def _event(self, name: str, **fields: Any) -> Json:
        place = {"item_id": self._id, "output_index": self._index}
        return {"type": f"response.{name}", **place, **fields}


class _PartItem(OutputItem):
    """An item whose text is its one part."""

    PART: ClassVar[Json]  # without its text
    IN_TEXT_EVENTS: ClassVar[Json] = {}

    def begin(self) -> list[Json]:
        added = self._event("content_part.added", content_index=0, part=self._part(""))
        return [*super().begin(), added]

    def _delta_events(self, piece: str) -> list[Json]:
        return [self._text_event("delta", delta=piece)]

    def _done_events(self, text: str) -> list[Json]:
        done = self._event("content_part.done", content_index=0, part=self._part(text))
        return [self._text_event("done", text=text), done]

    def _text_event(self, name: str, **fields: str) -> Json:
        name = f"{self.PART['type']}.{name}"
        return self._event(name, content_index=0, **fields, **self.IN_TEXT_EVENTS)

    def _part(self, text: str) -> Json:
        return self.PART | {"text": text}

    def _content(self, text: str | None) -> list[Json]:
        return [] if text is None else [self._part(text)]


class MessageItem(_PartItem):
    TYPE = "message"
    ID_PREFIX = "msg"
    PART = {"type": "output_text", "annotations": [], "logprobs": []}
    IN_TEXT_EVENTS = {"logprobs": []}

    def _fields(self, text: str | None) -> Json:
        return {"role": "assistant", "content": self._content(text)}


class ReasoningItem(_PartItem):
    TYPE = "reasoning"
    ID_PREFIX = "rs"
    PART = {"type": "reasoning_text"}

    def __init__(self, response_id: str, index: int, is_packed: bool) -> None:
        super().__init__(response_id, index)
        self._is_packed = is_packed

    def _fields(self, text: str | None) -> Json:
        fields: Json = {"summary": [], "content": self._content(text)}
        if text is not None and self._is_packed:
            fields["encrypted_content"] = pack_thought(text)
        return fields


class _CallItem(OutputItem):
    def __init__(self, response_id: str, index: int, call_id: str, tool: Origin) -> None:
        super().__init__(response_id, index)
        self._call = {"call_id": call_id, "name": tool.name}
        if tool.namespace:
            self._call["namespace"] = tool.namespace


class FunctionCallItem(_CallItem):
    TYPE = "function_call"
    ID_PREFIX = "fc"

    def _fields(self, text: str | None) -> Json:
        return self._call | {"arguments": text or ""}

    def _delta_events(self, piece: str) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=piece)]

    def _done_events(self, text: str) -> list[Json]:
        return [self._event("function_call_arguments.done", arguments=text)]


class CustomCallItem(_CallItem):
    """The model writes its input inside JSON, so that is sent only when it is whole."""

    TYPE = "custom_tool_call"
    ID_PREFIX = "ctc"
    HAS_STATUS = False

    def _fields(self, text: str | None) -> Json:
        return self._call | {"input": _custom_input(text or "")}

    def _delta_events(self, piece: str) -> list[Json]:
        return []

    def _done_events(self, text: str) -> list[Json]:
        whole = _custom_input(text)
        return [
            self._event("custom_tool_call_input.delta", delta=whole),
            self._event("custom_tool_call_input.done", input=whole),
        ]


def _custom_input(arguments: str) -> str:
    return str((whole_arguments(arguments) or {}).get(CUSTOM_ARGUMENT, ""))
