"""Getting a run's episodes and videos done: in this process, by workers, or both."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Self

from roboeval.config.rollout import RolloutConfig
from roboeval.engine import threads
from roboeval.engine.jobs import Job, Plan
from roboeval.engine.lanes import Lane, LocalLane
from roboeval.engine.pool import Pool
from roboeval.engine.progress import Progress
from roboeval.engine.rig import Rig
from roboeval.engine.worker import Worker
from roboeval.errors import RoboevalError
from roboeval.store.episode import Episode
from roboeval.store.manifest import Provenance

_MOST_VIDEO_WORKERS = 8
_PIXELS_WORTH_A_PROCESS = 2e8
_BATCHES_IN_A_JOB = 8


class Crew:
    """The worker processes, which can serve one run after another."""

    def __init__(self) -> None:
        self._lanes: list[Lane] = []
        self._kind: object = None
        self._held = ExitStack()

    def cores(self, config: RolloutConfig) -> int:
        if not config.ray:
            return threads.usable_cores()
        from roboeval.engine import ray_lanes

        return ray_lanes.connect(config, self._held)

    def lanes(self, config: RolloutConfig, count: int) -> Sequence[Lane]:
        if self._kind != (kind := (config.threads, config.ray, config.gpus_per_worker)):
            self.dismiss()
            self._kind = kind
        for number in range(len(self._lanes), count):
            if config.ray:
                from roboeval.engine.ray_lanes import RayLane

                self._lanes.append(RayLane(self._lanes[0] if self._lanes else None))
            else:
                self._lanes.append(LocalLane(number))
        return self._lanes[:count]

    def dismiss(self) -> None:
        with ExitStack() as ending:
            while self._lanes:
                ending.callback(self._lanes.pop().kill)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            self.dismiss()


def needs_workers(config: RolloutConfig) -> bool:
    return bool(config.workers != 1 or config.episode_timeout or config.ray)


def video_workers(config: RolloutConfig, episodes: int, live: bool) -> int:
    """Processes that film beside a control loop in this one, on the cores that it leaves."""
    pixels = math.prod(config.video_size) * (config.max_steps or 0) * episodes * len(config.filmed)
    if live or needs_workers(config) or pixels < _PIXELS_WORTH_A_PROCESS:
        return 0
    spare = threads.usable_cores() // (config.threads or 1) - 1
    return max(min(spare, episodes - 1, _MOST_VIDEO_WORKERS), 0)


class Execution:
    """One go at the episodes that a run lacks, and the videos."""

    def __init__(self, plan: Plan, lanes: Sequence[Lane], replayed: bool) -> None:
        self._plan, self._replayed = plan, replayed and bool(plan.config.filmed)
        self._pool = Pool(plan, lanes, self._episode_done, self._video_done)
        self._lanes = len(lanes)
        self.wall_time: dict[str, float] = {}

    @property
    def workers_provenance(self) -> Provenance | None:
        return self._pool.provenance

    def run(self, rig: Rig | None, indices: Sequence[int], unfilmed: Sequence[int]) -> None:
        """With a `rig` the episodes run in this process, and the lanes only film."""
        pool, videos = self._pool, (len(indices) + len(unfilmed)) * self._replayed
        with closing(Progress(len(indices), videos)) as self._progress:
            pool.queues["video"].extend(Job("video", (index,)) for index in unfilmed)
            started = time.perf_counter()
            try:
                if rig:
                    rig.run(self._plan.folder, indices, self._own_episode_done)
                else:
                    pool.queues["episodes"].extend(self._episode_jobs(indices))
                while pool.unfinished("episodes"):
                    pool.turn(block=True)
                self.wall_time["episodes"], started = (
                    time.perf_counter() - started,
                    time.perf_counter(),
                )
                self._finish_videos(help_here=rig is not None)
            finally:
                last = "video" if "episodes" in self.wall_time else "episodes"
                self.wall_time[last] = time.perf_counter() - started
        if pool.video_failure:
            raise pool.video_failure

    def _episode_jobs(self, indices: Sequence[int]) -> list[Job]:
        batch_size, share = self._plan.config.batch_size, math.ceil(len(indices) / self._lanes)
        size = max(min(_BATCHES_IN_A_JOB * batch_size, share), 1) if batch_size > 1 else 1
        return [
            Job("episodes", tuple(indices[at : at + size])) for at in range(0, len(indices), size)
        ]

    def _own_episode_done(self, episode: Episode) -> None:
        self._episode_done(episode)
        self._pool.turn(block=False)

    def _episode_done(self, episode: Episode) -> None:
        self._progress.episode_done(episode)
        if self._replayed and episode.num_steps and not self._pool.video_failure:
            self._pool.queues["video"].append(Job("video", (episode.index,)))

    def _video_done(self, index: int) -> None:
        self._progress.video_done(index)

    def _finish_videos(self, help_here: bool) -> None:
        pool = self._pool
        with closing(Worker()) as here:
            while pool.unfinished("video"):
                if help_here and pool.queues["video"]:
                    job = pool.queues["video"].pop()
                    pool.turn(block=False)
                    try:
                        here.do(self._plan, job)
                        self._video_done(job.indices[0])
                    except RoboevalError as error:
                        pool.fail_videos(error)
                    pool.turn(block=False)
                else:
                    pool.turn(block=True)
