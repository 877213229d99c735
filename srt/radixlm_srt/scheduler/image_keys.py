"""Gives each image the key that its positions have in the tree, in place of their token.

A match may end at any position, so a hash that is spread over several would let two images share
the first few. Here each digest gets a number of its own, which no other is ever given.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from ..common.errors import RequestError
from ..common.images import PlacedImage

REMEMBERED = 2**17  # An image that is forgotten gets a new key, which costs only a cache miss.
LOWEST_KEY = -(2**31)


class ImageKeys:
    """Keys are negative, so none is a token."""

    def __init__(self) -> None:
        self._keys: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first
        self._last = 0

    def write(self, images: Sequence[PlacedImage], tokens: "array[int]") -> None:
        """Put the images' keys at their positions."""
        for image in images:
            key = array("i", [self._key(image.digest)])
            for start, end in image.runs:
                tokens[start:end] = key * (end - start)

    def _key(self, digest: bytes) -> int:
        if digest not in self._keys:
            if self._last == LOWEST_KEY:
                raise RequestError("The engine has no key left for a new image: restart it")
            self._last -= 1
            self._keys[digest] = self._last
            if len(self._keys) > REMEMBERED:
                self._keys.popitem(last=False)
        self._keys.move_to_end(digest)
        return self._keys[digest]


def before_images(tokens: "array[int]") -> "array[int]":
    """The tokens that come before the first key."""
    end = next((at for at, token in enumerate(tokens) if token < 0), len(tokens))
    return tokens[:end]
