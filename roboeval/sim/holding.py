"""What a robot does on a step for which the policy has given it nothing."""

from __future__ import annotations

from typing import Literal

import mujoco
import numpy as np

from roboeval.errors import ConfigError
from roboeval.sim.env import Env

HoldKind = Literal["repeat", "zero"]


def hold_kind(model: mujoco.MjModel) -> HoldKind | None:
    """For actions that go to the actuators as they are. None if those are of mixed kinds."""
    affine = model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE.value
    integrating = model.actuator_dyntype == mujoco.mjtDyn.mjDYN_INTEGRATOR.value
    servos = affine & (model.actuator_biasprm[:, 1] < 0) & ~integrating
    kinds: set[HoldKind] = {"repeat" if servo else "zero" for servo in servos}
    return kinds.pop() if len(kinds) == 1 else None


def servo_rest(model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
    """The controls at which position servos push no way."""
    gain, bias = model.actuator_gainprm[:, 0], model.actuator_biasprm
    return -(bias[:, 0] + bias[:, 1] * data.actuator_length) / gain  # type: ignore[no-any-return]


class Hold:
    """Position actions repeat the last target, at first the start pose. Others become zero."""

    def __init__(self, env: Env, kind: HoldKind | None) -> None:
        self._repeats = kind == "repeat"
        self._action = np.zeros(env.spec.action_size)
        self.steps = 0
        if self._repeats:
            rest = getattr(env, "rest_action", lambda: None)()
            if rest is None:
                raise ConfigError(
                    "To hold a position before the first chunk, the environment needs a "
                    "rest_action() method: the action that keeps the robot where it starts."
                )
            self._action = np.array(rest, float)

    def fill(self, action: np.ndarray | None) -> np.ndarray:
        if action is None:
            self.steps += 1
            return self._action
        if self._repeats:
            self._action = action
        return action
