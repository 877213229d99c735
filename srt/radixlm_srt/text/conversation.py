"""Rewrites a conversation so that a model's template loses none of it, and refuses none."""

from collections.abc import Sequence
from itertools import groupby, zip_longest

from .formats.arguments import to_json
from .formats.base import ReplyFormat, Tool, Turn
from .habits import Habits

SYSTEM_ROLES = ("system", "developer")
EXAMPLE_CALL = {"name": "the function", "arguments": {"a parameter": "its value"}}


def fit_conversation(
    turns: list[Turn], tools: Sequence[Tool] | None, form: ReplyFormat, habits: Habits
) -> tuple[list[Turn], Sequence[Tool] | None]:
    """The turns and the tools to give the template. The turns that are given may be changed."""
    if not form.between:
        turns = _one_call_a_turn(turns)
    must_describe = tools and not habits.lists_tools
    # Calls in some other syntax would belie the example in our description.
    if not habits.writes_calls or (must_describe and not habits.keeps_to_format):
        _write_calls_as_text(turns, form)
        if not habits.lists_tools:
            turns = _results_as_user_turns(turns)
    elif habits.arguments_as_text:
        _write_arguments_as_text(turns)

    if tools and must_describe:
        turns = _with_instructions(turns, _describe(tools, form))
    return form.adapt(_fit_system_messages(turns, habits), tools)


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Give each of a turn's calls a turn of its own, which its result follows."""
    runs = [list(run) for _, run in groupby(turns, key=lambda turn: turn["role"] == "tool")]
    fitted: list[Turn] = []
    for run, following in zip_longest(runs, runs[1:]):
        if not following or not run or len(run[-1].get("tool_calls", ())) < 2:
            fitted += run
            continue
        *before, turn = run
        first, *further = turn["tool_calls"]
        callers = [turn | {"tool_calls": [first]}]
        callers += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in further]
        places = {str(call.get("id")): at for at, call in enumerate(turn["tool_calls"])}
        following.sort(key=lambda result: places.get(str(result.get("tool_call_id")), 0))

        fitted += before
        for pair in zip_longest(callers, following):
            fitted += filter(None, pair)
        following.clear()
    return fitted


def _write_calls_as_text(turns: list[Turn], form: ReplyFormat) -> None:
    for turn in turns:
        if calls := turn.pop("tool_calls", None):
            if turn["content"]:
                turn["content"] += form.style.text_to_call
            turn["content"] += form.write_calls([call["function"] for call in calls])


def _write_arguments_as_text(turns: list[Turn]) -> None:
    """Write them as the grammar does, however the client had spaced and escaped them."""
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            function = call["function"]
            if not isinstance(function["arguments"], str):
                function["arguments"] = to_json(function["arguments"])


def _results_as_user_turns(turns: list[Turn]) -> list[Turn]:
    """Results share a turn with what the user says next, as some templates make roles alternate."""
    fitted: list[Turn] = []
    follows_result = False
    for turn in turns:
        is_result = turn["role"] == "tool"
        if is_result:
            block = f"<tool_response>\n{turn['content']}\n</tool_response>"
            turn = {"role": "user", "content": block}
        if follows_result and turn["role"] == "user":
            fitted[-1]["content"] += f"\n{turn['content']}"
        else:
            fitted.append(turn)
        follows_result = is_result
    return fitted


def _describe(tools: Sequence[Tool], form: ReplyFormat) -> str:
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    example = form.write_calls([EXAMPLE_CALL])
    return f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"


def _with_instructions(turns: list[Turn], instructions: str) -> list[Turn]:
    if turns[0]["role"] in SYSTEM_ROLES:
        turns[0]["content"] += f"\n\n{instructions}"
        return turns
    return [{"role": "system", "content": instructions}, *turns]


def _fit_system_messages(turns: list[Turn], habits: Habits) -> list[Turn]:
    """Join each system message that the template cannot take to a neighbour.

    It is not moved to the front, since that would change a prefix that is cached.
    """
    fitted: list[Turn] = []
    for is_system, group in groupby(turns, key=lambda turn: turn["role"] in SYSTEM_ROLES):
        run = list(group)
        if not is_system:
            fitted += run
        elif fitted:
            fitted += run if habits.takes_later_system else [_stray(run)]
        elif not habits.takes_system:
            fitted.append(_stray(run))
        else:
            fitted += run if habits.takes_two_systems else [run[0] | {"content": _joined(run)}]
    return _without_strays(fitted)


def _stray(run: list[Turn]) -> Turn:
    return {"role": None, "content": _joined(run)}


def _without_strays(turns: list[Turn]) -> list[Turn]:
    """A stray joins the user's turn or the result before it, or the one after, or is a user's."""
    fitted: list[Turn] = []
    for turn, following in zip_longest(turns, turns[1:]):
        if turn["role"] is not None:
            fitted.append(turn)
        elif fitted and fitted[-1]["role"] != "assistant":
            fitted[-1]["content"] = _joined([fitted[-1], turn])
        elif following and following["role"] != "assistant":
            following["content"] = _joined([turn, following])
        else:
            fitted.append(turn | {"role": "user"})
    return fitted


def _joined(turns: list[Turn]) -> str:
    return "\n\n".join(turn["content"] for turn in turns)
