"""The operator's folder: the only place from which a request may have weights or adapters read."""

import os
from pathlib import Path

from ..common.errors import RequestError


class WeightsFolder:
    """Turns the paths that requests give into folders that are safe to read."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def find(self, path: str, param: str) -> Path:
        """Return the real path of a folder of safetensors. A relative ``path`` starts at the root.

        It and all that it holds must lie under the root, once links are followed. The caller reads
        only the folder's own entries, and no weights but its ``*.safetensors``.
        """
        folder = self._inside(path)
        if folder is None or not os.path.isdir(folder):
            # One message for both, so that a client learns nothing of what lies outside.
            raise RequestError(f"{param} {path!r:.200} is not a folder under --weights-dir", param)
        try:
            entries = sorted(folder.iterdir())
        except OSError as error:
            raise RequestError(f"{param} cannot be read: {error.strerror}", param) from None
        for entry in entries:
            if self._inside(entry) is None:
                message = f"{param} holds {entry.name!r}, a link that leads out of --weights-dir"
                raise RequestError(message, param)
        if not any(entry.suffix == ".safetensors" and entry.is_file() for entry in entries):
            message = f"{param} holds no .safetensors file, and no other kind is read"
            raise RequestError(message, param)
        return folder

    def _inside(self, path: str | Path) -> Path | None:
        """The real path, if it lies under the root."""
        try:
            real = Path(os.path.realpath(self._root / path))
        except (OSError, ValueError):  # such as a NUL in the name
            return None
        return real if real.is_relative_to(self._root) else None
