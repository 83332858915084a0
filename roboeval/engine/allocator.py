"""Tuning the C allocator of processes that are roboeval's own."""

from __future__ import annotations

import ctypes
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 2**20


def keep_freed_memory() -> None:
    """By default glibc hands a vision model's activations back to the system after each call,
    and faulting them in again can take a tenth of the next. This can't be undone."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # The most that it allows.
        mallopt(_M_TRIM_THRESHOLD, 256 * _MIB)
