"""The bodies of Anthropic's requests. A block or a tool of a type not listed here is refused."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ..body import ALWAYS, unless
from ..conversation import ConversationBody, ToolName
from ..service import Json


class TextBlock(Struct, tag="text"):
    text: str


class PlainSource(Struct):
    type: Literal["text"]
    data: str


class Citations(Struct):
    enabled: bool = False


class DocumentBlock(Struct, tag="document"):
    source: PlainSource
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class Base64Source(Struct, tag="base64"):
    data: str  # Its media_type is not needed: the file shows its format.


class UrlSource(Struct, tag="url"):
    url: str


class ImageBlock(Struct, tag="image"):
    source: Base64Source | UrlSource


class ToolReferenceBlock(Struct, tag="tool_reference"):
    """What a client's search for tools gives."""

    tool_name: str


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock] | None = None
    is_error: bool | None = None


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    """Another model's thought, which only its own server can read."""


class SystemMessage(Struct, tag="system", tag_field="role"):
    content: str | list[TextBlock] = ""


class UserMessage(Struct, tag="user", tag_field="role"):
    content: str | list[TextBlock | ImageBlock | DocumentBlock | ToolResultBlock]


class AssistantMessage(Struct, tag="assistant", tag_field="role"):
    content: str | list[TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock]


class Tool(Struct):
    name: ToolName
    input_schema: Json
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None


class ToolChoiceField(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class CountBody(ConversationBody, kw_only=True):
    """A request for the length of a conversation's prompt."""

    messages: Annotated[list[UserMessage | AssistantMessage | SystemMessage], Meta(min_length=1)]
    system: str | list[TextBlock] = ""
    tools: list[Tool] = []
    tool_choice: ToolChoiceField | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`

    INERT = (
        "billing_policy",
        "cache_control",  # Every prefix is cached.
        "context_management",  # It only shortens a conversation. One too long is an error.
        "diagnostics",
        "fallback_credit_token",
        "fallbacks",
        "inference_geo",
        "metadata",
        "server_timeout_minutes",
        "service_tier",
        "speed",
    )
    REFUSED = {
        "compaction": ALWAYS,
        "container": ALWAYS,
        "lora": ALWAYS,
        "mcp_servers": unless([]),
        "n": unless(1),
        "resumption": ALWAYS,
        "thread": ALWAYS,
    }


class MessagesBody(CountBody, kw_only=True):
    """A request to answer a conversation."""

    max_tokens: int | None = None
    stop_sequences: list[str] = []
