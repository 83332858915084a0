"""The videos of a run: replayed afterwards, or streamed where the environment has no snapshots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from roboeval.config.rollout import RolloutConfig
from roboeval.engine.process import leaving_as_found, opened_env
from roboeval.errors import RenderError, RoboevalError
from roboeval.sim.env import Env, Replayable
from roboeval.sim.mujoco.simulation import reset_env
from roboeval.sim.video import Film, ffmpeg_path, replay, use_quality
from roboeval.store import layout
from roboeval.store.episode import STEP_KEYS, read_trajectory
from roboeval.user_code import users_code


def check_filming(env: Env, config: RolloutConfig) -> None:
    """Fail now, not after the episodes, if there is no way to make the videos."""
    if config.filmed:
        ffmpeg_path()
        size = (16, 16) if isinstance(env, Replayable) else config.video_size
        with users_code("Drawing a frame"):
            env.render(config.filmed[0], size)


def _files(folder: Path, cameras: Sequence[str]) -> dict[str, Path]:
    return {camera: folder / layout.video_name(camera) for camera in cameras}


class Replayer:
    """Films finished episodes, in an environment that no policy ever sees."""

    def __init__(self, config: RolloutConfig) -> None:
        self._config = config
        with ExitStack() as stack:
            stack.enter_context(leaving_as_found())
            self.env = stack.enter_context(opened_env(config.env or "", config.env_kwargs))
            use_quality(self.env, config.video_quality)
            self._cleanup = stack.pop_all()

    def film(self, folder: Path, seed: int, cameras: Sequence[str]) -> None:
        trajectory = read_trajectory(folder)
        states = {key: rows for key, rows in trajectory.items() if key not in STEP_KEYS}
        if len(trajectory["reward"]) and states:
            with users_code(f"Filming {folder.name}"):
                reset_env(self.env, seed)  # For whatever it sets that a snapshot doesn't hold.
                replay(self.env, states, _files(folder, cameras), self._config)

    def close(self) -> None:
        self._cleanup.close()


class LiveFilm:
    """Streams an episode as it runs. A failure is kept for later, so that the result is saved."""

    def __init__(self, env: Env, folder: Path, config: RolloutConfig) -> None:
        wanted = config.filmed and not isinstance(env, Replayable)
        self._film = Film(env, _files(folder, config.filmed), config) if wanted else None
        self._steps = 0
        self._failure: BaseException | None = None

    def after_step(self) -> None:
        self._steps += 1
        if self._film and self._steps % self._film.stride == 0:
            self._attempt(self._film.shoot)

    def finish(self) -> None:
        if self._film and self._steps:
            if self._steps % self._film.stride:
                self._attempt(self._film.shoot)
            self._attempt(self._film.finish)

    def raise_any_failure(self) -> None:
        if isinstance(self._failure, RoboevalError):
            raise self._failure
        if self._failure:
            raise RenderError(f"Filming failed: {self._failure!r}") from self._failure

    def close(self) -> None:
        if self._film:
            self._film.close()

    def _attempt(self, action: Callable[[], None]) -> None:
        if self._failure is None:
            try:
                action()
            except (Exception, SystemExit) as error:
                self._failure = error
