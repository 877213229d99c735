"""DeepSeek: JSON between tags up to V3.1, and from V3.2 a markup of its own, DSML."""

from dataclasses import replace

from ..reasoning import THINK
from .arguments import TaggedArguments
from .base import UNSPACED, ReplyFormat

CALLS = "<｜tool▁calls▁begin｜>"
CALL = "<｜tool▁call▁begin｜>"
SEPARATOR = "<｜tool▁sep｜>"
CALL_END = "<｜tool▁call▁end｜>"
CALLS_END = "<｜tool▁calls▁end｜>"
DSML = "｜DSML｜"

DEEPSEEK_V3 = ReplyFormat(
    name="deepseek-v3",
    marks=(CALLS, "```json"),
    tags=(CALLS, CALL, SEPARATOR, CALL_END, CALLS_END),
    start=CALLS,
    before_name=f"{CALL}function{SEPARATOR}",
    after_name="\n```json\n",
    between=f"\n```{CALL_END}\n{CALL}function{SEPARATOR}",
    end=f"\n```{CALL_END}{CALLS_END}",
)
DEEPSEEK_V3_1 = replace(
    DEEPSEEK_V3,
    name="deepseek-v3.1",
    marks=(CALLS,),
    before_name=CALL,
    after_name=SEPARATOR,
    between=CALL_END + CALL,
    end=CALL_END + CALLS_END,
    style=UNSPACED,
)


def _dsml(
    name: str, marks: tuple[str, ...], block: str, space: str, empty: str = ""
) -> ReplyFormat:
    """``block`` is the element that holds all calls. ``space`` comes before each other's name."""
    invoke = f"{DSML}{space}invoke"
    parameter = f"{DSML}{space}parameter"
    return ReplyFormat(
        name=name,
        marks=marks,
        tags=(DSML,),
        start=f"<{DSML}{block}>",
        before_name=f'\n<{invoke} name="',
        after_name='">',
        between=f'\n</{invoke}>\n<{invoke} name="',
        end=f"\n</{invoke}>\n</{DSML}{block}>",
        arguments=TaggedArguments(
            before_key=f'\n<{parameter} name="',
            after_key='" string="true">',
            after_json_key='" string="false">',
            after_value=f"</{parameter}>",
            empty=empty,
        ),
        thought=THINK._replace(blanks=""),
        style=UNSPACED._replace(thought_to_call="\n\n", text_to_call="\n\n"),
    )


DEEPSEEK_V3_2 = _dsml("deepseek-v3.2", (DSML, "function_calls>"), "function_calls", "")
DEEPSEEK_V4 = _dsml("deepseek-v4", (DSML,), "tool_calls", "")
DEEPSEEK_V4_1 = _dsml("deepseek-v4.1", (DSML, " calls>"), " calls", " ", empty="\n")
