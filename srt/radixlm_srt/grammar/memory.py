"""Measures the memory that llguidance holds, which it does not report itself."""

import ctypes

import psutil

_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO_FIELDS.split()]


def heap_bytes() -> int:
    """The bytes that this process has allocated and not freed. Only a difference means much.

    Without glibc 2.33 this is the resident size, which need not fall when memory is freed.
    """
    read_info = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if read_info is None:
        return psutil.Process().memory_info().rss
    read_info.restype = _MallocInfo
    info = read_info()
    return int(info.uordblks + info.hblkhd)  # in the heap, and mapped on their own
