"""Tells a library's code from the user's own. Only the user's is traced, or counts in a digest."""

import sys

OWN_PACKAGES = ("radixlm", "radixlm_srt")  # libraries, even in an editable install
LIBRARY_FOLDERS = ("site-packages", "dist-packages")


def is_library(package: str, file: str) -> bool:
    """Whether a module is Python's, ours or an installed one. ``file`` is empty if it has none."""
    if package in sys.stdlib_module_names or package in OWN_PACKAGES:
        return True
    return any(folder in file for folder in LIBRARY_FOLDERS)
