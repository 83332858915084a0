"""How many workers and threads to use, and capping the libraries that aren't back ends."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import loky

from roboeval.config.rollout import RolloutConfig

_MOST_THREADS = 8
_MOST_WORKERS = 32
_RENDERER_THREADS = "LP_NUM_THREADS"
_OTHER_CAPS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def usable_cores() -> int:
    """Within the process's affinity, and a container's quota."""
    return int(loky.cpu_count())


def with_counts(config: RolloutConfig, cores: int) -> RolloutConfig:
    """A lone worker takes half the cores, filming or not: torch's rounding depends on threads."""
    workers = config.workers or ("auto" if config.ray else 1)
    if workers == "auto":
        threads = config.threads or 1
        most = cores if config.ray else _MOST_WORKERS
        workers = max(min(cores // threads, config.episodes, most), 1)
    else:
        threads = config.threads or min(max(cores // max(workers, 2), 1), _MOST_THREADS)
    return config.model_copy(update={"workers": workers, "threads": threads})


def thread_caps(threads: int) -> dict[str, str]:
    """Environment variables. A renderer cap of the user's own stands."""
    # At 0 llvmpipe draws in the calling thread, which is cheaper than handing over to one other.
    renderer = os.environ.get(_RENDERER_THREADS, str(threads if threads > 1 else 0))
    return dict.fromkeys(_OTHER_CAPS, str(threads)) | {_RENDERER_THREADS: renderer}


@contextmanager
def capped(threads: int) -> Iterator[dict[str, int]]:
    """Cap llvmpipe and OpenCV in this process. Each reads its variable when it is first used."""
    caps = thread_caps(threads)
    with ExitStack() as undo:
        for name in (_RENDERER_THREADS, "OPENCV_FOR_THREADS_NUM"):
            if name not in os.environ:
                os.environ[name] = caps[name]
                undo.callback(os.environ.pop, name)
        if cv2 := sys.modules.get("cv2"):
            undo.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(threads)
        renderer = caps[_RENDERER_THREADS]
        yield {
            "llvmpipe": max(int(renderer), 1) if renderer.isdigit() else threads,
            "opencv": threads,
        }
