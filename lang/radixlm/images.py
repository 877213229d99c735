"""`image`, and the forms that an image has in a program's text and in its messages."""

import base64
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import bridge
from .ir import Concatenation, Expression, Json, Message, Picture

# By how a file begins. OpenAI's API must be told the type.
MEDIA_TYPES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8": "image/jpeg",
    b"GIF8": "image/gif",
    b"RIFF": "image/webp",
}


def image(source: "str | os.PathLike[str] | bytes | Any") -> Expression:
    """Show the model an image: a path, a file's bytes, a `data:` URL or a PIL image."""
    if isinstance(source, str) and not source.startswith("data:"):
        if source.startswith(("http://", "https://")):
            raise ValueError("image() fetches no URL. Download the file, and pass its bytes")
        source = Path(source)
    if isinstance(source, os.PathLike):
        source = Path(source).expanduser().read_bytes()
    return Concatenation((picture_of(bridge.image_file(source)),))


def picture_of(file: bytes) -> Picture:
    _media_type(file)  # The backend checks the rest.
    picture = Picture(bridge.image_reference(file))
    picture.file = file
    return picture


def _media_type(file: bytes) -> str:
    for beginning, media_type in MEDIA_TYPES.items():
        if file.startswith(beginning):
            return media_type
    raise ValueError("The image is not a PNG, JPEG, WebP or GIF file")


def cut_at_pictures(text: str, pictures: Mapping[str, Picture]) -> list[str]:
    """The items that a text was made of, as far as its images go."""
    if not (pictures and text):
        return [text]
    return [pictures.get(piece, piece) for piece in bridge.cut_at_images(text, pictures)]


def with_image_parts(messages: list[Message], pictures: Mapping[str, Picture]) -> list[Message]:
    """Messages in OpenAI's format, where content that has an image is a list of parts."""
    written = []
    for message in messages:
        pieces = cut_at_pictures(message["content"], pictures)
        if any(isinstance(piece, Picture) for piece in pieces):
            message = message | {"content": [_part(piece) for piece in pieces]}
        written.append(message)
    return written


def _part(piece: str) -> Json:
    if not isinstance(piece, Picture):
        return {"type": "text", "text": piece}
    url = f"data:{_media_type(piece.file)};base64,{base64.b64encode(piece.file).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
