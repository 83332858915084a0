"""The interface between the episode loop and a simulator."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from roboeval.config.env import EnvSpec
from roboeval.errors import EnvError

Snapshot = Mapping[str, np.ndarray]


class StepResult(NamedTuple):
    """What one control step led to."""

    reward: float = 0.0
    success: bool | None = None
    """Whether the goal is met right now. None if the environment can't tell."""
    terminated: bool = False
    truncated: bool = False


def as_flag(value: Any, name: str = "success") -> bool | None:
    """A yes or no from an environment, as a bool. Anything but None, 0 or 1 is an error.

    `bool` alone would take a distance, or a method that wasn't called, for a success.
    """
    if value is None or value is True or value is False:
        return value
    is_one_value = hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1
    number = value.item() if is_one_value else value  # From numpy or torch, on any device.
    if not isinstance(number, int | float) or number not in (0, 1):
        raise EnvError(
            f"The environment's `{name}` must be true or false, but it is {value!r:.60}. "
            "Compare a number with a threshold, and reduce an array with all() or any()."
        )
    return bool(number)


@runtime_checkable
class Env(Protocol):
    """A simulator that draws a camera only when asked.

    With the optional `snapshot()` and `restore(snapshot)`, videos are drawn after the episode, from
    any camera. A snapshot is a dict of arrays that are never written to again. A key may first
    appear in the middle of an episode, and then stays. The optional `rest_action()` is the action
    that keeps a position-controlled robot where it starts.
    """

    @property
    def spec(self) -> EnvSpec:
        """The environment's state, cameras, action and clock."""

    def reset(self, seed: int) -> StepResult:
        """Start an episode that depends on nothing but `seed`. Only `success` is read."""

    def step(self, action: np.ndarray) -> StepResult:
        """Advance one control period with an action of shape [spec.action_size]."""

    def read(self, keys: Sequence[str]) -> Mapping[str, np.ndarray]:
        """The current value of these state keys."""

    def render(self, camera: str, size: tuple[int, int]) -> np.ndarray:
        """An upright RGB frame, uint8 [height, width, 3]. `size` is (width, height)."""

    def close(self) -> None:
        """Free its renderers and whatever else it holds."""


@runtime_checkable
class Replayable(Protocol):
    """An environment whose past states can be drawn again."""

    def snapshot(self) -> Snapshot:
        """All that is needed to draw the present state again."""

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot, far enough to draw it."""
