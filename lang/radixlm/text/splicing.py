"""Renders a long conversation at the cost of its last few messages.

A template may rewrite earlier turns, so new turns cannot simply be appended. Instead the old and
the new conversation are both rendered without their middle, and the whole text gets the change
between the two. That is done only where the old short rendering is the whole text's beginning and
end, which shows that the template writes such turns the same wherever they stand.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import BackendError
from ..ir import Message
from .rendering import marked_text
from .template import Template
from .transcript import Transcript

SPLICED_FROM = 16  # messages. Fewer cost less to render whole.
# For each new message, the short rendering keeps so many earlier ones of its kind. So it reaches
# back as far as a template does that rewrites all since the user last spoke.
EARLIER_OF_A_KIND = 2


class Rendering(NamedTuple):
    """A transcript's text, with the template's marks."""

    transcript: Transcript
    template: Template
    marked: str
    # The number of messages at which a splice is next compared with a whole rendering. That is at
    # each doubling, which keeps the cost linear. None after a comparison has failed.
    next_check: int | None = 0


def render(transcript: Transcript, template: Template, earlier: Rendering | None) -> Rendering:
    """Render a transcript, with the help of a rendering of some beginning of it."""
    if earlier is None or earlier.template is not template:
        return Rendering(transcript, template, marked_text(transcript, template))

    count = len(transcript.ended_messages)
    next_check = earlier.next_check
    if count < SPLICED_FROM or next_check is None:
        return Rendering(transcript, template, marked_text(transcript, template), next_check)

    spliced = _splice(earlier, transcript)
    if spliced is not None and count < next_check:
        return Rendering(transcript, template, spliced, next_check)
    whole = marked_text(transcript, template)
    if spliced is not None:
        next_check = 2 * count if spliced == whole else None
    return Rendering(transcript, template, whole, next_check)


def _splice(earlier: Rendering, transcript: Transcript) -> str | None:
    """The transcript's marked text, or None if it has to be rendered whole."""
    middle = _middle(earlier.transcript, transcript)
    if not middle or transcript.tools != earlier.transcript.tools:
        return None
    try:
        old = marked_text(earlier.transcript.without(middle.start, middle.stop), earlier.template)
        new = marked_text(transcript.without(middle.start, middle.stop), earlier.template)
    except BackendError:
        return None

    unchanged = common_length(old, new)
    beginning = common_length(old, earlier.marked)
    if not earlier.marked.endswith(old[min(beginning, unchanged) :]):
        return None
    kept = len(earlier.marked) - (len(old) - unchanged)
    return earlier.marked[:kept] + new[unchanged:]


def _middle(old: Transcript, new: Transcript) -> range | None:
    """The messages to leave out: from the first reply up to a late one, so that roles alternate."""
    messages = new.ended_messages
    shared = min(len(old.ended_messages), len(messages))
    while shared and old.ended_messages[shared - 1] is not messages[shared - 1]:
        shared -= 1

    wanted = Counter(dict.fromkeys(map(_kind, messages[shared:]), EARLIER_OF_A_KIND))
    replies = 0
    for index in reversed(range(shared)):
        wanted[_kind(messages[index])] -= 1
        if messages[index]["role"] == "assistant":
            replies += 1
            if replies >= EARLIER_OF_A_KIND and max(wanted.values()) <= 0:
                return range(_first_reply(messages), index)
    return None


def _kind(message: Message) -> tuple[str, bool]:
    return message["role"], "tool_calls" in message


def _first_reply(messages: Sequence[Message]) -> int:
    return next(index for index, message in enumerate(messages) if message["role"] == "assistant")


def common_length(first: str, second: str) -> int:
    """How many characters two texts begin with. It compares them in C, unlike ``commonprefix``."""

    def differ_within(last_index: int) -> bool:
        return not second.startswith(first[: last_index + 1])

    return bisect_left(range(len(first)), True, key=differ_within)
