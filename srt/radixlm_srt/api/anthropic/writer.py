"""Writes a reply as Anthropic's message, or as the events that build one."""

import secrets
from dataclasses import dataclass, field

import orjson

from ...common.outputs import Output
from ...frontend.chat_reader import ChatPart, ChatReader
from ...text.formats import CallStart, Event, Text, Thought
from ..conversation import whole_arguments
from ..service import Json

# Nothing is signed or checked, but clients do not send back a thought that has no signature.
SIGNATURE = "unsigned"
# By a block's type: that of its deltas, and their field.
DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


@dataclass
class _Block:
    empty: Json  # as it starts
    pieces: list[str] = field(default_factory=list)

    def whole(self) -> Json:
        text = "".join(self.pieces)
        if self.empty["type"] == "text":
            return self.empty | {"text": text}
        if self.empty["type"] == "thinking":
            return self.empty | {"thinking": text, "signature": SIGNATURE}
        if whole_arguments(text) is None:
            return self.empty
        # As the model wrote it, since parsing would round a long integer. On one line, for a batch.
        return self.empty | {"input": orjson.Fragment(text.replace("\n", "").replace("\r", ""))}


class MessageWriter:
    """Writes one choice. A whole reply is what its events would build."""

    def __init__(self, model: str, reader: ChatReader, max_tokens: int | None) -> None:
        self._reader = reader
        self._max_tokens = max_tokens
        self._envelope = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._has_started = False
        self._blocks: list[_Block] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def whole(self, outputs: list[Output]) -> Json:
        (output,) = outputs
        self.events(output)
        return self._message([block.whole() for block in self._blocks])

    def events(self, output: Output) -> list[Json]:
        part = self._reader.read(output)
        events = []
        if not self._has_started:  # Not sooner, since it says how much of the prompt was cached.
            self._has_started = True
            events.append({"type": "message_start", "message": self._message(content=[])})
        for event in part.events:
            events += self._add(event)
        if part.finish_reason:
            if not self._blocks:  # Clients read `content[0]`.
                events += self._add(Text(""))
            self._stop = self._stop_fields(part)
            events += self._close_block()
        return events

    def last_events(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        return [delta, {"type": "message_stop"}]

    def _add(self, event: Event) -> list[Json]:
        """Add to the last block, or begin the next."""
        events = []
        last_type = self._blocks[-1].empty["type"] if self._blocks else None
        match event:
            case Text() if last_type != "text":
                events = self._open_block({"type": "text", "text": ""})
            case Thought() if last_type != "thinking":
                events = self._open_block({"type": "thinking", "thinking": "", "signature": ""})
            case CallStart():
                empty = {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
                return self._open_block(empty)

        block = self._blocks[-1]
        block.pieces.append(event.text)
        kind, name = DELTAS[block.empty["type"]]
        return [*events, self._block_event("delta", delta={"type": kind, name: event.text})]

    def _open_block(self, empty: Json) -> list[Json]:
        events = self._close_block() if self._blocks else []
        self._blocks.append(_Block(empty))
        return [*events, self._block_event("start", content_block=empty)]

    def _close_block(self) -> list[Json]:
        events = []
        if self._blocks[-1].empty["type"] == "thinking":
            signature = {"type": "signature_delta", "signature": SIGNATURE}
            events.append(self._block_event("delta", delta=signature))
        return [*events, self._block_event("stop")]

    def _block_event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _message(self, content: list[Json]) -> Json:
        return {**self._envelope, "content": content, **self._stop, "usage": self._usage()}

    def _stop_fields(self, part: ChatPart) -> Json:
        if part.finish_reason == "tool_calls":
            reason = "tool_use"
        elif part.finish_reason == "stop":
            reason = "end_turn" if part.stop_string is None else "stop_sequence"
        elif self._reader.usage.output_tokens == self._max_tokens:
            reason = "max_tokens"
        else:
            reason = "model_context_window_exceeded"
        stop_string = part.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _usage(self) -> Json:
        """Here the cached tokens are not among the input tokens. Clients add the two."""
        usage = self._reader.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.thought_tokens},
        }
