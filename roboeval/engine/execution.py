"""Getting a run's episodes and videos done: in this process, by workers, or both."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from roboeval.engine.jobs import Job, Plan
from roboeval.engine.lanes import Lane
from roboeval.engine.pool import Pool
from roboeval.engine.progress import Progress
from roboeval.engine.repeatability import check_repeatable, openings
from roboeval.engine.rig import Rig
from roboeval.engine.worker import Worker
from roboeval.errors import RoboevalError
from roboeval.store.episode import Episode
from roboeval.store.manifest import Provenance

_BATCHES_IN_A_JOB = 8


class Execution:
    """One go at the episodes that a run lacks, and the videos."""

    def __init__(self, plan: Plan, lanes: Sequence[Lane]) -> None:
        self._plan, self._replayed = plan, plan.replayable and bool(plan.config.filmed)
        self._pool = Pool(plan, lanes, self._episode_done, self._video_done)
        self._lanes = len(lanes)
        self.wall_time: dict[str, float] = {}
        self.warnings: list[str] = []
        self._done: list[Episode] = []

    @property
    def workers_provenance(self) -> Provenance | None:
        return self._pool.provenance

    def run(self, rig: Rig | None, indices: Sequence[int], unfilmed: Sequence[int]) -> None:
        """With a `rig` the episodes run in this process, and the lanes only film."""
        videos = len(indices) + len(unfilmed) if self._replayed else 0
        self._pool.queues["video"].extend(Job("video", (index,)) for index in unfilmed)
        with closing(Progress(len(indices), videos)) as self._progress:
            with self._timing("episodes"):
                self._run_episodes(rig, indices)
                self._check_repeatable(rig)
            with self._timing("video"):
                self._finish_videos(help_here=rig is not None)
        if self._pool.video_failure:
            raise self._pool.video_failure

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.wall_time[stage] = time.perf_counter() - started

    def _run_episodes(self, rig: Rig | None, indices: Sequence[int]) -> None:
        if rig:
            rig.run(self._plan.folder, indices, self._own_episode_done)
        else:
            self._pool.queues["episodes"].extend(self._episode_jobs(indices))
        while self._pool.unfinished("episodes"):
            self._pool.turn(block=True)

    def _check_repeatable(self, rig: Rig | None) -> None:
        recorded = openings(self._plan.folder, sorted(self._done, key=lambda each: each.index))
        if recorded and rig:
            self.warnings += check_repeatable(rig.env, recorded)
        elif recorded:
            self._pool.queues["check"].append(Job("check", (), openings=recorded))
            while self._pool.unfinished("check"):
                self._pool.turn(block=True)
            self.warnings += self._pool.warnings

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
        self._done.append(episode)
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
