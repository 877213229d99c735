"""Finds out what a chat template can write, and how, by having it render sample conversations.

Templates differ between a family's versions and its fine-tunes, and their source does not tell.
"""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .formats.arguments import to_json
from .formats.base import THOUGHT_KEYS, ReplyFormat, Style, Tool, Turn

# Renders turns and tools, with or without the opening of a reply. Empty if the template refuses.
Render = Callable[[list[Turn], Sequence[Tool] | None, bool], str]

# Words that no template has of its own.
QUESTION = "SampleQuestion"
SYSTEM = "SampleSystem"
THOUGHT = "SampleThought"
TEXT = "SampleText"
RESULT = "SampleResult"
OFFERED = "sample_offered"
CALLED = "sample_called"
CALL_ID = "sample123"
ARGUMENTS = {"sample_flag": True}

PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": OFFERED, "description": "A tool.", "parameters": PARAMETERS},
    }
]


class Habits(NamedTuple):
    """The defaults leave a conversation as it is."""

    style: Style
    takes_system: bool = True  # as the first message
    takes_two_systems: bool = True
    takes_later_system: bool = True  # in mid-conversation
    lists_tools: bool = True
    writes_calls: bool = True
    keeps_to_format: bool = True  # as it writes them
    arguments_as_text: bool = False  # it takes a call's arguments only as JSON text
    # What a prompt ends with where a reply begins, before any thought.
    openings: tuple[str, ...] = ()


def read_habits(render_as_given: Render, form: ReplyFormat) -> Habits:
    def render(turns: list[Turn], tools: Sequence[Tool] | None = None, opened: bool = True) -> str:
        return render_as_given(*form.adapt([dict(turn) for turn in turns], tools), opened)

    question = _turn("user", QUESTION)
    if not render([question]):  # It needs something that the samples lack, such as a variable.
        return Habits(form.style)

    system = _turn("system", SYSTEM)
    result = _turn("tool", RESULT) | {"tool_call_id": CALL_ID, "name": CALLED}
    as_text = CALLED not in render([question, _calling(ARGUMENTS), result], TOOLS)
    arguments = to_json(ARGUMENTS) if as_text else ARGUMENTS
    call = _calling(arguments)
    after_call = render([question, call, result], TOOLS)

    thought = dict.fromkeys(THOUGHT_KEYS, THOUGHT)
    replies = (_turn("assistant", TEXT) | thought, call | thought, call | {"content": TEXT})
    samples = [render([question, reply], TOOLS, opened=False) for reply in replies]
    openings = [
        _opening(render(turns), render(turns, opened=False), turns[-1]["content"], form)
        for turns in ([question], [question, call, result])
    ]
    return Habits(
        takes_system=SYSTEM in render([system, question]),
        takes_two_systems=render([system, system, question]).count(SYSTEM) == 2,
        takes_later_system=SYSTEM in render([question, _turn("assistant", TEXT), system, question]),
        lists_tools=OFFERED in render([question], TOOLS),
        writes_calls=CALLED in after_call,
        keeps_to_format=form.start in after_call,
        arguments_as_text=as_text,
        style=_style(form, "\0".join(sample.partition(QUESTION)[2] for sample in samples)),
        openings=tuple(filter(None, dict.fromkeys(openings))),
    )


def _turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def _calling(arguments: object) -> Turn:
    call = {"id": CALL_ID, "type": "function", "function": {"name": CALLED, "arguments": arguments}}
    return _turn("assistant", "") | {"tool_calls": [call]}


def _opening(opened: str, unopened: str, last_words: str, form: ReplyFormat) -> str:
    """What the template adds for a reply or, if it adds nothing, how it ends the last message."""
    added = opened[len(os.path.commonprefix([opened, unopened])) :]
    for text in (added, opened.partition(last_words)[2]):
        for tag in (form.thought.open, form.thought.close):
            text, _, _ = text.partition(tag)
        if text.strip():
            return text.strip()
    return ""


def _style(form: ReplyFormat, replies: str) -> Style:
    """The format's style, with each gap that some rendered replies show in place of its own."""
    opening, closing, start, end = map(
        re.escape, (form.thought.open, form.thought.close, form.start, form.end)
    )
    gaps = {
        "thought_start": rf"{opening}(\s*){THOUGHT}",
        "thought_end": rf"{THOUGHT}(\s*){closing}",
        "thought_to_text": rf"{THOUGHT}\s*{closing}(\s*){TEXT}",
        "thought_to_call": rf"{THOUGHT}\s*{closing}(\s*){start}",
        "text_to_call": rf"{TEXT}(\s*){start}",
    }
    if form.end:
        gaps["after_calls"] = rf"(?i:true)[^\0]*?{end}(\s*)"
    found: dict[str, Any] = {"python_booleans": "True" in replies}
    for name, pattern in gaps.items():
        if match := re.search(pattern, replies):
            found[name] = match[1]
    return form.style._replace(**found)
