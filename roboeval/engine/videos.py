"""The videos of a run: replayed afterwards, or streamed where the environment has no snapshots."""

from __future__ import annotations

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
from roboeval.errors import RenderError, RoboevalError
from roboeval.sim.env import Env, Replayable
from roboeval.sim.video import EpisodeVideo, replay, use_quality
from roboeval.store import layout
from roboeval.store.episode import STEP_KEYS, read_trajectory
from roboeval.user_code import users_code

if TYPE_CHECKING:
    from roboeval.engine.workers.pool import WorkerPool


class VideoQueue:
    """The episodes of a run whose videos are still to be replayed.

    The workers of `pool` take them as they come. This process takes the rest at the end, unless
    the episodes themselves ran on the workers.
    """

    def __init__(self, plan: Plan, folder: Path, pool: WorkerPool | None) -> None:
        self._plan, self._folder, self._pool = plan, folder, pool
        self._waiting: deque[Trial] = deque()
        self._count = 0

    def add(self, trials: Sequence[Trial]) -> None:
        """Queue the finished episodes of these trials, if their videos are made by replay."""
        for trial in filter(self._is_replayed, trials):
            self._count += 1
            if self._pool:
                self._pool.add_video(trial, self._folder)
            else:
                self._waiting.append(trial)

    def count_with(self, trials: Sequence[Trial]) -> int:
        """How many it will have been given, once these trials have run too."""
        return self._count + sum(map(self._is_replayed, trials))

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
        trajectory = read_trajectory(folder)
        states = {key: rows for key, rows in trajectory.items() if key not in STEP_KEYS}
        if len(trajectory["reward"]) and states:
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

    A failure is kept for later, so that the episode's result is saved first.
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
        if self._video and self._steps % self._video.stride == 0:
            self._attempt(self._video.add_frame)

    def finish(self) -> None:
        if self._video and self._steps:
            if self._steps % self._video.stride:
                self._attempt(self._video.add_frame)
            self._attempt(self._video.finish)

    def raise_any_failure(self) -> None:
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
