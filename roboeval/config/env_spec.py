"""What an environment offers and expects."""

from __future__ import annotations

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from roboeval.config.base import Frozen

ACTION_MASK = "action_mask"
"""The state key that says, with 1 and 0, which discrete options are allowed."""


class EnvSpec(Frozen):
    """An environment's state, cameras, action and clock."""

    state: dict[str, tuple[int, ...]]
    """The shape of each key that `Env.read` offers."""
    action_dim: NonNegativeInt
    """How many continuous values an action has."""
    action_branches: tuple[PositiveInt, ...] = ()
    """The number of options of each discrete choice. Their indices follow the continuous values."""
    hold: Literal["repeat", "zero"] | None = None
    """How to keep still: `repeat` for position targets, `zero` for torques, speeds or deltas."""
    control_hz: PositiveFloat
    """Steps per simulated second."""
    max_steps: PositiveInt | None = None
    """The step limit, unless the run sets its own."""
    cameras: tuple[str, ...] = ()
    """The first one is filmed by default."""
    camera_sizes: dict[str, tuple[int, int]] = {}
    """(width, height) of the cameras that a policy may see at one size only."""

    @property
    def action_size(self) -> int:
        return self.action_dim + len(self.action_branches)
