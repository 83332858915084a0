"""The videos of a run: replayed afterwards, or streamed where the environment has no snapshots."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from roboeval.config.rollout import RolloutConfig
from roboeval.config.suite import Task
from roboeval.engine.environments import leaving_as_found, opened, start_trial
from roboeval.engine.plan import Plan, TaskPlan, Trial
from roboeval.engine.workers.resources import capped
from roboeval.errors import RenderError, RoboevalError, printable
from roboeval.sim.env import Env, Replayable
from roboeval.sim.video import EpisodeVideo, replay, use_quality
from roboeval.store import layout
from roboeval.store.episode import Episode, read_states
from roboeval.user_code import users_code

if TYPE_CHECKING:
    from roboeval.engine.workers.pool import WorkerPool

log = logging.getLogger(__name__)


def is_recorded(episode: Episode, config: RolloutConfig) -> bool:
    """Whether `record` takes this episode. `failures` leaves out only a known success."""
    return not (config.record == "failures" and episode.success)


def gets_videos(episode: Episode, config: RolloutConfig) -> bool:
    """Whether it is recorded, and took a step that a video could show."""
    return bool(episode.num_steps) and is_recorded(episode, config)


class VideoQueue:
    """The episodes of a run whose videos are still to be replayed.

    The workers of `pool` take them as they come. This process takes the rest at the end, unless
    the episodes themselves ran on the workers.

    Args:
        to_run: The trials whose episodes it will be offered.
        to_record: Those whose episodes are already finished, and are queued at once.

    Attributes:
        expected: How many episodes it will have recorded in the end, at most.
    """

    def __init__(
        self,
        plan: Plan,
        folder: Path,
        pool: WorkerPool | None,
        to_run: Sequence[Trial],
        to_record: Sequence[Trial],
    ) -> None:
        self._plan, self._folder, self._pool = plan, folder, pool
        self._waiting: deque[Trial] = deque()
        self._to_come = {trial.number: trial for trial in to_run if self._is_replayed(trial)}
        self._warned = False
        self.expected = len(self._to_come) + len(to_record)
        for trial in to_record:
            self._add(trial)

    def offer(self, episode: Episode) -> None:
        """Queue an episode that has just finished, if it gets videos and they are replayed."""
        self._warn_if_unjudged(episode)
        if trial := self._to_come.pop(episode.index, None):
            if gets_videos(episode, self._plan.config):
                self._add(trial)
            else:
                self.expected -= 1

    def done(self) -> Iterator[Trial]:
        """Those that workers have recorded since the last call. It doesn't wait."""
        if self._pool:
            yield from self._pool.videos_done(wait=False)

    def finish(self) -> Generator[Trial, None, None]:
        """Record all that are left, and yield each when it is done."""
        with closing(Replayer(self._plan.config, self._plan.threads)) as replayer:
            while trial := self._next_for_this_process():
                replayer.record_planned(self._plan, trial, self._folder)
                yield trial
                yield from self.done()
        if self._pool:
            yield from self._pool.videos_done(wait=True)

    def _add(self, trial: Trial) -> None:
        if self._pool:
            self._pool.add_video(trial, self._folder)
        else:
            self._waiting.append(trial)

    def _warn_if_unjudged(self, episode: Episode) -> None:
        unjudged = episode.status == "ok" and episode.success is None
        if unjudged and self._plan.config.record == "failures" and not self._warned:
            self._warned = True
            if any(task.cameras for task in self._plan.tasks):
                log.warning(
                    "%s gives no success signal, so --record failures can't tell which of its "
                    "episodes failed, and records them all.",
                    printable(str(episode.task)),
                )

    def _next_for_this_process(self) -> Trial | None:
        if self._pool:
            return None if self._plan.uses_workers else self._pool.take_video()
        return self._waiting.popleft() if self._waiting else None

    def _is_replayed(self, trial: Trial) -> bool:
        task = self._plan.tasks[trial.task]
        return task.replayable and bool(task.cameras)


class Replayer:
    """Draws finished episodes from their snapshots, in an environment that no policy ever sees.

    Args:
        config: Its `video_*` options.
    """

    def __init__(self, config: RolloutConfig, threads: int) -> None:
        self._config, self._threads = config, threads
        self._loaded: tuple[Task, Env] | None = None
        self._cleanup = ExitStack()

    def env_for(self, task: Task) -> Env:
        """The task's environment, which takes the place of any other task's."""
        if self._loaded is None or self._loaded[0] != task:
            self.close()
            self._cleanup.enter_context(leaving_as_found())
            self._cleanup.enter_context(capped(self._threads))
            self._loaded = task, self._cleanup.enter_context(opened(task))
            use_quality(self._loaded[1], self._config.video_quality)
        return self._loaded[1]

    def record(
        self, task: Task, trial: Trial, run_folder: Path, cameras: Sequence[str], control_hz: float
    ) -> None:
        """Write a video for each camera into the episode's folder."""
        folder = run_folder / layout.episode_name(trial.number)
        if states := read_states(folder):
            env = self.env_for(task)
            with users_code(f"Recording the video of {folder.name}"):
                start_trial(env, trial)  # For whatever a reset sets that a snapshot doesn't hold.
                replay(env, states, _files(folder, cameras), self._config, control_hz)

    def record_planned(self, plan: Plan, trial: Trial, run_folder: Path) -> None:
        """Write the videos that a plan asks for."""
        task = plan.tasks[trial.task]
        self.record(task.task, trial, run_folder, task.cameras, task.spec.control_hz)

    def close(self) -> None:
        self._loaded = None
        self._cleanup.close()


class LiveVideo:
    """Streams an episode as it runs, where it can't be replayed.

    A failure is kept for later, so that the episode's result is saved first. A video that is
    closed without being finished is discarded.
    """

    def __init__(self, env: Env, folder: Path, task: TaskPlan, config: RolloutConfig) -> None:
        self._video = None
        if task.cameras and not isinstance(env, Replayable):
            files = _files(folder, task.cameras)
            self._video = EpisodeVideo(env, files, config, task.spec.control_hz)
        self._steps = 0
        self._failure: BaseException | None = None

    def after_step(self) -> None:
        self._steps += 1
        if self._video and self._steps % self._video.timeline.stride == 0:
            self._attempt(self._video.add_frame)

    def finish(self) -> None:
        """Complete the videos, or raise what went wrong with them."""
        if self._video:
            if self._steps % self._video.timeline.stride:
                self._attempt(self._video.add_frame)
            self._attempt(self._video.finish)
        if isinstance(self._failure, RoboevalError):
            raise self._failure
        if self._failure:
            raise RenderError(f"Recording the video failed: {self._failure!r}") from self._failure

    def close(self) -> None:
        if self._video:
            self._video.close()

    def _attempt(self, action: Callable[[], None]) -> None:
        if self._failure is None:
            try:
                action()
            except (Exception, SystemExit) as error:
                self._failure = error


def _files(folder: Path, cameras: Sequence[str]) -> dict[str, Path]:
    return {camera: folder / layout.video_name(camera) for camera in cameras}
