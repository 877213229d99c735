"""A program's images. Each is sent once, and its calls have only a reference in their text."""

from typing import NamedTuple

from ...common.errors import RequestError
from ...common.image_files import check_file_size
from ...frontend.images import PromptImages
from ...text.image_references import EDGE, LACKING, REFERENCE, Reference, cut_at_images
from ..service import Json, Service
from .bodies import ImageBody, ProgramBody


class Expanded(NamedTuple):
    text: str  # the call's, with the model's tokens for each image
    images: PromptImages


def keep_image(service: Service, fields: Json) -> Json:
    """Keep a file. It is decoded when a call names it."""
    body = service.read(fields, ImageBody)
    service.frontend.images.require_sight()
    check_file_size(len(body.file))
    service.image_files.put(body.file, body.cache_salt)
    return {}


def expand_images(service: Service, body: ProgramBody) -> Expanded:
    """Find a call's images: first those in its settled ids, and then those in its text."""
    images = PromptImages(service.frontend.images, body.cache_salt, "images")
    if not body.images:
        return Expanded(body.text, images)
    service.frontend.images.require_sight()
    images.check_count(len(body.images))
    if not all(map(REFERENCE.fullmatch, body.images)):
        raise RequestError("images must list references", "images")
    files = {each: service.image_files.get(each, body.cache_salt) for each in body.images}
    if lacking := [reference.strip(EDGE) for reference, file in files.items() if file is None]:
        raise RequestError(f"{LACKING} {', '.join(lacking)}", "images")
    for file in files.values():
        images.add(file)

    in_text = sum(isinstance(piece, Reference) for piece in cut_at_images(body.text, files))
    images.follow(body.images[: max(len(body.images) - in_text, 0)])
    return Expanded(images.expand(body.text), images)
