"""POST /v1/responses: reads the request as a `Chat`."""

import time
from functools import partial

import msgspec

from ...common.errors import RequestError
from ...frontend.chat import Chat, ChatCall
from ..conversation import sampling_params
from ..errors import UNSUPPORTED
from ..service import Json, Prepared, Service, wire_names
from .bodies import (
    Item,
    MoreTools,
    ObjectFormat,
    PlainFormat,
    ResponseBody,
    SchemaFormat,
    with_item_types,
)
from .items import chat_messages
from .stored import all_items, encode_items, keep
from .tools import Functions, tool_choice
from .writer import ResponseWriter

LOGPROBS = "message.output_text.logprobs"  # in `include`


def response_call(service: Service, fields: Json) -> Prepared:
    body = service.read(with_item_types(fields), ResponseBody)
    lora = service.check_model(body.model)
    if LOGPROBS in body.include:
        message = f"include cannot have {LOGPROBS}: /v1/chat/completions gives logprobs"
        raise RequestError(message, "include", UNSUPPORTED)
    items = all_items(service.responses, body)
    more_tools = [tool for item in items if isinstance(item, MoreTools) for tool in item.tools]
    functions = Functions(body.tools + more_tools)
    call = _chat_call(service, body, items, functions, lora)

    writer = ResponseWriter(
        _envelope(service, body, lora),
        call.reader,
        functions,
        packs_thoughts="reasoning.encrypted_content" in body.include,
        keep=partial(keep, service.responses, earlier=encode_items(items)) if body.store else None,
    )
    return Prepared(call.choices, writer, body.stream)


def _chat_call(
    service: Service, body: ResponseBody, items: list[Item], functions: Functions, lora: str | None
) -> ChatCall:
    messages = chat_messages(body.instructions, items)
    if not messages:
        raise RequestError("input is required", "input")
    schema = _schema(body)
    names = {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens"}
    if schema is not None:
        names["json_schema"] = "text.format"

    try:
        with wire_names(names):
            chat = Chat(
                messages=messages,
                params=sampling_params(
                    body, lora=lora, max_tokens=body.max_output_tokens, json_schema=schema
                ),
                tools=functions.offered,
                tool_choice=tool_choice(body),
                effort=body.reasoning.effort if body.reasoning else None,
                template_variables=body.chat_template_kwargs,
            )
            return service.chat(chat)
    except RequestError as error:
        if error.param and error.param.startswith("tools["):
            error.param = "tools"  # Its index counts functions. The message names the tool.
        raise


def _schema(body: ResponseBody) -> Json | None:
    form = body.text.format if body.text else None
    if isinstance(form, SchemaFormat):
        return form.schema
    return {"type": "object"} if isinstance(form, ObjectFormat) else None


def _envelope(service: Service, body: ResponseBody, lora: str | None) -> Json:
    """The fields of a response that the request decides."""
    form = body.text.format if body.text else None
    envelope: Json = msgspec.to_builtins(
        {
            "id": service.responses.new_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": lora or service.model_name,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "max_output_tokens": body.max_output_tokens,
            "temperature": getattr(body, "temperature", None),
            "top_p": getattr(body, "top_p", None),
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": form or PlainFormat()},
            "reasoning": body.reasoning,
            "truncation": "disabled",
            "metadata": body.metadata,
        }
    )
    return envelope
