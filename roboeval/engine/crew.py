"""The worker processes, and how many a run calls for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from roboeval.config.rollout import RolloutConfig
from roboeval.engine import threads
from roboeval.engine.lanes import Lane, LocalLane

_MOST_VIDEO_WORKERS = 8
_PIXELS_WORTH_A_PROCESS = 2e8


class Crew:
    """It can serve one run after another."""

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


def video_workers(config: RolloutConfig) -> int:
    """Processes that film beside a control loop in this one, on the cores that it leaves."""
    frames = (config.max_steps or 0) * config.episodes * len(config.filmed)
    if needs_workers(config) or frames * math.prod(config.video_size) < _PIXELS_WORTH_A_PROCESS:
        return 0
    spare = threads.usable_cores() // (config.threads or 1) - 1
    return max(min(spare, config.episodes - 1, _MOST_VIDEO_WORKERS), 0)
