"""POST /v1/messages and /v1/messages/count_tokens: reads Anthropic's request as a `Chat`."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ...common.errors import RequestError
from ...frontend.chat import Chat, render_chat
from ...frontend.tools import ToolChoice
from ..conversation import (
    Conversation,
    Piece,
    function_tool,
    image_part,
    runs_joined,
    sampling_params,
)
from ..errors import UNSUPPORTED
from ..service import Json, Prepared, Service, check_message_count, wire_names
from ..tokenizing import MAX_CHARACTERS
from .bodies import (
    AssistantMessage,
    CountBody,
    DocumentBlock,
    ImageBlock,
    MessagesBody,
    OutputConfig,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    ToolChoiceField,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
    UrlSource,
    UserMessage,
)
from .writer import MessageWriter

# Claude Code begins its system prompt with this line, which differs in every request. Left in, it
# would keep everything after it from being found in the cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")

Block = TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock


def messages_call(service: Service, fields: Json) -> Prepared:
    body = service.read(fields, MessagesBody)
    lora = service.check_model(body.model)
    names = {"prompt": "messages", "thinking_budget": "thinking.budget_tokens"}
    schema = None
    if body.output_config and body.output_config.format:
        schema = body.output_config.format.schema
        names["json_schema"] = "output_config.format"
    elif body.output_format:
        schema = body.output_format.schema
        names["json_schema"] = "output_format"
    if body.stop_sequences:
        names["stop"] = "stop_sequences"

    with wire_names(names):
        params = sampling_params(
            body,
            lora=lora,
            max_tokens=body.max_tokens,
            stop=body.stop_sequences or None,
            json_schema=schema,
            thinking_budget=body.thinking.budget_tokens if body.thinking else None,
        )
        call = service.chat(replace(_chat(body), params=params))
    writer = MessageWriter(lora or service.model_name, call.reader, body.max_tokens)
    return Prepared(call.choices, writer, body.stream)


def count_tokens(service: Service, fields: Json) -> Json:
    """Count a prompt, even one that is too long to be answered."""
    body = service.read(fields, CountBody)
    service.check_model(body.model)
    text = render_chat(service.frontend, _chat(body))
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"At most {MAX_CHARACTERS} characters can be counted", "messages")
    (ids,) = service.frontend.tokenizer.encode([text], add_special_tokens=False, marked=True)
    return {"input_tokens": len(ids)}


def _chat(body: CountBody) -> Chat:
    messages = chat_messages(body)
    last = messages[-1]
    is_prefill = last["role"] == "assistant" and "tool_calls" not in last
    if is_prefill and not last["content"] and "reasoning_content" not in last:
        messages.pop()
        is_prefill = False

    return Chat(
        messages=messages,
        tools=[
            function_tool(tool.name, tool.description, tool.input_schema, bool(tool.strict))
            for tool in body.tools
        ],
        tool_choice=_tool_choice(body.tool_choice or ToolChoiceField()),
        thinking=body.thinking is not None and body.thinking.type != "disabled",
        effort=(body.output_config or OutputConfig()).effort,
        template_variables=body.chat_template_kwargs,
        continue_final_message=is_prefill,
    )


def _tool_choice(choice: ToolChoiceField) -> ToolChoice:
    parallel = not choice.disable_parallel_tool_use
    if choice.type == "any":
        return ToolChoice("required", parallel=parallel)
    if choice.type != "tool":
        return ToolChoice(choice.type, parallel=parallel)
    if choice.name is None:
        raise RequestError("tool_choice.name is required with the type tool", "tool_choice.name")
    return ToolChoice("required", [choice.name], parallel=False)


def chat_messages(body: CountBody) -> list[Json]:
    """The system prompt and the messages, as chat templates take them."""
    check_message_count(body.messages)
    conversation = Conversation()
    system = BILLING_LINE.sub("", _text(body.system))
    if system:
        conversation.add_text("system", system)
    for message in body.messages:
        match message:
            case SystemMessage():
                conversation.add_text("system", _text(message.content))
            case UserMessage():
                _add_user(conversation, message)
            case AssistantMessage():
                _add_assistant(conversation, message)
    return conversation.messages()


def _add_user(conversation: Conversation, message: UserMessage) -> None:
    """Add the results first, since they must follow their calls, and then what the user says."""
    if isinstance(message.content, str):
        conversation.add_text("user", message.content)
        return
    said = []
    for block in message.content:
        if isinstance(block, ToolResultBlock):
            conversation.add_result(block.tool_use_id, _result(block))
        else:
            said.append(block)
    if said or not message.content:
        conversation.add_pieces("user", _pieces(said))


def _result(block: ToolResultBlock) -> list[Piece]:
    pieces = _pieces(block.content or "")
    if block.is_error:  # No template has a place for the flag.
        text = pieces.pop(0) if isinstance(pieces[0], str) else ""
        pieces.insert(0, f"Error: {text}")
    return pieces


def _pieces(content: str | Sequence[Block]) -> list[Piece]:
    return [content] if isinstance(content, str) else runs_joined(map(_piece, content))


def _piece(block: Block) -> Piece:
    if not isinstance(block, ImageBlock):
        return _block_text(block)
    source = block.source
    return image_part(
        source.url if isinstance(source, UrlSource) else f"data:;base64,{source.data}"
    )


def _add_assistant(conversation: Conversation, message: AssistantMessage) -> None:
    if isinstance(message.content, str):
        conversation.add_text("assistant", message.content)
        return
    # A reply's blocks are cut from one text, so nothing goes between them.
    texts = [block.text for block in message.content if isinstance(block, TextBlock)]
    conversation.add_text("assistant", "".join(texts))
    for block in message.content:
        if isinstance(block, ThinkingBlock):
            conversation.add_thought(block.thinking)
        elif isinstance(block, ToolUseBlock):
            conversation.add_call(block.id, block.name, block.input)


def _text(content: str | Sequence[TextBlock | DocumentBlock | ToolReferenceBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(map(_block_text, content))


def _block_text(block: TextBlock | DocumentBlock | ToolReferenceBlock) -> str:
    if isinstance(block, TextBlock):
        return block.text
    if isinstance(block, ToolReferenceBlock):
        return block.tool_name  # The prompt shows every tool, the deferred ones too.
    if block.citations and block.citations.enabled:
        message = "A document's citations are not supported by this server: leave them out"
        raise RequestError(message, "messages", UNSUPPORTED)
    return "\n".join(filter(None, [block.title, block.context, block.source.data]))
