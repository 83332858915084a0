"""Environments whose control rate isn't what they first seem to say."""

from pathlib import Path

import gymnasium
import mujoco
import numpy as np

from roboeval import EnvSpec, StepResult


class Plain(gymnasium.Env):
    """No MuJoCo. It declares what it is told to."""

    observation_space = action_space = gymnasium.spaces.Box(-99, 99, (1,))

    def __init__(self, **declared):
        vars(self).update(declared)

    def reset(self, seed=None, options=None):
        return np.array([seed], np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, {}


class Repeat(gymnasium.Wrapper):
    def step(self, action):
        for _ in range(4):
            answer = self.env.step(action)
        return answer


def repeated_plain():
    return Repeat(Plain(dt=0.05))


def repeated_hopper():
    return Repeat(gymnasium.make("Hopper-v5"))


class Miscounted:
    """Says 50 Hz, whatever number of 2 ms timesteps it takes."""

    spec = EnvSpec(state={"qpos": (2,)}, action_dim=2, control_hz=50, max_steps=6)
    render = None

    def __init__(self, substeps):
        self.model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("slider.xml")))
        self.model.opt.timestep = 0.002
        self.data, self.substeps = mujoco.MjData(self.model), substeps

    def reset(self, seed):
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:], self.count = seed / 100, 0

    def step(self, action):
        mujoco.mj_step(self.model, self.data, self.substeps[self.count % len(self.substeps)])
        self.count += 1
        return StepResult()

    def read(self, keys):
        return {"qpos": self.data.qpos}

    def close(self):
        pass
