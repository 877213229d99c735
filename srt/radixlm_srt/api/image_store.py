"""The files of programs' images, which later calls name by their references."""

import hashlib
import threading
from collections import OrderedDict

from ..text.image_references import Reference

MOST_BYTES = 2**29
ENTRY_BYTES = 512  # beside a file's own


class ImageStore:
    """Keeps the most recently used. A program sends any other again."""

    def __init__(self) -> None:
        self._files: OrderedDict[bytes, bytes] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def put(self, file: bytes, salt: str) -> None:
        key = _key(Reference.to(hashlib.sha256(file).hexdigest()), salt)
        with self._lock:
            if key not in self._files:
                self._files[key] = file
                self._bytes += len(file) + ENTRY_BYTES
            self._files.move_to_end(key)
            while self._bytes > MOST_BYTES:
                _, oldest = self._files.popitem(last=False)
                self._bytes -= len(oldest) + ENTRY_BYTES

    def get(self, reference: str, salt: str) -> bytes | None:
        key = _key(reference, salt)
        with self._lock:
            if key in self._files:
                self._files.move_to_end(key)
            return self._files.get(key)


def _key(reference: str, salt: str) -> bytes:
    """With the salt, one tenant cannot learn which images another has sent."""
    return hashlib.sha256(ascii((str(reference), salt)).encode()).digest()
