"""Turns a conversation's items into the messages that chat templates take."""

import base64
from collections.abc import Iterable, Sequence

from ...common.errors import RequestError
from ..conversation import Conversation, Piece, image_part, runs_joined
from ..errors import UNSUPPORTED
from ..service import Json
from .bodies import (
    ContentPart,
    CustomCall,
    FunctionCall,
    FunctionOutput,
    Item,
    Message,
    Reasoning,
    TextPart,
)
from .tools import CUSTOM_ARGUMENT, function_name

PACKED = "base64:"  # begins our `encrypted_content`, and no other server's


def chat_messages(instructions: str | None, items: Iterable[Item]) -> list[Json]:
    conversation = Conversation()
    if instructions:
        conversation.add_text("system", instructions)
    for item in items:
        match item:
            case Message():
                conversation.add_pieces(item.role, _pieces(item.content))
            case Reasoning() if _thought(item):
                conversation.add_thought(_thought(item))
            case FunctionCall():
                name = function_name(item.name, item.namespace)
                conversation.add_call(item.call_id, name, item.arguments)
            case CustomCall():
                name = function_name(item.name, item.namespace)
                conversation.add_call(item.call_id, name, {CUSTOM_ARGUMENT: item.input})
            case FunctionOutput():
                conversation.add_result(item.call_id, _pieces(item.output))
    return conversation.messages()


def _pieces(content: str | Sequence[ContentPart]) -> list[Piece]:
    return [content] if isinstance(content, str) else runs_joined(map(_piece, content))


def _piece(part: ContentPart) -> Piece:
    if part.type != "input_image":
        return part.text or part.refusal
    if part.image_url is None:
        message = "An input_image needs an image_url: this server keeps no files"
        raise RequestError(message, "input", UNSUPPORTED)
    return image_part(part.image_url)


def _text(content: Sequence[TextPart]) -> str:
    return "\n".join(part.text or part.refusal for part in content)


def _thought(item: Reasoning) -> str:
    """Clients differ in which of these they send back."""
    return (
        _text(item.content or ())
        or _unpack_thought(item.encrypted_content or "")
        or _text(item.summary or ())
    )


def pack_thought(text: str) -> str:
    """A thought as `encrypted_content`, for clients that keep nothing else. It is no secret."""
    return PACKED + base64.b64encode(text.encode()).decode()


def _unpack_thought(packed: str) -> str:
    if not packed.startswith(PACKED):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(PACKED)).decode()
    except ValueError:
        return ""
