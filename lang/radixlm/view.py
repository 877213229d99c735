"""Shows a finished run as one HTML page: a timeline of its calls, then the text of each.

The page has no script and loads nothing, and all text in it is escaped.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from typing import NamedTuple

from .compiling.graph import describe
from .contents import Contents
from .executor import Run, ToolRun
from .ir import Call, ForkPath, Result, Select
from .new_texts import NewTexts
from .tools import ToolCall

FOLDED_OVER = 600  # characters of one colour
SHOWN_PROBABILITIES = 8  # of a select
AXIS_INTERVALS = 4
INDENT_PIXELS = 16  # for each level of forks
FRAME_PIXELS = 240  # of a notebook's frame, before the calls
FRAME_PIXELS_PER_CALL = 110
MAX_FRAME_PIXELS = 720
KINDS = ("cached", "computed", "forced", "sampled")
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; margin: 16px 20px; color: #1c2330; background: #fff }
h1 { font-size: 18px; margin: 0 }
h2 { font-size: 13px; margin: 14px 0 3px }
small, .axis { color: #5c6675; font-weight: 400; font-size: 12px }
.row { display: flex; height: 24px }
.name { width: 130px; flex: none; box-sizing: border-box; overflow: hidden; white-space: nowrap }
.track { position: relative; flex: 1; border-left: 1px solid #c9ced6 }
.row:nth-child(even):not(.axis) .track { background: #f6f7f9 }
.axis .track { display: flex; justify-content: space-between; border: 0;
  border-top: 1px solid #c9ced6 }
.bar { position: absolute; top: 3px; height: 18px; min-width: 3px; box-sizing: border-box;
  overflow: hidden; white-space: nowrap; font-size: 12px; line-height: 16px; text-indent: 4px;
  border: 1px solid #6b7686; border-radius: 3px; background: #e4e8ee }
.bar.tool { border-color: #8a5a00; background: #fdeecb }
.bar.failed { border-color: #b3261e; background: #f9d0cd }
pre { margin: 0; padding: 6px 8px; white-space: pre-wrap; overflow-wrap: anywhere;
  border: 1px solid #dfe3e8 }
details, summary { display: inline }
details::details-content { display: contents }
details:not([open])::details-content, details[open] summary { display: none }
summary { cursor: pointer; color: #2456b3 }
.cached { background: #d9e8fb } .computed { background: #fde7bd }
.forced { background: #e3d7fa } .sampled { background: #c9efd0 }
.failed { color: #b3261e }
.legend span { padding: 1px 8px; margin-right: 6px }
"""


class Stretch(NamedTuple):
    """Text of one colour."""

    kind: str  # one of KINDS, or "plain"
    text: str


class Bar(NamedTuple):
    """A request or a tool on the timeline."""

    label: str
    kind: str  # its classes
    began: float
    ended: float


def page(run: Run, contents: Contents) -> str:
    """The whole page. ``contents`` are the shown state's, whose text may go on after its calls."""
    calls = [call for call in run.calls if not call.is_loop]  # A loop's replies stand for it.
    tracks = _tracks(calls, run.tool_runs)
    ends = [bar.ended for bars in tracks.values() for bar in bars]
    seconds = max(ends, default=run.began) - run.began
    legend = "".join(f"<span class={kind}>{kind}</span>" for kind in KINDS)
    lines = [
        _summary(calls, seconds),
        f"<p class=failed>{escape(repr(run.failure))}</p>" if run.failure else "",
        *_timeline(tracks, run.began, seconds),
        f"<p class=legend>{legend}</p>",
        *_sections(run, calls, contents),
    ]
    return _document(run.name, lines)


def text_page(name: str, text: str) -> str:
    """The page of a state that has only its text."""
    return _document(name, [f"<pre>\n{escape(text)}</pre>"])


def _document(name: str, lines: list[str]) -> str:
    head = [
        "<!doctype html><html lang=en><meta charset=utf-8>",
        f'<meta http-equiv=Content-Security-Policy content="{POLICY}">',
        f"<title>{escape(name)}</title><style>{STYLE}</style><h1>{escape(name)}</h1>",
    ]
    return "\n".join([*head, *lines, "</html>"])


def embedded(html: str, run: Run) -> str:
    """The page in a frame, which keeps its styles out of a notebook's."""
    height = min(FRAME_PIXELS + FRAME_PIXELS_PER_CALL * len(run.calls), MAX_FRAME_PIXELS)
    style = f"width: 100%; height: {height}px; border: 0"
    return f'<iframe sandbox srcdoc="{escape(html)}" style="{style}"></iframe>'


def _summary(calls: Sequence[Call], seconds: float) -> str:
    def total(count: str) -> int:
        return sum(call.result.meta.get(count, 0) for call in calls if not call.error)

    return (
        f"<p>{len(calls)} calls in {seconds:.3g} s. "
        f"{total('cached_tokens'):,} of {total('prompt_tokens'):,} prompt tokens were cached, "
        f"and {total('completion_tokens'):,} were generated.</p>"
    )


# The timeline


Track = tuple[ForkPath, int]  # a state, and 0 for its requests or from 1 on for its tools


def _tracks(calls: Sequence[Call], tool_runs: Sequence[ToolRun]) -> dict[Track, list[Bar]]:
    """A track for each state that made a call, for its ancestors, and for tools run at once."""
    tracks: dict[Track, list[Bar]] = {}
    for call in calls:
        for depth in range(len(call.path) + 1):
            tracks.setdefault((call.path[:depth], 0), [])
        if call.began and call.ended:  # It was sent.
            kind = "bar failed" if call.error else "bar"
            tracks[call.path, 0].append(Bar(describe(call), kind, call.began, call.ended))

    tools_of_reply: Counter[Call] = Counter()
    for tool_call, reply in tool_runs:
        if tool_call._ended:
            tools_of_reply[reply] += 1
            kind = "bar failed" if tool_call._failed else "bar tool"
            bar = Bar(tool_call.name, kind, tool_call._began, tool_call._ended)
            tracks.setdefault((reply.path, tools_of_reply[reply]), []).append(bar)
    return tracks


def _timeline(tracks: dict[Track, list[Bar]], origin: float, seconds: float) -> Iterator[str]:
    yield "<div>"
    for track in sorted(tracks):
        bars = "".join(_bar(bar, origin, seconds or 1) for bar in tracks[track])
        yield f"<div class=row>{_track_label(track)}<div class=track>{bars}</div></div>"
    times = [seconds * i / AXIS_INTERVALS for i in range(AXIS_INTERVALS + 1)]
    ticks = "".join(f"<span>{time:.3g} s</span>" for time in times)
    yield f'</div><div class="row axis"><div class=name></div><div class=track>{ticks}</div></div>'


def _track_label(track: Track) -> str:
    path, tool = track
    depth = len(path) + 1 if tool else len(path)
    indent = max(depth - 1, 0) * INDENT_PIXELS
    corner = "└ " if depth else ""
    name = f"tool {tool}" if tool else _state_name(path)
    return f'<div class=name style="padding-left: {indent}px">{corner}{name}</div>'


def _state_name(path: ForkPath) -> str:
    """As in "fork 1.0". The forks of a state's second `fork` are "0 (2)", "1 (2)" and so on."""
    if not path:
        return "main"
    parts = [f"{index} ({number})" if number > 1 else str(index) for number, index in path]
    return "fork " + ".".join(parts)


def _bar(bar: Bar, origin: float, seconds: float) -> str:
    """A bar on a track that covers ``seconds`` from ``origin``."""
    left = (bar.began - origin) / seconds
    width = (bar.ended - bar.began) / seconds
    style = f"left: {left:.2%}; width: {width:.2%}"
    label = escape(bar.label)
    return f'<div class="{bar.kind}" style="{style}" title="{label}">{label}</div>'


# The texts


def _sections(run: Run, calls: Sequence[Call], contents: Contents) -> Iterator[str]:
    """A section for each call with the tools that it called, and one for the text at the end."""
    tools_by_reply: dict[Call, list[ToolCall]] = {}
    for tool_call, reply in run.tool_runs:
        tools_by_reply.setdefault(reply, []).append(tool_call)
    texts = NewTexts(run, [*(call.previous for call in calls), contents.last_call])

    for call in calls:
        title = f"{_state_name(call.path)}: {escape(describe(call))}"
        if call.error:
            yield f"<h2>{title}</h2><pre class=failed>{escape(repr(call.error))}</pre>"
            continue
        yield _call_section(title, call, texts.before(call))
        yield from map(_tool_section, tools_by_reply.get(call, ()))

    failed = run.failure or any(call.error for call in contents.history.latest_calls())
    if not failed and (text := texts.at_end(contents)):
        heading = "<h2>The end <small>never sent to the model</small></h2>"
        yield f"{heading}<pre>\n{_coloured(Stretch('plain', text))}</pre>"


def _call_section(title: str, call: Call, prompt: str) -> str:
    """A call's heading, the text that is new in its prompt, and what it wrote."""
    stretches = [*_prompt_stretches(prompt, call.result), *_output_stretches(call.result)]
    text = "".join(_coloured(stretch) for stretch in stretches if stretch.text)
    return f"<h2>{title} <small>{escape(_notes(call))}</small></h2><pre>\n{text}</pre>"


def _tool_section(call: ToolCall) -> str:
    note = f"{call._ended - call._began:.3g} s" if call._ended else "did not end"
    if call._failed:
        note += ", failed"
    arguments = _coloured(Stretch("sampled", call._json))
    return f"<h2>tool {escape(call.name)} <small>{note}</small></h2><pre>\n{arguments}</pre>"


def _notes(call: Call) -> str:
    meta = call.result.meta
    seconds = (call.ended or 0) - (call.began or 0)
    notes = [f"{seconds:.3g} s"]
    if "cached_tokens" in meta:
        notes.append(f"{meta['cached_tokens']:,} of {meta['prompt_tokens']:,} prompt tokens cached")
    if isinstance(call.op, Select):
        shown = call.op.choices[:SHOWN_PROBABILITIES]
        for choice, probability in zip(shown, meta["probabilities"], strict=False):
            notes.append(f"{choice!r} {probability:.0%}")
    return ", ".join(notes)


def _prompt_stretches(prompt: str, result: Result) -> list[Stretch]:
    if result.computed is None:  # The backend does not say.
        return [Stretch("plain", prompt)]
    cached = max(len(prompt) - result.computed, 0)
    return [Stretch("cached", prompt[:cached]), Stretch("computed", prompt[cached:])]


def _output_stretches(result: Result) -> Iterator[Stretch]:
    kinds = ["sampled"] * len(result.text)  # by character
    for start, end in result.forced:
        kinds[start:end] = ["forced"] * len(kinds[start:end])
    start = 0
    for kind, characters in groupby(kinds):
        end = start + len(list(characters))
        yield Stretch(kind, result.text[start:end])
        start = end


def _coloured(stretch: Stretch) -> str:
    """A stretch as HTML. The middle of a long one is folded away."""
    kind, text = stretch
    if len(text) <= FOLDED_OVER:
        return f"<span class={kind}>{escape(text)}</span>"
    edge = FOLDED_OVER // 4
    middle = text[edge:-edge]
    summary = f"<summary> [{len(middle):,} more characters] </summary>"
    folded = f"<details>{summary}{escape(middle)}</details>"
    return f"<span class={kind}>{escape(text[:edge])}{folded}{escape(text[-edge:])}</span>"
