"""References, which stand for images in a prompt's text until it is tokenised.

A conversation's contents are strings, so a reference is a few characters. A template is given an
image part in its place, and the reference then replaces the placeholder that the template wrote.
Text that only looks like a reference is not among the known ones, and stays text.
"""

import re
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from ..common.errors import RequestError
from .formats.base import Turn

EDGE = "\ufffc"  # Unicode's "object replacement character"
REFERENCE = re.compile(f"{EDGE}[0-9a-f]{{64}}{EDGE}")
REFERENCE_LENGTH = 66
LACKING = "The runtime lacks the images"  # how an error begins that asks a program for their files


class Reference(str):
    """One as a part of a message's content. No JSON can make it."""

    @classmethod
    def to(cls, sha256: str) -> "Reference":
        return cls(f"{EDGE}{sha256}{EDGE}")


class KnownImages(NamedTuple):
    """What a template needs in order to write images."""

    placeholder: str = ""
    references: Container[str] = ()


NO_IMAGES = KnownImages()


def cut_at_images(text: str, references: Container[str]) -> Iterator[str]:
    """The pieces of a text, of which those that stand for images are of the type `Reference`."""
    done = 0
    at = 0
    while found := REFERENCE.search(text, at):
        at = found.start() + 1
        if found[0] in references:
            if done < found.start():
                yield text[done : found.start()]
            yield Reference(found[0])
            done = at = found.end()
    if done < len(text):
        yield text[done:]


def with_parts(
    turns: list[Turn], references: Container[str], always: bool
) -> tuple[list[Turn], list[str]]:
    """Turns whose contents are lists where they have images, or ``always``; and those images."""
    written = []
    found: list[str] = []
    for turn in turns:
        pieces = list(cut_at_images(turn["content"], references))
        own = [piece for piece in pieces if isinstance(piece, Reference)]
        found += own
        if own or always:
            turn = turn | {"content": [_part(piece) for piece in pieces or [""]]}
        written.append(turn)
    return written, found


def _part(piece: str) -> dict[str, Any]:
    return {"type": "image"} if isinstance(piece, Reference) else {"type": "text", "text": piece}


def replace_placeholders(text: str, placeholder: str, references: Sequence[str], param: str) -> str:
    first, *others = text.split(placeholder)
    if len(others) != len(references):
        counts = f"{len(others)} of {placeholder}, and there are {len(references)} images"
        cause = ". The chat template may not take images there" if param == "messages" else ""
        raise RequestError(f"The prompt has {counts}{cause}", param)
    return first + "".join(map(str.__add__, references, others))
