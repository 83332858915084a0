"""Handing a run's jobs to lanes, and dealing with those that hang or die."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

from roboeval.engine.jobs import Job, Kind, Plan
from roboeval.engine.lanes import Lane, LostWorkerError
from roboeval.engine.trace import Trace
from roboeval.errors import EnvError, RenderError, RoboevalError, TimedOutError, first_line
from roboeval.store import layout
from roboeval.store.episode import Episode
from roboeval.store.files import read_record
from roboeval.store.manifest import Provenance

_MOST_FAILED_LOADS = 3
_LONGEST_WAIT_S = 1.0
"""Windows delivers Ctrl-C only between waits."""


@dataclass
class _Slot:
    lane: Lane
    loaded: set[Kind] = field(default_factory=set)
    future: Future[Any] | None = None
    kind: Kind = "episodes"
    job: Job | None = None
    """None while the lane is loading for that kind of job."""
    deadline: float = math.inf
    failed_loads: int = 0


class Pool:
    """Episodes go before videos. A lane takes a job only once it has loaded, so the timeout
    covers just the episode, and a worker that never comes up holds nothing back."""

    def __init__(
        self,
        plan: Plan,
        lanes: Sequence[Lane],
        on_episode: Callable[[Episode], None],
        on_video: Callable[[int], None],
    ) -> None:
        self._plan, self._slots = plan, [_Slot(lane) for lane in lanes]
        self._on_episode, self._on_video = on_episode, on_video
        self.queues: dict[Kind, deque[Job]] = {
            "episodes": deque(),
            "check": deque(),
            "video": deque(),
        }
        self.warnings: list[str] = []
        self.provenance: Provenance | None = None
        """A worker's."""
        self.video_failure: RoboevalError | None = None
        """The episodes go on without their videos."""

    def unfinished(self, kind: Kind) -> bool:
        running = [slot.job.kind for slot in self._slots if slot.future and slot.job]
        return bool(self.queues[kind]) or kind in running

    def turn(self, *, block: bool) -> None:
        """Give work to the idle lanes, and collect from those that are done."""
        self._assign()
        busy = [slot for slot in self._slots if slot.future]
        if block and busy:
            patience = min(_LONGEST_WAIT_S, *(slot.deadline - time.monotonic() for slot in busy))
            wait([slot.future for slot in busy if slot.future], max(patience, 0), FIRST_COMPLETED)
        for slot in busy:
            if slot.future and slot.future.done():
                self._collect(slot, slot.future)
            elif time.monotonic() > slot.deadline:
                limit = self._plan.config.episode_timeout
                self._replace(slot, TimedOutError(f"It took more than {limit:g} s."), attempts=1)
        self._assign()

    def fail_videos(self, error: RoboevalError) -> None:
        self.video_failure = self.video_failure or error
        self.queues["video"].clear()

    def _assign(self) -> None:
        for slot in self._slots:
            kind = next((kind for kind, queue in self.queues.items() if queue), None)
            if slot.future or kind is None:
                continue
            slot.kind, slot.job, slot.deadline = kind, None, math.inf
            if kind not in slot.loaded:
                slot.future = slot.lane.load(self._plan, kind)
                continue
            slot.job = self.queues[kind].popleft()
            slot.future = slot.lane.do(self._plan, slot.job)
            if kind != "video" and self._plan.config.episode_timeout:
                slot.deadline = time.monotonic() + self._plan.config.episode_timeout

    def _collect(self, slot: _Slot, future: Future[Any]) -> None:
        slot.future = None
        try:
            result = slot.lane.result(self._plan, future)
        except LostWorkerError as error:
            self._replace(slot, EnvError(f"Its worker died ({error})."), slot.lane.attempts)
        except Exception as error:
            if slot.kind == "video":
                self.fail_videos(RenderError(first_line(error)))
            elif isinstance(error, RoboevalError):
                raise
            else:
                raise EnvError(f"A worker failed: {error!r}") from error
        else:
            self._accept(slot, result)

    def _accept(self, slot: _Slot, result: Any) -> None:
        if slot.job is None:
            slot.loaded.add(slot.kind)
            slot.failed_loads, self.provenance = 0, self.provenance or result
        elif slot.kind == "video":
            self._on_video(slot.job.indices[0])
        elif slot.kind == "check":
            self.warnings += result
        else:
            for episode in result:
                self._on_episode(episode)

    def _replace(self, slot: _Slot, failure: RoboevalError, attempts: int) -> None:
        job, slot.future = slot.job, None
        slot.lane.kill()
        slot.loaded.clear()
        if job is None:
            slot.failed_loads += 1
            if slot.failed_loads == _MOST_FAILED_LOADS:
                raise EnvError(f"Workers keep dying as they load. {failure} Try fewer --workers.")
        elif job.kind == "episodes":
            for index in job.indices:
                self._salvage(index, job, failure, attempts)
        elif job.kind == "check":
            self.warnings.append(f"Whether episodes repeat couldn't be checked. {failure}")
        elif job.attempt < attempts:
            self.queues["video"].append(Job("video", job.indices, job.attempt + 1))
        else:
            self.fail_videos(RenderError(f"Filming episode {job.indices[0]} failed. {failure}"))

    def _salvage(self, index: int, job: Job, failure: RoboevalError, attempts: int) -> None:
        plan = self._plan
        record = plan.folder / layout.episode_name(index) / layout.EPISODE
        if record.is_file():
            self._on_episode(read_record(Episode, record))
        elif len(job.indices) > 1:  # Alone, the one that is to blame takes no others with it.
            self.queues["episodes"].append(Job("episodes", (index,)))
        elif job.attempt < attempts:
            self.queues["episodes"].append(Job("episodes", (index,), job.attempt + 1))
        else:
            folder = layout.fresh_episode_folder(plan.folder, index)
            empty = Trace(index, plan.config, plan.gives_success)
            self._on_episode(empty.save(folder, plan.env, failure))
