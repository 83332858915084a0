"""Asking the NVIDIA driver itself, since neither back end need be imported."""

from __future__ import annotations

import ctypes
import functools
import sys


@functools.cache
def gpu_count() -> int:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
