"""Handing a run's jobs to workers, and dealing with those that hang or die."""

from __future__ import annotations

import dataclasses
import math
import time
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from roboeval.config.rollout import RolloutConfig
from roboeval.engine.plan import Plan, Trial
from roboeval.engine.recorder import Recorder
from roboeval.engine.repeatability import Opening
from roboeval.engine.workers.jobs import Job, Kind, LostWorkerError, Worker
from roboeval.engine.workers.resources import usable_cores
from roboeval.errors import EnvError, RenderError, RoboevalError, TimedOutError, first_line
from roboeval.store import layout
from roboeval.store.episode import Episode
from roboeval.store.files import read_record
from roboeval.store.manifest import Provenance

_BATCHES_IN_A_JOB = 8
_MOST_FAILED_LOADS = 3
_LONGEST_WAIT_S = 1.0
"""Windows delivers Ctrl-C only between waits."""


class Workers:
    """The worker processes of a command. They start when first needed, and serve run after run."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._started_for: object = None
        self._cluster = ExitStack()
        self._on_cluster: WorkerPool | None = None

    def cores(self, config: RolloutConfig) -> int:
        """How many cores a run may use: this machine's, or those of its Ray cluster."""
        if not config.ray:
            return usable_cores()
        from roboeval.engine.workers.ray import connect

        return connect(config, self._cluster)

    def pool(self, plan: Plan, count: int) -> WorkerPool:
        """A pool of `count` workers for one run."""
        config = plan.config
        if self._started_for != (needs := (plan.threads, config.ray, config.gpus_per_worker)):
            self.end()
            self._started_for = needs
        for number in range(len(self._workers), count):
            if config.ray:
                from roboeval.engine.workers.ray import RayWorker

                self._workers.append(RayWorker(self._workers[0] if self._workers else None))
            else:
                from roboeval.engine.workers.local import LocalWorker

                self._workers.append(LocalWorker(number, plan.threads))
        pool = WorkerPool(plan, self._workers[:count])
        self._on_cluster = pool if config.ray else None
        return pool

    @property
    def node_provenance(self) -> Provenance | None:
        """The machine that ran the last pool's episodes, if that was a node of a cluster."""
        return self._on_cluster.provenance if self._on_cluster else None

    def end(self) -> None:
        """Kill every worker."""
        with ExitStack() as ending:
            while self._workers:
                ending.callback(self._workers.pop().kill)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._cluster:
            self.end()


@dataclass
class _Slot:
    """A worker, and what it is doing. While it loads, it has a `future` but no `job`."""

    worker: Worker
    loaded: dict[Kind, int] = field(default_factory=dict)
    """The task that it is ready for, or loading, for each kind of job."""
    future: futures.Future[Any] | None = None
    kind: Kind = "episodes"
    job: Job | None = None
    deadline: float = math.inf
    failed_loads: int = 0


class WorkerPool:
    """The jobs of one run, and the workers that do them.

    Episodes go before videos. A worker takes a job only once it has loaded for it, so a timeout
    covers just the episode, and a worker that never comes up holds nothing back. It stays with
    one task while that has jobs left.

    Attributes:
        provenance: What the first worker to load a model said of itself.
    """

    def __init__(self, plan: Plan, workers: Sequence[Worker]) -> None:
        self._plan, self._slots = plan, [_Slot(worker) for worker in workers]
        self._queues: dict[Kind, dict[int, deque[Job]]] = {"episodes": {}, "check": {}, "video": {}}
        self._episodes: deque[Episode] = deque()
        self._videos: deque[Trial] = deque()
        self._warnings: list[str] = []
        self._video_failure: RoboevalError | None = None
        self.provenance: Provenance | None = None

    def run(self, trials: Sequence[Trial], folder: Path) -> Generator[Episode, None, None]:
        """Run the trials, and yield each episode once it is saved in the run's `folder`."""
        batch_size, share = self._plan.config.batch_size, math.ceil(len(trials) / len(self._slots))
        size = max(min(_BATCHES_IN_A_JOB * batch_size, share), 1) if batch_size > 1 else 1
        for at in range(0, len(trials), size):
            self._add(Job("episodes", tuple(trials[at : at + size]), folder))
        while self._episodes or self._unfinished("episodes"):
            if self._episodes:
                yield self._episodes.popleft()
            else:
                self._turn(wait=True)

    def check_repeatable(self, recorded: Sequence[Opening]) -> list[str]:
        """Have a worker step through the start of finished episodes, and return any warnings."""
        self._warnings = []
        self._add(Job("check", (recorded[0].trial,), openings=recorded))
        while self._unfinished("check"):
            self._turn(wait=True)
        return self._warnings

    def add_video(self, trial: Trial, folder: Path) -> None:
        """Queue a finished episode for replay. After one video has failed, no more are tried."""
        if self._video_failure is None:
            self._add(Job("video", (trial,), folder))

    def take_video(self) -> Trial | None:
        """Withdraw a video that no worker has begun, for the caller to record."""
        waiting = self._queues["video"]
        return self._pop("video", next(reversed(waiting))).trials[0] if waiting else None

    def videos_done(self, *, wait: bool) -> Iterator[Trial]:
        """The videos finished since the last call. With `wait`, all, and then any failure."""
        self._turn(wait=False)
        while self._videos or (wait and self._unfinished("video")):
            if self._videos:
                yield self._videos.popleft()
            else:
                self._turn(wait=True)
        if wait and self._video_failure:
            raise self._video_failure

    def _add(self, job: Job) -> None:
        self._queues[job.kind].setdefault(job.task, deque()).append(job)

    def _pop(self, kind: Kind, task: int) -> Job:
        job = self._queues[kind][task].popleft()
        if not self._queues[kind][task]:
            del self._queues[kind][task]
        return job

    def _unfinished(self, kind: Kind) -> bool:
        running = [slot.job.kind for slot in self._slots if slot.future and slot.job]
        return bool(self._queues[kind]) or kind in running

    def _turn(self, *, wait: bool) -> None:
        """Give work to the idle workers, and collect from those that are done."""
        self._assign()
        busy = {slot.future: slot for slot in self._slots if slot.future}
        if wait and busy:
            soonest = min(slot.deadline for slot in busy.values()) - time.monotonic()
            futures.wait(busy, max(min(soonest, _LONGEST_WAIT_S), 0), futures.FIRST_COMPLETED)
        for future, slot in busy.items():
            if future.done():
                self._collect(slot, future)
            elif time.monotonic() > slot.deadline:
                limit = self._plan.config.episode_timeout
                self._replace(slot, TimedOutError(f"It took more than {limit:g} s."), attempts=1)
        self._assign()

    def _assign(self) -> None:
        for slot in self._slots:
            kind = next((kind for kind, waiting in self._queues.items() if waiting), None)
            if slot.future or kind is None:
                continue
            slot.kind, slot.job, slot.deadline = kind, None, math.inf
            if slot.loaded.get(kind) not in self._queues[kind]:
                slot.loaded[kind] = self._least_served(kind)
                slot.future = slot.worker.load(self._plan, kind, slot.loaded[kind])
                continue
            slot.job = self._pop(kind, slot.loaded[kind])
            slot.future = slot.worker.do(slot.job)
            if kind != "video" and self._plan.config.episode_timeout:
                slot.deadline = time.monotonic() + self._plan.config.episode_timeout

    def _least_served(self, kind: Kind) -> int:
        """The first task that no worker has, or else the one with most jobs for each worker."""
        waiting = self._queues[kind]
        workers = Counter(slot.loaded.get(kind) for slot in self._slots)
        return max(waiting, key=lambda t: len(waiting[t]) / workers[t] if workers[t] else math.inf)

    def _collect(self, slot: _Slot, future: futures.Future[Any]) -> None:
        slot.future = None
        try:
            result = slot.worker.result(future)
        except LostWorkerError as error:
            self._replace(slot, EnvError(f"Its worker died ({error})."), slot.worker.attempts)
        except Exception as error:
            if slot.kind == "video":
                self._fail_videos(RenderError(first_line(error)))
            elif isinstance(error, RoboevalError):
                raise
            else:
                raise EnvError(f"A worker failed: {error!r}") from error
        else:
            if slot.job is None:
                slot.failed_loads, self.provenance = 0, self.provenance or result
            elif slot.kind == "video":
                self._videos += slot.job.trials
            elif slot.kind == "check":
                self._warnings += result
            else:
                self._episodes += result

    def _fail_videos(self, error: RoboevalError) -> None:
        """The episodes go on without their videos, and the error is raised at the end."""
        self._video_failure = self._video_failure or error
        self._queues["video"].clear()

    def _replace(self, slot: _Slot, failure: RoboevalError, attempts: int) -> None:
        job, slot.future = slot.job, None
        slot.worker.kill()
        slot.loaded.clear()
        if job is None:
            slot.failed_loads += 1
            if slot.failed_loads == _MOST_FAILED_LOADS:
                raise EnvError(f"Workers keep dying as they load. {failure} Try fewer --workers.")
        elif job.kind == "episodes":
            for trial in job.trials:
                self._salvage(trial, job, failure, attempts)
        elif job.kind == "check":
            self._warnings.append(f"Whether episodes repeat couldn't be checked. {failure}")
        elif job.attempt < attempts:
            self._add(dataclasses.replace(job, attempt=job.attempt + 1))
        else:
            index = job.trials[0].number
            self._fail_videos(RenderError(f"The video of episode {index} failed. {failure}"))

    def _salvage(self, trial: Trial, job: Job, failure: RoboevalError, attempts: int) -> None:
        record = job.folder / layout.episode_name(trial.number) / layout.EPISODE
        if record.is_file():
            self._episodes.append(read_record(Episode, record))
        elif len(job.trials) > 1:  # Alone, the one that is to blame takes no others with it.
            self._add(Job("episodes", (trial,), job.folder))
        elif job.attempt < attempts:
            self._add(dataclasses.replace(job, attempt=job.attempt + 1))
        else:
            folder = layout.fresh_episode_folder(job.folder, trial.number)
            self._episodes.append(Recorder(self._plan, trial).save(folder, failure))
