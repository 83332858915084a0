"""robosuite's Lift, in robosuite's own `GymWrapper`."""

import sys

import gymnasium
import numpy as np
import robosuite

# Before 1.4.1 the wrapper is written for the old `gym` package and its signatures.
OLD_SIGNATURES = robosuite.__version__ == "1.4.0"
if OLD_SIGNATURES:
    sys.modules.setdefault("gym", gymnasium)
    sys.modules.setdefault("gym.core", gymnasium.core)

from robosuite.wrappers.gym_wrapper import GymWrapper  # noqa: E402

SIZE = 32


class Updated(GymWrapper):
    """The two methods as 1.4.1 has them."""

    def reset(self, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(), {}

    def step(self, action):
        observation, reward, done, info = super().step(action)
        return observation, reward, done, False, info


def lift(cameras=False):
    env = robosuite.make(
        "Lift",
        robots="Panda",
        horizon=3,
        reward_shaping=True,
        has_offscreen_renderer=cameras,
        use_camera_obs=cameras,
        camera_names="agentview",
        camera_heights=SIZE,
        camera_widths=SIZE,
    )
    return (Updated if OLD_SIGNATURES else GymWrapper)(env)
