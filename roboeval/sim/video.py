"""Filming an episode: which steps become frames, and drawing them from recorded states."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path

import numpy as np

from roboeval.config.rollout import RolloutConfig, VideoQuality
from roboeval.sim import gl
from roboeval.sim.encoder import Encoder
from roboeval.sim.env import Env, Replayable, Snapshot
from roboeval.sim.simulation import simulation_of


class Film:
    """The videos of one episode, one for each camera.

    A frame shows the state after every `stride` steps and after the last one, so the video lasts
    as long as the simulated time, to within a frame, and ends on the final state.
    """

    def __init__(self, env: Env, files: Mapping[str, Path], config: RolloutConfig) -> None:
        self._env, self._size = env, config.video_size
        control_hz = config.control_hz or env.spec.control_hz
        self.stride = max(1, round(control_hz / config.video_fps))
        fps = Fraction(control_hz / self.stride).limit_denominator(10_000)
        with ExitStack() as stack:
            self._encoders = {
                camera: stack.enter_context(closing(Encoder(path, self._size, fps)))
                for camera, path in files.items()
            }
            self._cleanup = stack.pop_all()

    def shoot(self) -> None:
        for camera, encoder in self._encoders.items():
            encoder.write(self._env.render(camera, self._size))

    def finish(self) -> None:
        for encoder in self._encoders.values():
            encoder.finish()

    def close(self) -> None:
        self._cleanup.close()


def use_quality(env: Env, quality: VideoQuality) -> None:
    """Set up an environment that is kept for filming. A policy must never see its frames."""
    if simulation := simulation_of(env):
        if quality == "auto":
            quality = "fast" if gl.is_software() else "high"
        simulation.cameras.quality = quality


def replay(
    env: Env, states: Mapping[str, np.ndarray], files: Mapping[str, Path], config: RolloutConfig
) -> None:
    """Film recorded `states`, as `stack_snapshots` gives them."""
    assert isinstance(env, Replayable)
    steps = max(len(rows) for rows in states.values()) - 1
    with closing(Film(env, files, config)) as film:
        for step in [*range(film.stride, steps, film.stride), steps]:
            env.restore(snapshot_at(states, step))
            film.shoot()
        film.finish()


def stack_snapshots(snapshots: list[Snapshot]) -> dict[str, np.ndarray]:
    """One array for each key. A key that appears late has fewer rows, which end with the others."""
    keys = snapshots[-1] if snapshots else ()
    return {key: np.array([shot[key] for shot in snapshots if key in shot]) for key in keys}


def snapshot_at(states: Mapping[str, np.ndarray], step: int) -> Snapshot:
    from_end = max(len(rows) for rows in states.values()) - step
    return {key: rows[-from_end] for key, rows in states.items() if len(rows) >= from_end}
