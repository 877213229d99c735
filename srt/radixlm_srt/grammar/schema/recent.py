"""Remembers the schemas that were last rewritten, since clients send theirs with each request."""

import threading
from collections import OrderedDict


class RecentTexts:
    """A map of texts, bounded in characters, that forgets what was least recently used."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._texts: OrderedDict[str, str] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> str | None:
        with self._lock:
            if key in self._texts:
                self._texts.move_to_end(key)
            return self._texts.get(key)

    def put(self, key: str, text: str) -> None:
        with self._lock:
            if key in self._texts:
                return
            self._texts[key] = text
            self._room -= len(key) + len(text)
            while self._room < 0:
                self._room += sum(map(len, self._texts.popitem(last=False)))
