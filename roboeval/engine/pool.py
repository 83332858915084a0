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
    task: Job | Kind = "episodes"
    """A job, or the kind of job that the lane is loading for."""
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
        self.queues: dict[Kind, deque[Job]] = {"episodes": deque(), "video": deque()}
        self.provenance: Provenance | None = None
        """A worker's."""
        self.video_failure: RoboevalError | None = None
        """The episodes go on without their videos."""

    def unfinished(self, kind: Kind) -> bool:
        running = (slot.task for slot in self._slots if slot.future)
        return bool(self.queues[kind]) or any(
            isinstance(t, Job) and t.kind == kind for t in running
        )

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
            slot.deadline = math.inf
            if kind not in slot.loaded:
                slot.task, slot.future = kind, slot.lane.load(self._plan, kind)
                continue
            slot.task = job = self.queues[kind].popleft()
            slot.future = slot.lane.do(self._plan, job)
            if kind == "episodes" and self._plan.config.episode_timeout:
                slot.deadline = time.monotonic() + self._plan.config.episode_timeout

    def _collect(self, slot: _Slot, future: Future[Any]) -> None:
        task, slot.future = slot.task, None
        try:
            result = slot.lane.result(self._plan, future)
        except LostWorkerError as error:
            self._replace(slot, EnvError(f"Its worker died ({error})."), slot.lane.attempts)
        except Exception as error:
            if (task.kind if isinstance(task, Job) else task) == "video":
                self.fail_videos(RenderError(first_line(error)))
            elif isinstance(error, RoboevalError):
                raise
            else:
                raise EnvError(f"A worker failed: {error!r}") from error
        else:
            if not isinstance(task, Job):
                slot.loaded.add(task)
                slot.failed_loads, self.provenance = 0, self.provenance or result
            elif task.kind == "video":
                self._on_video(task.indices[0])
            else:
                for episode in result:
                    self._on_episode(episode)

    def _replace(self, slot: _Slot, failure: RoboevalError, attempts: int) -> None:
        task, slot.future = slot.task, None
        slot.lane.kill()
        slot.loaded.clear()
        if not isinstance(task, Job):
            slot.failed_loads += 1
            if slot.failed_loads == _MOST_FAILED_LOADS:
                raise EnvError(f"Workers keep dying as they load. {failure} Try fewer --workers.")
        elif task.kind == "episodes":
            for index in task.indices:
                self._salvage(index, task, failure, attempts)
        elif task.attempt < attempts:
            self.queues["video"].append(Job("video", task.indices, task.attempt + 1))
        else:
            self.fail_videos(RenderError(f"Filming episode {task.indices[0]} failed. {failure}"))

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
            self._on_episode(
                Trace(index, plan.config, plan.gives_success).save(folder, plan.env, failure)
            )
