"""Decides which images are decoded, and whose embeddings the device keeps.

A request needs only the images that its cached prefix does not cover. It is parked while a thread
decodes those, and holds them until its spans have passed them. The first span that reaches an image
has the tower encode it. Images that nobody holds stay until their room is needed.
"""

from bisect import insort
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..common.images import PlacedImage
from .image_keys import ImageKeys
from .image_spans import AXES, add_shifts, pieces_of
from .request import BY_ORDER, NO_ROW, Request
from .step import Span, StepImages

Decode = Callable[[PlacedImage], Future[Any]]  # gives the pixels that the tower takes


@dataclass(slots=True)
class Entry:
    tokens: int
    pixels: Future[Any] | None  # None once a step has encoded them
    holders: int = 0

    @property
    def is_decoding(self) -> bool:
        return self.pixels is not None and not self.pixels.done()

    @property
    def error(self) -> BaseException | None:
        return None if self.pixels is None or self.is_decoding else self.pixels.exception()


class ImagePool:
    """Holds images of up to ``size`` tokens in all, decoded or encoded."""

    def __init__(self, size: int, decode: Decode) -> None:
        self.keys = ImageKeys()
        self.size = size
        self.free = size
        self.entries: OrderedDict[bytes, Entry] = OrderedDict()  # the least recently used first
        self.needs: dict[Request, dict[bytes, PlacedImage]] = {}  # which it holds, unless queued
        self.queued: list[Request] = []  # for room, the most urgent first
        self._decoding: list[Request] = []
        self._running: set[Request] = set()  # all with images, held or not
        self._dropped: list[bytes] = []  # which the device has yet to be told of
        self._decode = decode

    @property
    def in_use(self) -> bool:
        return bool(self.needs or self._running)

    def fetch(self, request: Request) -> bool:
        """Get the images that an attached request lacks. Returns whether it must wait for them."""
        cached = len(request.kv.slots)
        needed = {image.digest: image for image in request.job.images if image.end > cached}
        if needed.keys() <= self.needs.get(request, {}).keys():
            return False
        self._let_go(request)  # Nobody waits for room while holding some.
        self.needs[request] = needed
        insort(self.queued, request, key=BY_ORDER)
        self._give_room()
        if request in self.queued or not all(each.pixels is None for each in self._held(request)):
            return True
        self._decoding.remove(request)
        return False

    def start(self, request: Request) -> None:
        """Note that a request has been given a row."""
        self._running.add(request)

    def take_ready(self) -> list[tuple[Request, BaseException | None]]:
        """The parked requests that can go on, each with its error if it cannot. For between plans.

        An image is let go of only between plans, so none is dropped by the step that reads it.
        """
        self._running = {request for request in self._running if request.row.index != NO_ROW}
        self._let_go_of_done()
        self._give_room()

        ready = []
        decoding = []
        for request in self._decoding:
            held = self._held(request)
            if any(entry.is_decoding for entry in held):
                decoding.append(request)
            else:
                ready.append((request, next(filter(None, (entry.error for entry in held)), None)))
        self._decoding = decoding
        return ready

    def wait(self, seconds: float) -> None:
        """Sleep until an image is decoded, if any is under way. A spinning loop would starve it."""
        entries = self.entries.values()
        futures = [entry.pixels for entry in entries if entry.pixels and entry.is_decoding]
        wait(futures, timeout=seconds, return_when=FIRST_COMPLETED)

    def flush(self) -> None:
        """Forget the images that no open request needs. New weights of the tower rely on this."""
        self._let_go_of_done()
        for digest in [digest for digest, entry in self.entries.items() if not entry.holders]:
            self._drop(digest)

    def of_step(self, spans: Sequence[Span]) -> StepImages | None:
        """What images change in a step, or None if they change nothing."""
        if not self._running:
            return None
        encoded = {}
        pieces = []
        shifts = None
        last_token = 0
        for span in spans:
            first_token = last_token
            last_token += span.end - span.start
            for image, piece in pieces_of(span, first_token):
                pieces.append(piece)
                entry = self.entries[image.digest]
                if entry.pixels:
                    encoded[image.digest] = entry.pixels.result()
                    entry.pixels = None
            if span.job.images and span.job.images[0].columns:
                if shifts is None:
                    tokens = sum(each.end - each.start for each in spans)
                    shifts = np.zeros((AXES, tokens), np.int32)
                add_shifts(span, shifts[:, first_token:last_token])
        if not pieces and shifts is None:
            return None
        dropped = self._dropped
        self._dropped = []
        return StepImages(dropped, encoded, pieces, shifts)

    def _held(self, request: Request) -> list[Entry]:
        return [self.entries[digest] for digest in self.needs[request]]

    def _let_go_of_done(self) -> None:
        for request in [request for request in self.needs if self._is_done(request)]:
            self._let_go(request)

    def _is_done(self, request: Request) -> bool:
        return request.finished or len(request.kv.slots) >= request.job.images[-1].end

    def _let_go(self, request: Request) -> None:
        needed = self.needs.pop(request, {})
        if request in self.queued:
            self.queued.remove(request)
            return
        if request in self._decoding:
            self._decoding.remove(request)
        for digest in needed:
            entry = self.entries[digest]
            entry.holders -= 1
            if entry.error and not entry.holders:  # The next request may have better luck.
                self._drop(digest)

    def _give_room(self) -> None:
        while self.queued and self._make_room(self.needs[self.queued[0]]):
            request = self.queued.pop(0)
            for digest, image in self.needs[request].items():
                if digest not in self.entries:
                    self.entries[digest] = Entry(image.tokens, self._decode(image))
                    self.free -= image.tokens
                self.entries[digest].holders += 1
                self.entries.move_to_end(digest)
            self._decoding.append(request)

    def _make_room(self, needed: dict[bytes, PlacedImage]) -> bool:
        tokens = sum(image.tokens for digest, image in needed.items() if digest not in self.entries)
        spare = [
            digest
            for digest, entry in self.entries.items()
            if not entry.holders and digest not in needed
        ]
        if tokens > self.free + sum(self.entries[digest].tokens for digest in spare):
            return False
        while tokens > self.free:
            self._drop(spare.pop(0))
        return True

    def _drop(self, digest: bytes) -> None:
        entry = self.entries.pop(digest)
        self.free += entry.tokens
        if entry.pixels:
            entry.pixels.cancel()
        else:
            self._dropped.append(digest)
