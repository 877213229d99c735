"""Checks a request's images, and finds their places in its prompt.

    images = PromptImages(frontend.images, salt, "messages")
    text = "Look: " + images.add(source)
    prompt = images.placed(tokenise(images.expand(text)))

Each of these may take long, so none may run on a server's event loop.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..common.errors import RequestError
from ..common.image_files import read_picture
from ..common.images import Layout, PlacedImage, Sight
from ..text.image_references import REFERENCE_LENGTH, KnownImages, Reference, cut_at_images
from ..text.tokenizer import Tokenizer
from .core_client import CoreClient
from .image_sources import Host, file_of

MAX_IMAGES = 64  # in one prompt
MAX_BYTES = 2**27  # of all their files
REMEMBERED = 2**14  # files that are known to be sound
REMEMBERED_LAYOUTS = 256
DECODERS = 4  # A decoded picture may take hundreds of megabytes.
IMAGE_PARTS = ("image", "image_url")


class CheckedImage(NamedTuple):
    digest: bytes
    file: bytes
    layout: Layout


class ImagePrompt(list[int]):
    """A prompt's ids, with the images at some of them. A slice or a sum of it is only ids."""

    images: tuple[PlacedImage, ...] = ()


class ImageReader:
    """One engine's knowledge of images. Several threads may use it at once."""

    def __init__(self, core: CoreClient, tokenizer: Tokenizer, hosts: frozenset[Host]) -> None:
        self.hosts = hosts
        self._sight = core.ready.sight
        self._tokenizer = tokenizer
        self._lay_out = lru_cache(REMEMBERED_LAYOUTS)(partial(_ask_for_layout, core))
        self._sizes: OrderedDict[bytes, tuple[int, int]] = OrderedDict()  # by digest
        self._lock = threading.Lock()
        # Requests about one image arrive together. One decodes it, and the others wait.
        self._decoders = [threading.Lock() for _ in range(DECODERS)]

    def require_sight(self) -> Sight:
        if isinstance(self._sight, str):
            raise RequestError(f"This model takes no images: {self._sight}")
        return self._sight

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image. Empty if the model takes none."""
        return "" if isinstance(self._sight, str) else self.spell(self._sight.placeholder)

    def spell(self, piece: int | str) -> str:
        return piece if isinstance(piece, str) else self._tokenizer.token_bytes(piece).decode()

    def check(self, file: bytes, sha256: str, salt: str) -> CheckedImage:
        """Refuse a bad file, and lay out a good one. ``sha256`` is the file's."""
        # With the salt, one tenant cannot time another's images.
        named = (sha256, self.require_sight().processing, salt)
        digest = hashlib.sha256(ascii(named).encode()).digest()
        size = self._known_size(digest)
        if size is None:
            with self._decoders[digest[0] % DECODERS]:
                size = self._known_size(digest) or read_picture(file).size
                self._remember(digest, size)
        return CheckedImage(digest, file, self._lay_out(*size))

    def _known_size(self, digest: bytes) -> tuple[int, int] | None:
        with self._lock:
            if digest in self._sizes:
                self._sizes.move_to_end(digest)
            return self._sizes.get(digest)

    def _remember(self, digest: bytes, size: tuple[int, int]) -> None:
        with self._lock:
            self._sizes[digest] = size
            if len(self._sizes) > REMEMBERED:
                self._sizes.popitem(last=False)


def _ask_for_layout(core: CoreClient, width: int, height: int) -> Layout:
    """Only the core has transformers' processor."""
    try:
        return msgspec.convert(core.call("lay_out_image", f"{width} {height}"), Layout)
    except RequestError as error:
        raise RequestError(f"The model takes no image of {width} by {height} ({error})") from None


class PromptImages:
    """The images of one prompt. ``param`` is the field that errors name."""

    def __init__(self, reader: ImageReader, salt: str, param: str) -> None:
        self._reader = reader
        self._salt = salt
        self._param = param
        self._count = 0
        self._by_reference: dict[str, CheckedImage] = {}
        self.in_order: list[CheckedImage] = []  # as the prompt has them, once it is expanded

    @property
    def known(self) -> KnownImages:
        return KnownImages(self._reader.placeholder, self._by_reference)

    def add(self, source: object) -> Reference:
        """Get and check an image, and return what stands for it in the prompt's text."""
        self._count += 1
        try:
            self._reader.require_sight()  # A text model fetches nothing.
            return self._add(file_of(source, self._reader.hosts))
        except RequestError as error:
            raise RequestError(f"Image {self._count}: {error}", self._param) from None

    def check_count(self, count: int) -> None:
        if count > MAX_IMAGES:
            message = f"The prompt has {count} images, and the most is {MAX_IMAGES}"
            raise RequestError(message, self._param)

    def take_from(self, messages: Any) -> Any:
        """A conversation with a reference in place of each image part."""
        count = count_image_parts(messages)
        self.check_count(count)
        return [self._take_from(message) for message in messages] if count else messages

    def expand(self, text: str) -> str:
        """Write the model's tokens for each image of a text."""
        if not self._by_reference:
            return text
        pieces = list(cut_at_images(text, self._by_reference))
        self.check_count(sum(isinstance(piece, Reference) for piece in pieces))
        for at, piece in enumerate(pieces):
            if isinstance(piece, Reference):
                image = self._by_reference[piece]
                self.in_order.append(image)
                pieces[at] = self._text_of(image)
        return "".join(pieces)

    def unexpanded_length(self, ending: str) -> int:
        """How many characters an ending of the expanded text had before. It cuts no image."""
        length = len(ending)
        for image in reversed(self.in_order):
            ending, found, _ = ending.rpartition(self._text_of(image))
            if not found:
                break
            length += REFERENCE_LENGTH - len(found)
        return length

    def follow(self, references: Sequence[str]) -> None:
        """Say which images are in the ids that come before the text, which is not expanded yet."""
        self.in_order += [self._by_reference[reference] for reference in references]

    def placed(self, ids: Sequence[int]) -> Any:
        """The ids of the expanded text, as a prompt that has its images."""
        if not self.in_order:
            return ids
        token = self._reader.require_sight().token
        positions = np.flatnonzero(np.asarray(ids) == token)
        counts = [image.layout.tokens for image in self.in_order]
        if len(positions) != sum(counts):
            message = f"The prompt has a {self._reader.spell(token)} that is not an image's"
            raise RequestError(message, self._param)
        prompt = ImagePrompt(ids)
        of_each = np.split(positions, np.cumsum(counts)[:-1])
        prompt.images = tuple(map(_place, self.in_order, of_each))
        return prompt

    def _text_of(self, image: CheckedImage) -> str:
        return "".join(map(self._reader.spell, image.layout.text))

    def _add(self, file: bytes) -> Reference:
        sha256 = hashlib.sha256(file).hexdigest()
        reference = Reference.to(sha256)
        if reference not in self._by_reference:
            if len(file) + sum(len(each.file) for each in self._by_reference.values()) > MAX_BYTES:
                raise RequestError(f"The prompt's images are over {MAX_BYTES // 2**20} MiB in all")
            self._by_reference[reference] = self._reader.check(file, sha256, self._salt)
        return reference

    def _take_from(self, message: Any) -> Any:
        parts = _parts(message)
        if not any(map(_is_image, parts)):
            return message
        content = [self.add(_source(part)) if _is_image(part) else part for part in parts]
        return {**message, "content": content}


def count_image_parts(messages: object) -> int:
    """How many a conversation has. It need not be well formed."""
    if not isinstance(messages, list | tuple):
        return 0
    return sum(_is_image(part) for message in messages for part in _parts(message))


def _parts(message: object) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list) else []


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def _source(part: Mapping[str, Any]) -> object:
    """OpenAI's part has an object with a `url`, and transformers' has the image or its `url`."""
    source = part.get(part["type"], part.get("url"))
    return source.get("url") if isinstance(source, Mapping) else source


def _place(image: CheckedImage, positions: "np.ndarray[Any, Any]") -> PlacedImage:
    gaps = np.flatnonzero(np.diff(positions) > 1) + 1
    runs = tuple((int(run[0]), int(run[-1]) + 1) for run in np.split(positions, gaps))
    return PlacedImage(image.digest, runs, image.layout.columns, image.layout.both_ways, image.file)
