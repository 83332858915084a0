"""How many workers and threads a run gets, and holding libraries to that number."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import loky

from roboeval.config.rollout import RolloutConfig
from roboeval.engine.plan import Plan

_MOST_THREADS = 8
_MOST_WORKERS = 32
_MOST_VIDEO_WORKERS = 8
_PIXELS_WORTH_A_PROCESS = 2e8
_RENDERER_THREADS = "LP_NUM_THREADS"
_OTHER_CAPS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


class Counts(NamedTuple):
    """The processes that run episodes, and the threads of each."""

    workers: int
    threads: int


def usable_cores() -> int:
    """This machine's cores, within the process's affinity and a container's quota."""
    return int(loky.cpu_count())


def counts_for(config: RolloutConfig, cores: int, episodes: int) -> Counts:
    """The workers and threads for a run of `episodes` in all.

    A lone worker takes half the cores, with videos or without: torch's rounding depends on threads.
    """
    workers = config.workers or ("auto" if config.ray else 1)
    if workers == "auto":
        threads = config.threads or 1
        most = cores if config.ray else _MOST_WORKERS
        return Counts(max(min(cores // threads, episodes, most), 1), threads)
    return Counts(workers, config.threads or min(max(cores // max(workers, 2), 1), _MOST_THREADS))


def video_workers(plan: Plan) -> int:
    """The processes that replay videos beside a control loop in this one, on the spare cores."""
    episodes = plan.config.episodes
    frames = episodes * sum(t.max_steps * len(t.cameras) for t in plan.tasks if t.replayable)
    worth_it = frames * math.prod(plan.config.video_size) >= _PIXELS_WORTH_A_PROCESS
    if plan.uses_workers or plan.request.is_live or not worth_it:
        return 0
    spare = usable_cores() // plan.threads - 1
    return max(min(spare, episodes * len(plan.tasks) - 1, _MOST_VIDEO_WORKERS), 0)


def thread_caps(threads: int) -> dict[str, str]:
    """The environment variables that cap a new process. A renderer cap of the user's stands."""
    # At 0 llvmpipe draws in the calling thread, which is cheaper than handing over to one other.
    renderer = os.environ.get(_RENDERER_THREADS, str(threads if threads > 1 else 0))
    return dict.fromkeys(_OTHER_CAPS, str(threads)) | {_RENDERER_THREADS: renderer}


def library_threads(threads: int) -> dict[str, int]:
    """How many threads llvmpipe and OpenCV really get under a cap."""
    renderer = thread_caps(threads)[_RENDERER_THREADS]
    return {"llvmpipe": max(int(renderer), 1) if renderer.isdigit() else threads, "opencv": threads}


@contextmanager
def capped(threads: int) -> Iterator[None]:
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
        yield
