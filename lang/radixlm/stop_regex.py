"""Ends a gen before the first match of a regular expression.

The match is made here, where a slow pattern costs no other client of the server anything.
"""

import re
from collections.abc import Sequence

from .backends.base import Backend, CallInput
from .errors import BackendError
from .ir import Json, Result


class _Matched(Exception):
    """A pattern has matched. Raised through the backend, this ends the request."""


async def generate_until_match(
    backend: Backend, source: CallInput, sampling: Json, patterns: Sequence[re.Pattern[str]]
) -> Result:
    """Stream a gen, and stop it as soon as one of the patterns matches its text."""
    if sampling.get("return_logprob"):
        raise BackendError("stop_regex and return_logprob cannot be used together")
    matcher = _Matcher(patterns)
    try:
        result = await backend._generate(source, sampling, matcher.add)
    except _Matched:
        return matcher.so_far
    if matcher.cut_at_match(len(matcher.so_far.text), final=True):
        return matcher.so_far
    return result


class _Matcher:
    """Searches a text as it grows."""

    def __init__(self, patterns: Sequence[re.Pattern[str]]) -> None:
        self._patterns = patterns
        self.so_far = Result(text="", meta={})

    def add(self, text: str, meta: Json) -> None:
        searched = len(self.so_far.text)
        self.so_far.text += text
        self.so_far.meta = meta
        # A character at a time, so that the result does not depend on how the text arrived.
        for end in range(searched + 1, len(self.so_far.text) + 1):
            if self.cut_at_match(end, final=False):
                raise _Matched

    def cut_at_match(self, end: int, *, final: bool) -> bool:
        """Cut the text at the earliest match in its first ``end`` characters, if there is one.

        A match that touches the end may not hold once more text comes, as with ``\\b``. So it
        counts only if the text is ``final``.
        """
        matches = []
        for pattern in self._patterns:
            match = pattern.search(self.so_far.text, 0, end)
            if match and (final or match.end() < end):
                matches.append(match)
        if not matches:
            return False
        earliest = min(matches, key=re.Match.start)
        finish_reason = {"type": "stop", "matched": earliest.group()}
        self.so_far.text = self.so_far.text[: earliest.start()]
        self.so_far.meta = self.so_far.meta | {"finish_reason": finish_reason}
        return True
