"""Returns to the system the memory that loading has freed."""

import ctypes
import sys


def trim_heap() -> None:
    """glibc keeps freed pages that lie among used ones: over 100 MB of them after loading."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
