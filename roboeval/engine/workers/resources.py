"""How many workers and threads a run gets, and holding libraries to that number."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import loky

from roboeval.config.rollout import RolloutConfig
from roboeval.cuda import gpu_count
from roboeval.engine.plan import Counts, Plan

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


def usable_cores() -> int:
    """This machine's cores, within the process's affinity and a container's quota."""
    return int(loky.cpu_count())


def counts_for(config: RolloutConfig, cores: int, episodes: int) -> Counts:
    """The processes and threads for a run of `episodes` in all, before its model is known."""
    asked = config.workers or ("auto" if config.ray or config.model_copies else 1)
    most = cores if config.ray else _MOST_WORKERS
    if (copies := config.model_copies) and _shares(config, asked):
        threads = config.threads or (1 if config.ray else _threads_each(cores, copies))
        free = cores - copies * threads if config.ray else cores
        workers = max(min(free, episodes, most), 1) if asked == "auto" else asked
        simulator_threads = 1 if config.ray else min(threads, max(cores // workers, 1))
        return Counts(workers, threads, min(copies, workers), simulator_threads, in_workers=True)
    if asked == "auto":
        threads = config.threads or 1
        workers = max(min(cores // threads, episodes, most), 1)
    else:
        workers, threads = asked, config.threads or _threads_each(cores, asked)
    gpus = _gpus_for(config) if workers > 1 and not config.model_copies else 0
    in_workers = bool(workers > 1 or config.episode_timeout or config.ray)
    return Counts(workers, threads, gpus if gpus < workers else 0, threads, in_workers)


def without_default_sharing(counts: Counts, config: RolloutConfig, on_gpu: bool) -> Counts:
    """The counts for a model that turned out to be on the CPU, or to keep state."""
    if on_gpu and config.workers == "auto":  # One for each core would not fit on the GPU.
        counts = counts._replace(workers=counts.copies)
    return counts._replace(copies=0)


def _shares(config: RolloutConfig, workers: int | str) -> bool:
    """With a copy for each, a worker can just as well hold its own."""
    enough = isinstance(workers, int) and (config.model_copies or 0) >= workers
    return not enough or bool(config.ray or (config.episode_timeout and config.batch_size > 1))


def _threads_each(cores: int, processes: int) -> int:
    """A lone one takes half the cores, with videos or without: torch's rounding depends on it."""
    return min(max(cores // max(processes, 2), 1), _MOST_THREADS)


def _gpus_for(config: RolloutConfig) -> int:
    if config.ray or not config.device.startswith(("auto", "cuda")):
        return 0
    return min(gpu_count(), 1) if ":" in config.device else gpu_count()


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
def giving_way() -> Iterator[None]:
    """On Linux, don't take a core from a running process on waking, such as from a shared model."""
    with ExitStack() as undo:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # Some sandboxes have no such call.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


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
