"""A finished run as one HTML page. It has no script and loads nothing, and all text in it is escaped."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby

from .errors import BackendError
from .executor import Run
from .graph import describe
from .ir import Call, Item, Lane, Select
from .transcript import text_after

FOLDED_OVER = 600  # characters of one colour
KINDS = ("cached", "computed", "forced", "sampled")
STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; margin: 16px 20px; color: #1c2330; background: #fff }
h1 { font-size: 18px; margin: 0 }
h2 { font-size: 13px; margin: 14px 0 3px }
small, .axis { color: #5c6675; font-weight: 400; font-size: 12px }
.row { display: flex; height: 24px }
.name { width: 130px; flex: none; box-sizing: border-box; overflow: hidden; white-space: nowrap }
.track { position: relative; flex: 1; border-left: 1px solid #c9ced6 }
.row:nth-child(even):not(.axis) .track { background: #f6f7f9 }
.axis .track { display: flex; justify-content: space-between; border: 0; border-top: 1px solid #c9ced6 }
.bar { position: absolute; top: 3px; height: 18px; min-width: 3px; box-sizing: border-box; overflow: hidden;
  white-space: nowrap; font-size: 12px; line-height: 16px; text-indent: 4px; border: 1px solid #6b7686;
  border-radius: 3px; background: #e4e8ee }
.bar.failed { border-color: #b3261e; background: #f9d0cd }
pre { margin: 0; padding: 6px 8px; white-space: pre-wrap; overflow-wrap: anywhere; border: 1px solid #dfe3e8 }
details, summary { display: inline }
details::details-content { display: contents }
details:not([open])::details-content, details[open] summary { display: none }
summary { cursor: pointer; color: #2456b3 }
.cached { background: #d9e8fb } .computed { background: #fde7bd }
.forced { background: #e3d7fa } .sampled { background: #c9efd0 }
.failed { color: #b3261e }
.legend span { padding: 1px 8px; margin-right: 6px }
"""


def page(run: Run, items: Sequence[Item]) -> str:
    """``items`` are those of the state that is being shown, whose text may go on after its last call."""
    calls = sorted(run.calls, key=lambda call: call.lane)
    seconds = max((call.ended - run.began for call in calls if call.ended), default=0.0)
    metas = [call.result.meta for call in calls if not call.error]
    prompt, cached, output = (
        sum(meta.get(key, 0) for meta in metas) for key in ("prompt_tokens", "cached_tokens", "completion_tokens")
    )
    by_lane = {lane: list(group) for lane, group in groupby(calls, lambda call: call.lane)}
    lanes = sorted({lane[:depth] for lane in by_lane for depth in range(len(lane) + 1)})
    ticks = "".join(f"<span>{seconds * i / 4:.3g} s</span>" for i in range(5))
    return "\n".join(
        [
            "<!doctype html><html lang=en><meta charset=utf-8>",
            """<meta http-equiv=Content-Security-Policy content="default-src 'none'; style-src 'unsafe-inline'">""",
            f"<title>{escape(run.name)}</title><style>{STYLE}</style><h1>{escape(run.name)}</h1>",
            f"<p>{len(calls)} calls in {seconds:.3g} s. {cached:,} of {prompt:,} prompt tokens were cached, "
            f"and {output:,} were generated.</p>",
            f"<p class=failed>{escape(repr(run.failure))}</p>" if run.failure else "",
            "<div>",
            *(_row(lane, by_lane.get(lane, []), run.began, seconds or 1) for lane in lanes),
            f'</div><div class="row axis"><div class=name></div><div class=track>{ticks}</div></div>',
            f"<p class=legend>{''.join(f'<span class={kind}>{kind}</span>' for kind in KINDS)}</p>",
            *(_section(run, call) for call in run.calls),
            _ending(run, items),
            "</html>",
        ]
    )


def embedded(html: str, run: Run) -> str:
    """A frame keeps the page's styles out of the notebook's."""
    height = min(240 + 110 * len(run.calls), 720)
    return f'<iframe sandbox srcdoc="{escape(html)}" style="width: 100%; height: {height}px; border: 0"></iframe>'


def _lane_name(lane: Lane) -> str:
    return "fork " + ".".join(str(index) for _, index in lane) if lane else "main"


def _row(lane: Lane, calls: list[Call], origin: float, seconds: float) -> str:
    bars = []
    for call in calls:
        if call.began and call.ended:
            kind = "bar failed" if call.error else "bar"
            place = f"left: {(call.began - origin) / seconds:.2%}; width: {(call.ended - call.began) / seconds:.2%}"
            label = escape(describe(call))
            bars.append(f'<div class="{kind}" style="{place}" title="{label}">{label}</div>')
    indent = max(len(lane) - 1, 0) * 16
    name = f'<div class=name style="padding-left: {indent}px">{"└ " * bool(lane)}{_lane_name(lane)}</div>'
    return f"<div class=row>{name}<div class=track>{''.join(bars)}</div></div>"


def _section(run: Run, call: Call) -> str:
    title = f"{_lane_name(call.lane)}: {escape(describe(call))}"
    if call.error:
        return f"<h2>{title}</h2><pre class=failed>{escape(repr(call.error))}</pre>"
    meta, prompt = call.result.meta, _new_text(run, call.before, call.lane)
    notes = [f"{(call.ended or 0) - (call.began or 0):.3g} s"]
    if "cached_tokens" in meta:
        notes.append(f"{meta['cached_tokens']:,} of {meta['prompt_tokens']:,} prompt tokens cached")
    if isinstance(call.op, Select):
        notes += [
            f"{choice!r} {share:.0%}" for choice, share in zip(call.op.choices[:8], meta["probabilities"], strict=False)
        ]
    spans = [_span(kind, text) for kind, text in _coloured(call, prompt) if text]
    return f"<h2>{title} <small>{escape(', '.join(notes))}</small></h2><pre>\n{''.join(spans)}</pre>"


def _ending(run: Run, items: Sequence[Item]) -> str:
    if run.failure or any(isinstance(item, Call) and item.error for item in items):
        return ""
    text = _new_text(run, items, ())
    return f"<h2>The end <small>never sent to the model</small></h2><pre>\n{_span('plain', text)}</pre>" if text else ""


def _new_text(run: Run, items: Sequence[Item], lane: Lane) -> str:
    """What follows the lane's last call. A compiled program may quote a call later, too."""
    calls = [(i, item) for i, item in enumerate(items) if isinstance(item, Call)]
    own = (i + 1 for i, call in calls if call.is_made_in(lane) and len(call.before) == i)
    try:
        return text_after(
            items, max(own, default=0), run.template.result if run.template and not run.template.error else None
        )
    except BackendError as error:
        return f"({error})"


def _coloured(call: Call, prompt: str) -> Iterator[tuple[str, str]]:
    result, at = call.result, 0
    if result.computed is None:  # The backend does not say.
        yield "plain", prompt
    else:
        yield "cached", prompt[: (split := max(len(prompt) - result.computed, 0))]
        yield "computed", prompt[split:]
    forced = [False] * len(result.text)
    for start, end in result.forced:
        forced[start:end] = [True] * len(forced[start:end])
    for is_forced, group in groupby(forced):
        yield "forced" if is_forced else "sampled", result.text[at : (at := at + len(list(group)))]


def _span(kind: str, text: str) -> str:
    if len(text) <= FOLDED_OVER:
        return f"<span class={kind}>{escape(text)}</span>"
    edge = FOLDED_OVER // 4
    head, middle, tail = (escape(part) for part in (text[:edge], text[edge:-edge], text[-edge:]))
    folded = f"<details><summary> [{len(text) - 2 * edge:,} more characters] </summary>{middle}</details>"
    return f"<span class={kind}>{head}{folded}{tail}</span>"
