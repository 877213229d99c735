"""Writes a transcript as the text that the model is given."""

import uuid
from collections.abc import Sequence
from functools import partial

from ..errors import BackendError
from ..ir import Message
from .template import Template
from .transcript import Transcript


def marked_text(transcript: Transcript, template: Template) -> str:
    """The text of a whole conversation, with the template's marks."""
    text = _render(transcript.messages, transcript, template, bool(transcript.open_role))
    loose = transcript.loose
    offsets = {count: _offset_after(count, transcript, text, template) for count in loose}
    # From the last to the first, so that no insertion moves the place of another.
    for count in sorted(offsets, reverse=True):
        offset = offsets[count]
        text = text[:offset] + template.marks.raw(loose[count]) + text[offset:]
    return text


def _offset_after(count: int, transcript: Transcript, text: str, template: Template) -> int:
    """Where in the rendered ``text`` the first ``count`` messages end."""
    messages = transcript.messages
    if count == 0:
        return 0
    if count == len(messages):
        return len(text)
    head = _render(messages[:count], transcript, template, is_open=False)
    if text.startswith(head):
        return len(head)

    # The template writes a last turn in another way, so go by what follows that turn's content.
    mark = uuid.uuid4().hex
    marked = list(messages)
    turn = marked[count - 1]
    marked[count - 1] = turn | {"content": turn["content"] + mark}
    _, _, turn_end = _render(marked[:count], transcript, template, is_open=False).partition(mark)
    whole = _render(marked, transcript, template, is_open=bool(transcript.open_role))
    _, found, tail = whole.partition(mark + turn_end)
    if not found or not text.endswith(tail):
        raise BackendError(
            f"This model's chat template leaves no place for text after message {count}"
        )
    return len(text) - len(tail)


def _render(
    messages: Sequence[Message], transcript: Transcript, template: Template, is_open: bool
) -> str:
    """Render messages so that a reply's first space is there once, whoever wrote it."""
    render = partial(template.render, tools=transcript.tools)
    if transcript.pictures:
        render = partial(render, images=transcript.pictures)
    gap = template.reply_gap
    last = messages[-1]
    if gap:
        messages = [_without_gap(message, gap) for message in messages]
    if not (is_open and last["role"] == "assistant" and len(messages) > 1):
        return render(messages, continue_final_message=is_open)
    opening = render(messages[:-1], add_generation_prompt=True)
    if not last["content"]:
        return opening
    return opening + gap + template.marks.content(messages[-1]["content"], "assistant")


def _without_gap(message: Message, gap: str) -> Message:
    if message["role"] != "assistant":
        return message
    return message | {"content": message["content"].removeprefix(gap)}
