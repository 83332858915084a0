"""What an environment offers and expects."""

from __future__ import annotations

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from roboeval.config.base import Frozen


class EnvSpec(Frozen):
    """An environment's state, cameras, action and clock."""

    state: dict[str, tuple[int, ...]]
    """The shape of each key that `Env.read` offers."""
    action_dim: NonNegativeInt
    """How many continuous values an action has."""
    control_hz: PositiveFloat
    """Steps per simulated second."""
    max_steps: PositiveInt | None = None
    """The step limit, unless the run sets its own."""
    cameras: tuple[str, ...] = ()
    """The first one is filmed by default."""
