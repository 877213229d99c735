"""Shows a finished run as one HTML page: a timeline of its calls, then the text of each.

The page has no script and loads nothing, and all text in it is escaped.
"""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from typing import NamedTuple

from .errors import BackendError
from .executor import Run
from .graph import describe
from .ir import Call, ForkPath, Item, Result, Select, calls_in
from .transcript import text_after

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


def page(run: Run, items: Sequence[Item]) -> str:
    """The whole page. ``items`` are the shown state's, whose text may go on after its last call."""
    name = escape(run.name)
    seconds = max((call.ended - run.began for call in run.calls if call.ended), default=0.0)
    legend = "".join(f"<span class={kind}>{kind}</span>" for kind in KINDS)
    lines = [
        "<!doctype html><html lang=en><meta charset=utf-8>",
        f'<meta http-equiv=Content-Security-Policy content="{POLICY}">',
        f"<title>{name}</title><style>{STYLE}</style><h1>{name}</h1>",
        _summary(run.calls, seconds),
        f"<p class=failed>{escape(repr(run.failure))}</p>" if run.failure else "",
        *_timeline(run, seconds),
        f"<p class=legend>{legend}</p>",
        *(_section(run, call) for call in run.calls),
        _ending(run, items),
        "</html>",
    ]
    return "\n".join(lines)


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


def _timeline(run: Run, seconds: float) -> Iterator[str]:
    """A track for each state that made a call, and for its ancestors; then the time axis."""
    calls_by_path: dict[ForkPath, list[Call]] = {}
    for call in run.calls:
        for depth in range(len(call.path) + 1):
            calls_by_path.setdefault(call.path[:depth], [])
        calls_by_path[call.path].append(call)

    yield "<div>"
    for path in sorted(calls_by_path):
        bars = "".join(_bar(call, run.began, seconds or 1) for call in calls_by_path[path])
        yield f"<div class=row>{_track_label(path)}<div class=track>{bars}</div></div>"
    times = [seconds * i / AXIS_INTERVALS for i in range(AXIS_INTERVALS + 1)]
    ticks = "".join(f"<span>{time:.3g} s</span>" for time in times)
    yield f'</div><div class="row axis"><div class=name></div><div class=track>{ticks}</div></div>'


def _track_label(path: ForkPath) -> str:
    indent = max(len(path) - 1, 0) * INDENT_PIXELS
    corner = "└ " if path else ""
    return f'<div class=name style="padding-left: {indent}px">{corner}{_state_name(path)}</div>'


def _state_name(path: ForkPath) -> str:
    if not path:
        return "main"
    return "fork " + ".".join(str(index) for _, index in path)


def _bar(call: Call, origin: float, seconds: float) -> str:
    """A call's bar, on a track that covers ``seconds`` from ``origin``."""
    if not (call.began and call.ended):  # It was never sent.
        return ""
    kind = "bar failed" if call.error else "bar"
    left = (call.began - origin) / seconds
    width = (call.ended - call.began) / seconds
    style = f"left: {left:.2%}; width: {width:.2%}"
    label = escape(describe(call))
    return f'<div class="{kind}" style="{style}" title="{label}">{label}</div>'


# The texts


def _section(run: Run, call: Call) -> str:
    """A call's heading, the text that is new in its prompt, and what it wrote."""
    title = f"{_state_name(call.path)}: {escape(describe(call))}"
    if call.error:
        return f"<h2>{title}</h2><pre class=failed>{escape(repr(call.error))}</pre>"
    prompt = _new_text(run, call.before, call.path)
    stretches = [*_prompt_stretches(prompt, call.result), *_output_stretches(call.result)]
    text = "".join(_coloured(stretch) for stretch in stretches if stretch.text)
    return f"<h2>{title} <small>{escape(_notes(call))}</small></h2><pre>\n{text}</pre>"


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


def _ending(run: Run, items: Sequence[Item]) -> str:
    """The text after the last call, if there is any and nothing failed."""
    if run.failure or any(call.error for call in calls_in(items)):
        return ""
    text = _new_text(run, items, path=())
    if not text:
        return ""
    heading = "<h2>The end <small>never sent to the model</small></h2>"
    return f"{heading}<pre>\n{_coloured(Stretch('plain', text))}</pre>"


def _new_text(run: Run, items: Sequence[Item], path: ForkPath) -> str:
    """The text after the last call that the state at ``path``, or an ancestor, made."""
    start = 0
    for index, item in enumerate(items):
        # A compiled program may quote a call later too, so check that this is its own place.
        if isinstance(item, Call) and item.is_made_in(path) and len(item.before) == index:
            start = index + 1
    template = None
    if run.template and not run.template.error:
        template = run.template.result
    try:
        return text_after(items, start, template)
    except BackendError as error:
        return f"({error})"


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
