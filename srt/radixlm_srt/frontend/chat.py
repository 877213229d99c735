"""A request to answer a conversation, free of any wire format. Every chat API is built on it.

call = service.chat(Chat(messages=[...], params=SamplingParams(), tools=[...]))
for output in frontend.core.submit(call.choices).get(whole=True):
    part = call.reader.read(output)  # see chat_reader.py
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..common.params import SamplingParams, constraint_field
from ..text.chat_template import Message, content_text
from ..text.marks import unmarked
from ..text.reasoning import starts_thinking
from ..text.tool_calls import Tools, tool_format
from .chat_reader import ChatReader, ReplyStart
from .choice import Choice
from .frontend import Frontend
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
    params: SamplingParams = field(default_factory=SamplingParams)  # the constraint too

    # Each is {"type": "function", "function": {"name", "description", "parameters", "strict"}}.
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)

    # None leaves each to the model. A template that has no use for one ignores it.
    thinking: bool | None = None
    effort: str | None = None
    thought_budget: int | None = None  # in tokens
    separate_thought: bool = True  # If False, a reply that may not call tools is all text.

    template_variables: Mapping[str, Any] | None = None  # They win over `thinking` and `effort`.
    continue_final_message: bool = False
    add_generation_prompt: bool = True


class ChatPrompt(NamedTuple):
    """A rendered conversation."""

    ids: list[int]
    tools: Tools | None  # what the reply may call
    start: ReplyStart


class ChatCall(NamedTuple):
    """A validated chat that has not been started. Give each of its outputs to the reader, once."""

    choices: list[Choice]
    reader: ChatReader


def chat_prompt(frontend: Frontend, chat: Chat) -> ChatPrompt:
    """Check a chat, and render and tokenise its conversation."""
    template = frontend.template
    tools = read_tools(chat.tools, chat.tool_choice, tool_format(template.source))
    text = render_chat(frontend, chat)

    begun_reply = ""
    if chat.continue_final_message:
        begun_reply = content_text(chat.messages[-1].get("content") or "", "messages")
    in_thought = frontend.constraints.thinks and starts_thinking(unmarked(text), begun_reply)
    # Calls are looked for only after the thought, so with tools it is always set apart.
    may_think = frontend.constraints.thinks and (chat.separate_thought or tools is not None)
    start = ReplyStart(
        may_think=may_think and (in_thought or not begun_reply),
        in_thought=in_thought,
        continued=bool(begun_reply),
        form=tools.format if tools else None,
        constrained=constraint_field(chat.params) is not None,
    )
    return ChatPrompt(frontend.encode_chat(text), tools, start)


def render_chat(frontend: Frontend, chat: Chat) -> str:
    """A chat's prompt as marked text (text/marks.py), however long it is."""
    template = frontend.template
    tools = read_tools(chat.tools, chat.tool_choice, tool_format(template.source))
    return template.render(
        chat.messages,
        chat.continue_final_message,
        chat.add_generation_prompt,
        _template_variables(chat),
        chat.tools if tools else None,
    )


def _template_variables(chat: Chat) -> Mapping[str, Any] | None:
    variables: dict[str, Any] = {}
    if chat.thinking is not None:
        variables |= dict.fromkeys(THINKING_SWITCHES, chat.thinking)
    if chat.effort is not None:
        variables["reasoning_effort"] = chat.effort
    if not variables:
        return chat.template_variables
    return {**variables, **(chat.template_variables or {})}
