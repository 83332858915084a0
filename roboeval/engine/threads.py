"""Capping the threads of the libraries that aren't back ends."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_MOST_BY_DEFAULT = 8
_RENDERER_THREADS = "LP_NUM_THREADS"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> int:
    """Half the cores, with or without video: torch's rounding depends on its thread count."""
    return min(max(usable_cores() // 2, 1), _MOST_BY_DEFAULT)


@contextmanager
def capped_renderer(threads: int) -> Iterator[int]:
    """llvmpipe reads its cap when a process first opens OpenGL. A cap of the user's own stands."""
    with ExitStack() as stack:
        if _RENDERER_THREADS not in os.environ:
            # At 0 it draws in the calling thread, which is cheaper than handing over to one other.
            os.environ[_RENDERER_THREADS] = str(threads if threads > 1 else 0)
            stack.callback(os.environ.pop, _RENDERER_THREADS)
        cap = os.environ[_RENDERER_THREADS]
        yield max(int(cap), 1) if cap.isdigit() else threads


@contextmanager
def capped_opencv(threads: int) -> Iterator[int]:
    import cv2

    before = cv2.getNumThreads()
    cv2.setNumThreads(threads)
    try:
        yield cv2.getNumThreads()
    finally:
        cv2.setNumThreads(before)
