"""A request to answer a conversation, free of any wire format. Every chat API is built on it.

call = service.chat(Chat(messages=[...], params=SamplingParams(), tools=[...]))
for output in frontend.core.submit(call.choices).get(whole=True):
    part = call.reader.read(output)  # see chat_reader.py
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from ..common.params import SamplingParams, constraint_field
from ..text.chat_template import ChatTemplate, Message
from ..text.formats import ReplyParser, Tools
from ..text.turns import content_text
from .chat_reader import ChatReader
from .choice import Choice
from .frontend import Frontend
from .images import PromptImages
from .replayed import as_templates_take
from .tools import Tool, ToolChoice, read_tools

# Templates have several names for the switch that turns thinking on and off.
THINKING_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True, kw_only=True)
class Chat:
    """What to answer, and how. Messages and tools have the shapes that chat templates take.

    A message has `role` and `content`. An assistant's may add `reasoning_content`, and `tool_calls`
    of `{"id", "type": "function", "function": {"name", "arguments"}}`, where the arguments are an
    object or its JSON. A result has the role `tool`, and `tool_call_id`.
    """

    messages: Sequence[Message]
    params: SamplingParams = field(default_factory=SamplingParams)  # `thinking_budget` too

    # Each is {"type": "function", "function": {"name", "description", "parameters", "strict"}}.
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)

    # None leaves each to the model. A template that has no use for one ignores it.
    thinking: bool | None = None
    effort: str | None = None  # Any but "none" asks for thinking too.
    separate_thought: bool = True  # If False, a reply that may not call tools is all text.

    template_variables: Mapping[str, Any] | None = None  # They win over `thinking` and `effort`.
    continue_final_message: bool = False
    add_generation_prompt: bool = True


class ChatPrompt(NamedTuple):
    """A rendered conversation."""

    ids: list[int]  # an `ImagePrompt`, if it has images
    tools: Tools | None  # what the reply may call
    new_parser: Callable[[], ReplyParser]  # Each choice needs its own.


class ChatCall(NamedTuple):
    """A validated chat that has not been started. Give each of its outputs to the reader, once."""

    choices: list[Choice]
    reader: ChatReader


def chat_prompt(frontend: Frontend, chat: Chat) -> ChatPrompt:
    """Check a chat, and render and tokenise its conversation."""
    tools = read_tools(chat.tools, chat.tool_choice)
    chat, images = _without_images(frontend, chat)
    text = _render(frontend, chat, tools, images)

    begun_reply = ""
    if chat.continue_final_message:
        (final,) = as_templates_take(chat.messages[-1:])
        begun_reply = content_text(final.get("content") or "", "messages")
    new_parser = partial(
        frontend.template.reply_parser,
        text,
        tools,
        begun_reply=begun_reply,
        constrained=constraint_field(chat.params) is not None,
        separate_thought=chat.separate_thought,
    )
    return ChatPrompt(images.placed(frontend.encode_chat(text)), tools, new_parser)


def render_chat(frontend: Frontend, chat: Chat) -> str:
    """A chat's prompt as marked text (text/marks.py), however long it is."""
    tools = read_tools(chat.tools, chat.tool_choice)
    chat, images = _without_images(frontend, chat)
    return _render(frontend, chat, tools, images)


def _without_images(frontend: Frontend, chat: Chat) -> tuple[Chat, PromptImages]:
    """The chat with a reference in place of each image part, and those images."""
    images = PromptImages(frontend.images, chat.params.cache_salt, "messages")
    return replace(chat, messages=images.take_from(chat.messages)), images


def _render(frontend: Frontend, chat: Chat, tools: Tools | None, images: PromptImages) -> str:
    text = frontend.template.render(
        as_templates_take(chat.messages),
        chat.continue_final_message,
        chat.add_generation_prompt,
        _template_variables(chat, frontend.template),
        chat.tools if tools else None,
        images.known,
    )
    return images.expand(text)


def _template_variables(chat: Chat, template: ChatTemplate) -> Mapping[str, Any]:
    variables: dict[str, Any] = {}
    thinking = chat.thinking
    if thinking is None and chat.effort is not None:
        thinking = chat.effort != "none"
    if thinking is not None:
        variables |= dict.fromkeys(THINKING_SWITCHES, thinking)
    if chat.effort is not None:
        variables["reasoning_effort"] = template.nearest_effort(chat.effort)
    given = {} if chat.template_variables is None else chat.template_variables
    return {**variables, **given} if isinstance(given, Mapping) else given  # which is refused
