"""Turns a conversation's items into the messages that chat templates take."""

import base64
from collections.abc import Iterable, Sequence

from ..conversation import Conversation
from ..service import Json
from .bodies import CustomCall, FunctionCall, FunctionOutput, Item, Message, Reasoning, TextPart
from .tools import CUSTOM_ARGUMENT, function_name

PACKED = "base64:"  # begins our `encrypted_content`, and no other server's


def chat_messages(instructions: str | None, items: Iterable[Item]) -> list[Json]:
    conversation = Conversation()
    if instructions:
        conversation.add_text("system", instructions)
    for item in items:
        match item:
            case Message():
                conversation.add_text(item.role, _text(item.content))
            case Reasoning() if _thought(item):
                conversation.add_thought(_thought(item))
            case FunctionCall():
                name = function_name(item.name, item.namespace)
                conversation.add_call(item.call_id, name, item.arguments)
            case CustomCall():
                name = function_name(item.name, item.namespace)
                conversation.add_call(item.call_id, name, {CUSTOM_ARGUMENT: item.input})
            case FunctionOutput():
                conversation.add_result(item.call_id, _text(item.output))
    return conversation.messages()


def _text(content: str | Sequence[TextPart]) -> str:
    if isinstance(content, str):
        return content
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
