"""What the Responses and Messages APIs share. Both cut a conversation's turns into pieces."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any

import msgspec

from ..common.errors import RequestError
from ..common.params import SamplingParams
from ..frontend.tools import TOOL_NAME
from .body import parse_json
from .sampling import SharedSampling, shared_values
from .service import Json

ToolName = Annotated[str, msgspec.Meta(pattern=f"^{TOOL_NAME}$")]


Piece = str | Json  # of a message: text, or what `image_part` makes


class ConversationBody(SharedSampling, kw_only=True):
    """The fields that both take, most of them as extensions."""

    model: str = ""
    stream: bool = False
    seed: int | None = None
    cache_salt: str | None = None
    priority: int | None = None
    chat_template_kwargs: Json = {}


def sampling_params(body: ConversationBody, **own: Any) -> SamplingParams:
    """``own`` holds the values that the API spells in its own way."""
    values = shared_values(body)
    for name, value in own.items():
        if value is None:
            continue
        if values.get(name) is not None:
            raise RequestError(f"{name} is given twice, once under the engine's name", name)
        values[name] = value
    return SamplingParams(
        **values, seed=body.seed, cache_salt=body.cache_salt or "", priority=body.priority or 0
    )


def function_tool(name: str, description: str | None, schema: Json | None, strict: bool) -> Json:
    """A tool as `Chat` takes it. Some templates fail on one that lacks any of these keys."""
    parameters = schema or {"type": "object", "properties": {}}
    function: Json = {"name": name, "description": description or "", "parameters": parameters}
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def whole_arguments(text: str) -> Json | None:
    """A call's arguments as an object, or None if they were cut short."""
    try:
        return parse_json(text.encode())
    except RequestError:
        return None


class Conversation:
    """Gathers pieces into the messages of a `Chat`.

    Neighbours of one role make one message. So a reply that comes back in pieces is rendered as it
    was written, and a template that insists that roles alternate is content.
    """

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_text(self, role: str, text: str) -> None:
        self._turn(role).texts.append(text)

    def add_pieces(self, role: str, pieces: list[Piece]) -> None:
        self._turn(role).texts += pieces

    def add_thought(self, text: str) -> None:
        self._turn("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn("assistant").calls.append(call)

    def add_result(self, call_id: str, pieces: list[Piece]) -> None:
        self._turns.append(_Turn("tool", texts=pieces, call_id=call_id))

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]

    def _turn(self, role: str) -> "_Turn":
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


class _Turn(msgspec.Struct):
    role: str
    texts: list[Piece] = []
    thoughts: list[str] = []
    calls: list[Json] = []
    call_id: str | None = None  # of the call that a result answers

    def message(self) -> Json:
        message: Json = {"role": self.role, "content": _content(self.texts)}
        if any(self.thoughts):
            message["reasoning_content"] = _joined(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        if self.call_id is not None:
            message["tool_call_id"] = self.call_id
        return message


def runs_joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Make one text of each run of them, a line for each."""
    joined: list[Piece] = []
    for is_text, group in groupby(pieces, key=lambda piece: isinstance(piece, str)):
        run = list(group)
        joined += ["\n".join(map(str, run))] if is_text else run
    return joined


def _content(pieces: list[Piece]) -> str | list[Json]:
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return _joined(texts)
    parts = filter(None, pieces)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _joined(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))
