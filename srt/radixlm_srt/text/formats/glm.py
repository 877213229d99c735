"""GLM: a call's name, then keys and values between tags. GLM-4.7 dropped the newlines."""

from dataclasses import replace

from .arguments import TaggedArguments
from .base import UNSPACED, ReplyFormat, Style

GLM = ReplyFormat(
    name="glm",
    marks=("<tool_call>", "</arg_key><arg_value>"),
    tags=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    stops=("<|user|>", "<|observation|>"),
    start="<tool_call>",
    between="</tool_call><tool_call>",
    end="</tool_call>",
    arguments=TaggedArguments(
        before_key="<arg_key>", after_key="</arg_key><arg_value>", after_value="</arg_value>"
    ),
    style=UNSPACED,
)
GLM_4_5 = replace(
    GLM,
    name="glm-4.5",
    marks=("<tool_call>", "<arg_key>", "<arg_value>"),
    between="\n</tool_call>\n<tool_call>",
    end="\n</tool_call>",
    arguments=TaggedArguments(
        before_key="\n<arg_key>", after_key="</arg_key>\n<arg_value>", after_value="</arg_value>"
    ),
    style=Style(
        before_thought="\n",
        thought_end="",
        thought_to_text="\n",
        thought_to_call="\n",
        text_to_call="\n",
    ),
)
