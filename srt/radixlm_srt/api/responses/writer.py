"""Writes a reply as a response, or as the events that build one."""

import time
from collections.abc import Callable

from ...common.outputs import Output
from ...frontend.chat_reader import ChatReader
from ...text.formats import CallArguments, CallStart, Event, Text, Thought
from ..errors import ApiError
from ..service import Json
from .output import CustomCallItem, FunctionCallItem, MessageItem, OutputItem, ReasoningItem
from .tools import Functions

# By a choice's finish reason. With any other, the response is completed.
STATUSES = {"length": "incomplete", "abort": "cancelled"}
CALL_ITEMS = (FunctionCallItem, CustomCallItem)


def error_event(error: ApiError) -> Json:
    """The fields stand beside `type`, as documented, and in `error`, on which clients raise."""
    body = error.body()
    return {**body["error"], "type": "error", "sequence_number": 0, **body}


class ResponseWriter:
    """Writes one choice. A whole reply is the response that its last event would hold."""

    def __init__(
        self,
        envelope: Json,
        reader: ChatReader,
        functions: Functions,
        packs_thoughts: bool,
        keep: Callable[[Json], None] | None,
    ) -> None:
        """``keep`` is given the finished response before the client is."""
        self._envelope = envelope
        self._reader = reader
        self._functions = functions
        self._packs_thoughts = packs_thoughts
        self._keep = keep
        self._sent = 0  # events
        self._open: OutputItem | None = None
        self._output: list[Json] = []  # the items before that one
        self._status = "in_progress"
        self._incomplete_reason: str | None = None

    def whole(self, outputs: list[Output]) -> Json:
        (output,) = outputs
        self.events(output)
        return self._finish()

    def events(self, output: Output) -> list[Json]:
        part = self._reader.read(output)
        events = self._first_events()
        for event in part.events:
            events += self._add(event)
        if part.finish_reason:
            self._status = STATUSES.get(part.finish_reason, "completed")
            if part.finish_reason == "length":
                self._incomplete_reason = "max_output_tokens"
            elif part.finish_reason == "stop" and isinstance(self._open, CALL_ITEMS):
                self._status = "incomplete"  # A stop has cut the call. The API has no word for it.
            if self._open is None:  # The next turn needs a reply before it, even an empty one.
                events += self._add(Text(""))
            events += self._close("completed" if self._status == "completed" else "incomplete")
        return self._numbered(events)

    def last_events(self) -> list[Json]:
        name = "completed" if self._status == "completed" else "incomplete"
        return self._numbered([{"type": f"response.{name}", "response": self._finish()}])

    def failure_events(self, error: ApiError) -> list[Json]:
        """The end of a stream that fails. Some clients watch for one event, and some the other."""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        failed = {"type": "response.failed", "response": response}
        return self._numbered([*self._first_events(), error_event(error), failed])

    def _first_events(self) -> list[Json]:
        if self._sent:
            return []
        response = self._response("in_progress")
        return [
            {"type": "response.created", "response": response},
            {"type": "response.in_progress", "response": response},
        ]

    def _add(self, event: Event) -> list[Json]:
        """Add to the open item, or begin the next."""
        events = []
        if not isinstance(event, CallArguments) and not self._continues(event):
            events += self._close("completed")
            self._open = self._new_item(event)
            events += self._open.begin()
        if self._open and not isinstance(event, CallStart):
            events += self._open.add(event.text)
        return events

    def _continues(self, event: Text | Thought | CallStart) -> bool:
        if isinstance(event, CallStart):
            return False
        return isinstance(self._open, ReasoningItem if isinstance(event, Thought) else MessageItem)

    def _new_item(self, event: Text | Thought | CallStart) -> OutputItem:
        response_id = self._envelope["id"]
        index = len(self._output)
        if isinstance(event, Text):
            return MessageItem(response_id, index)
        if isinstance(event, Thought):
            return ReasoningItem(response_id, index, self._packs_thoughts)
        origin = self._functions.origin(event.name)
        kind = CustomCallItem if origin.is_custom else FunctionCallItem
        return kind(response_id, index, event.id, origin)

    def _close(self, status: str) -> list[Json]:
        if self._open is None:
            return []
        events = self._open.end(status)
        self._output.append(events[-1]["item"])
        self._open = None
        return events

    def _numbered(self, events: list[Json]) -> list[Json]:
        for event in events:
            event["sequence_number"] = self._sent
            self._sent += 1
        return events

    def _finish(self) -> Json:
        response = self._response(self._status) | {"usage": self._usage()}
        if self._status == "completed":
            response["completed_at"] = int(time.time())
        elif self._status == "incomplete":
            response["incomplete_details"] = {"reason": self._incomplete_reason}
        if self._keep and self._status != "cancelled":
            self._keep(response)
        return response

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return {**self._envelope, "status": status, "output": list(self._output), **unknown}

    def _usage(self) -> Json:
        usage = self._reader.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.thought_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
