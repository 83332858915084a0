"""What an episode leaves behind as it runs, and the verdict on it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from roboeval.config.env import EnvSpec
from roboeval.config.rollout import RolloutConfig
from roboeval.engine.schedule import delay_in_steps
from roboeval.engine.smoothness import smoothness
from roboeval.errors import (
    DivergedError,
    EnvError,
    InvalidActionError,
    RoboevalError,
    TimedOutError,
    storable,
    users_traceback,
)
from roboeval.policy.inputs import Frames
from roboeval.sim.env import Replayable, Snapshot, StepResult, as_flag
from roboeval.sim.hold import Hold
from roboeval.sim.video import stack_snapshots
from roboeval.store.episode import Episode, Status, write_episode, write_first_frames
from roboeval.store.summary import PHASES

_EPISODES_WITH_FRAMES = 3
"""The first of a run keep their policy's first frames, for `compare` to check."""
_LARGEST_REWARD = 1e100
"""Sums and variances of larger ones overflow."""
_STATUSES: dict[type[BaseException], Status] = {
    InvalidActionError: "invalid_action",
    DivergedError: "diverged",
    TimedOutError: "timeout",
}


class Trace:
    def __init__(self, index: int, config: RolloutConfig, gives_success: bool) -> None:
        self._gives_success = gives_success
        self.index, self.seed = index, config.seed + index
        self._config = config
        self.hold: Hold | None = None
        self.start_hash: str | None = None
        self.success_at_reset: bool | None = None
        self.first_frames: Frames = {}
        self._snapshots: list[Snapshot] = []
        self._snapshot: Callable[[], Snapshot] | None = None
        self.after_step: list[Callable[[], None]] = []
        """Whatever films or checks the new state, outside every timer."""
        self._actions: list[np.ndarray] = []
        self._rewards: list[float] = []
        self._successes: list[bool | None] = []
        self._forward: list[bool] = []
        self._times: list[float] = []

    def __len__(self) -> int:
        return len(self._rewards)

    def record_states(self, env: Replayable) -> None:
        """Now, and after every step."""
        self._snapshot = env.snapshot
        self._snapshots.append(env.snapshot())

    def add(
        self, action: np.ndarray, result: StepResult, forward: bool, times: tuple[float, ...]
    ) -> None:
        try:
            reward = float(result.reward)
        except OverflowError:
            reward = math.inf
        if not abs(reward) <= _LARGEST_REWARD:
            raise DivergedError(f"The reward of step {len(self)} is {reward}.")
        self._successes.append(as_flag(result.success))
        self._actions.append(action)
        self._rewards.append(reward)
        self._forward.append(forward)
        self._times += times
        if self._snapshot:
            self._snapshots.append(self._snapshot())
        for follow_up in self.after_step:
            follow_up()

    def save(self, folder: Path, env: EnvSpec, failure: BaseException | None) -> Episode:
        trajectory = {
            "action": np.array(self._actions).reshape(len(self), env.action_size),
            "reward": np.array(self._rewards, float),
            "forward": np.array(self._forward, bool),
        }
        try:
            states = stack_snapshots(self._snapshots)
        except ValueError:
            states, failure = {}, EnvError("A key of the snapshots changed its shape.")
        delay = delay_in_steps(float(self._config.latency_ms), env.control_hz)
        boundaries = np.flatnonzero(trajectory["forward"])[1:] + delay
        motion = smoothness(trajectory["action"][:, : env.action_dim], boundaries, env.control_hz)
        starved = {"starved_steps": self.hold.steps if self.hold else 0}
        episode = self._verdict(trajectory, failure).model_copy(update=motion | starved)
        times_ms = 1000 * np.array(self._times).reshape(-1, len(PHASES))
        if self.first_frames and self.index < _EPISODES_WITH_FRAMES:
            frames = {f"{name} {w}x{h}": v for (name, (w, h)), v in self.first_frames.items()}
            write_first_frames(folder, frames)
        write_episode(folder, episode, states | trajectory, times_ms)
        return episode

    def _verdict(self, trajectory: dict[str, np.ndarray], failure: BaseException | None) -> Episode:
        status = "ok" if failure is None else _STATUSES.get(type(failure), "error")
        has_signal = self._gives_success or any(each is not None for each in self._successes)
        reached = True in self._successes
        at_end = status == "ok" and self._successes[-1:] == [True]
        success = at_end if self._config.success_rule == "final" else status == "ok" and reached
        course = trajectory["action"].tobytes() + trajectory["reward"].tobytes()
        identity = hashlib.sha256(f"{self.start_hash}".encode() + course).hexdigest()[:16]
        return Episode(
            index=self.index,
            seed=self.seed,
            status=status,
            num_steps=len(self),
            success=success if has_signal else None,
            success_step=self._successes.index(True) if reached else None,
            success_at_end=at_end if has_signal else None,
            start_hash=self.start_hash,
            success_at_reset=self.success_at_reset,
            reward=sum(self._rewards),
            max_reward=max(self._rewards, default=None),
            trajectory_hash=identity if self.start_hash else None,
            error=None if failure is None else _describe(failure),
            traceback=storable(users_traceback(failure)) if failure and status == "error" else None,
        )


def _describe(failure: BaseException) -> str:
    kind = "" if isinstance(failure, RoboevalError) else f"{type(failure).__name__}: "
    if isinstance(failure, SystemExit):
        return storable(f"The code called sys.exit({failure}).")[:1000]
    return storable(f"{kind}{failure}")[:1000]
