"""Ways to make an episode harder, without changing its start."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat

from roboeval.config.base import Frozen, Range


def _as_range(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


def _not_negative(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] < 0:
        raise ValueError("a factor can't be negative.")
    return bounds


Factor = Annotated[
    Range, AfterValidator(_not_negative), BeforeValidator(_as_range, float | tuple[float, float])
]
"""One number, or [low, high] to draw from for each episode."""
UNCHANGED = (1.0, 1.0)


class Perturbation(Frozen):
    state_noise: NonNegativeFloat = 0
    """The std of Gaussian noise on each floating-point state value that the policy reads."""
    action_noise: NonNegativeFloat = 0
    """The same on each continuous action value, as it reaches the environment."""
    pixel_noise: NonNegativeFloat = 0
    """The same on the policy's frames, where white is 255."""
    camera_offset: NonNegativeFloat = 0
    """Metres by which each of the policy's cameras is moved, in a random direction."""
    light: Factor = UNCHANGED
    mass: Factor = UNCHANGED
    """Of every body, with its inertia."""
    friction: Factor = UNCHANGED
    """Of every contact."""

    @property
    def adds_noise(self) -> bool:
        return bool(self.state_noise or self.action_noise or self.pixel_noise)

    @property
    def edits_model(self) -> bool:
        return bool(self.camera_offset) or {self.light, self.mass, self.friction} != {UNCHANGED}
