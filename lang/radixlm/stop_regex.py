"""Ends a gen before the first match of a regular expression.

The match is made here, so that it means the same on every backend. It must not hold up the
backend's loop, which every program and every timeout shares.
"""

import asyncio
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from . import bridge
from .backends.base import Backend, CallInput, OnText
from .errors import BackendError
from .ir import Json, Result

CHARACTERS_PER_TURN = 16  # that are searched before the loop's other tasks get a turn
BACKTRACKING_SECONDS = 2  # for one search
SHARED_FLAGS = ("ASCII", "IGNORECASE", "MULTILINE", "DOTALL", "VERBOSE")


async def generate_until_match(
    backend: Backend,
    source: CallInput,
    sampling: Json,
    patterns: Sequence[re.Pattern[str]],
    on_text: OnText | None,
) -> Result:
    """Stream a gen, and stop it as soon as one of the patterns matches its text."""
    for name in ("return_logprob", "return_token_ids"):  # They come with a request's end.
        if sampling.get(name):
            raise BackendError(f"stop_regex and {name} cannot be used together")
    scanner = bridge.pattern_scanner(patterns)
    search = _LinearSearch(scanner) if scanner else _BacktrackingSearch(patterns)
    texts = []
    with closing(search), closing(_Stream(backend, source, sampling)) as stream:
        while True:
            text, meta, whole = await stream.next()
            texts.append(await search.push(text, final=whole is not None))
            if search.matched is not None:
                meta = meta | {"finish_reason": {"type": "stop", "matched": search.matched}}
            if on_text:
                on_text(texts[-1], meta)
            if search.matched is not None:
                return Result("".join(texts), meta)
            if whole is not None:
                return whole


class _Stream:
    """A gen's request, whose text is read as it comes. Closing this ends the request."""

    def __init__(self, backend: Backend, source: CallInput, sampling: Json) -> None:
        self._pieces: asyncio.Queue[tuple[str, Json] | None] = asyncio.Queue()
        self._task = asyncio.create_task(backend._generate(source, sampling, self._add))
        self._task.add_done_callback(self._end)

    async def next(self) -> tuple[str, Json, Result | None]:
        """New text and the counts so far. After the last text, the result too."""
        piece = await self._pieces.get()
        if piece is not None:
            return *piece, None
        whole = self._task.result()
        return "", whole.meta, whole

    def close(self) -> None:
        self._task.cancel()

    def _add(self, text: str, meta: Json) -> None:
        self._pieces.put_nowait((text, meta))

    def _end(self, task: asyncio.Task[Result]) -> None:
        if not task.cancelled():
            task.exception()  # An error after the match is of no interest, and is not to be logged.
        self._pieces.put_nowait(None)


class _LinearSearch:
    """Reads each character once, and passes on at once the text that can begin no match."""

    def __init__(self, scanner: bridge.Scanner) -> None:
        self._scanner = scanner

    @property
    def matched(self) -> str | None:
        return self._scanner.matched

    async def push(self, text: str, final: bool) -> str:
        """Returns the text that became certain."""
        certain = []
        for start in range(0, len(text), CHARACTERS_PER_TURN):
            certain.append(self._scanner.push(text[start : start + CHARACTERS_PER_TURN]))
            if self.matched is not None:
                return "".join(certain)
            await asyncio.sleep(0)
        if final:
            certain.append(self._scanner.push("", final=True))
        return "".join(certain)

    def close(self) -> None:
        pass


class _BacktrackingSearch:
    """For what no automaton can match, such as a back-reference. It holds back all of the text.

    It runs in a thread, on the `regex` package: unlike `re`, that frees the GIL and can time out.
    """

    def __init__(self, patterns: Sequence[re.Pattern[str]]) -> None:
        self._patterns = patterns
        self._compiled: list[Any] = []
        self._text = ""
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="radixlm-stop-regex")
        self._closed = threading.Event()
        self.matched: str | None = None

    async def push(self, text: str, final: bool) -> str:
        return await asyncio.wrap_future(self._thread.submit(self._push, text, final))

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown(wait=False)

    def _push(self, text: str, final: bool) -> str:
        if not self._compiled:
            self._compiled = [_for_regex_package(pattern) for pattern in self._patterns]
        searched = len(self._text)
        self._text += text
        # A character at a time, so that the result does not depend on how the text arrived.
        for end in range(searched + 1, len(self._text) + 1):
            if self._closed.is_set():
                return ""
            # A match that touches the end may not hold once more text comes, as with ``\b``.
            if matches := [match for match in self._matches(end) if match.end() < end]:
                return self._cut(matches)
        if not final:
            return ""
        matches = self._matches(len(self._text))
        return self._cut(matches) if matches else self._text

    def _matches(self, end: int) -> list[Any]:
        try:
            found = [
                pattern.search(self._text, 0, end, concurrent=True, timeout=BACKTRACKING_SECONDS)
                for pattern in self._compiled
            ]
        except TimeoutError:
            raise BackendError(
                f"stop_regex took over {BACKTRACKING_SECONDS} s for one search. Simplify it."
            ) from None
        return [match for match in found if match]

    def _cut(self, matches: list[Any]) -> str:
        earliest = min(matches, key=lambda match: match.start())
        self.matched = earliest.group()
        return self._text[: earliest.start()]


def _for_regex_package(pattern: re.Pattern[str]) -> Any:
    import regex

    flags = sum(getattr(regex, name) for name in SHARED_FLAGS if pattern.flags & getattr(re, name))
    return regex.compile(pattern.pattern, flags | regex.VERSION0)
