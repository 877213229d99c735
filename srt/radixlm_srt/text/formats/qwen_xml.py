"""Qwen's XML: Qwen3-Coder, Qwen3.5 and later, and Nemotron 3."""

from .arguments import TaggedArguments
from .base import ReplyFormat, Style

QWEN_XML = ReplyFormat(
    name="qwen-xml",
    marks=("<tool_call>", "<function=", "<parameter="),
    tags=("<tool_call>", "</tool_call>"),
    start="<tool_call>",
    before_name="\n<function=",
    after_name=">",
    between="\n</function>\n</tool_call>\n<tool_call>\n<function=",
    end="\n</function>\n</tool_call>",
    arguments=TaggedArguments(
        before_key="\n<parameter=", after_key=">\n", after_value="\n</parameter>"
    ),
    style=Style(text_to_call="\n\n"),
)
