"""Hermes: each call is JSON between tags. Qwen2.5 and Qwen3 use it, and it is the default."""

from .base import ReplyFormat, Style

HERMES = ReplyFormat(
    name="hermes",
    marks=("<tool_call>",),
    tags=("<tool_call>", "</tool_call>"),
    start="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    end="}\n</tool_call>",
    style=Style(text_to_call="\n"),
)
