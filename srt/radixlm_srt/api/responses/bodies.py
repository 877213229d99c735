"""The body of a request for a response. An item or a tool of a type not listed here is refused."""

from typing import Literal

from msgspec import Struct

from ..body import ALWAYS, unless
from ..conversation import ConversationBody, ToolName
from ..service import Json


class FunctionTool(Struct, tag="function"):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class CustomFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Struct, tag="custom"):
    """A tool that takes one text."""

    name: ToolName
    description: str | None = None
    format: CustomFormat | None = None


class Namespace(Struct, tag="namespace"):
    name: ToolName
    tools: list[FunctionTool | CustomTool]
    description: str = ""


Tool = FunctionTool | CustomTool | Namespace


class NamedTool(Struct, omit_defaults=True):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ToolChoiceField(Struct, omit_defaults=True):
    """One tool by its name, or with the type `allowed_tools` a list of them."""

    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[NamedTool] | None = None


TextType = Literal["input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text"]


class TextPart(Struct):
    type: TextType
    text: str = ""
    refusal: str = ""


class ContentPart(Struct, omit_defaults=True):
    """Text or an image. A `TextPart` has several types, so the two cannot make a tagged union."""

    type: Literal[TextType, "input_image"]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[ContentPart]


class Reasoning(Struct, tag="reasoning"):
    content: list[TextPart] | None = None
    summary: list[TextPart] | None = None
    encrypted_content: str | None = None


class FunctionCall(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCall(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class FunctionOutput(Struct, tag="function_call_output"):
    call_id: str
    output: str | list[ContentPart]


class CustomOutput(FunctionOutput, tag="custom_tool_call_output"):
    pass


class MoreTools(Struct, tag="additional_tools"):
    tools: list[Tool]


class Reference(Struct, tag="item_reference"):
    """Stands for an item of a stored response's output."""

    id: str


Item = Message | Reasoning | FunctionCall | CustomCall | FunctionOutput | CustomOutput | MoreTools


class PlainFormat(Struct, tag="text"):
    pass


class ObjectFormat(Struct, tag="json_object"):
    pass


class SchemaFormat(Struct, tag="json_schema"):
    schema: Json
    name: str = "response"
    strict: bool | None = None


class TextOptions(Struct):
    format: PlainFormat | ObjectFormat | SchemaFormat | None = None


class ReasoningOptions(Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponseBody(ConversationBody, kw_only=True):
    """A request for a response."""

    input: str | list[Item | Reference] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoiceField = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] = []
    metadata: dict[str, str] = {}

    INERT = (
        "client_metadata",
        "context_management",  # It only shortens a conversation. One too long is an error.
        "max_tool_calls",  # It counts the calls of hosted tools.
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "storage_routing",
        "stream_options",
        "truncation",  # as context_management
        "user",
    )
    REFUSED = {
        "background": unless(False),
        "conversation": ALWAYS,
        "lora": ALWAYS,
        "moderation": ALWAYS,
        "n": unless(1),
        "prompt": ALWAYS,
        "top_logprobs": unless(0),
        # Chat Completions' names for `max_output_tokens`, `input` and `text.format`.
        "max_tokens": ALWAYS,
        "messages": ALWAYS,
        "response_format": ALWAYS,
    }


def with_item_types(fields: Json) -> Json:
    """A request's fields, with the type of each item that leaves its own to be understood."""
    items = fields.get("input")
    if not isinstance(items, list):
        return fields
    return fields | {"input": [_with_type(item) for item in items]}


def _with_type(item: object) -> object:
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    is_reference = "id" in item and "role" not in item
    return item | {"type": "item_reference" if is_reference else "message"}
