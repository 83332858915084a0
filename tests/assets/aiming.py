"""A task that rounding can fail, and networks that solve it in float32."""

import shutil
from pathlib import Path

import numpy as np
import torch
from torch import nn

from roboeval import EnvSpec, StepResult


class Aim:
    """One step, whose action must be within `tolerance` of the goal."""

    render = None

    def __init__(self, tolerance=0.2, signal=True, seeded=True, side=1, log=None):
        self.tolerance, self.signal, self.seeded = tolerance, signal, seeded
        self.side, self.log = side, log
        self.spec = EnvSpec(state={"goal": (2,)}, action_dim=2, control_hz=10, max_steps=1)

    def reset(self, seed, start=None):
        chosen = seed if start is None else start
        self.goal = self.side * np.random.default_rng(chosen * self.seeded).uniform(0.1, 1, 2)
        if self.log:
            with Path(self.log).open("a") as file:
                print(chosen, file=file)

    def step(self, action):
        miss = np.abs(action - self.goal).max()
        return StepResult(1 - miss, miss < self.tolerance if self.signal else None)

    def read(self, keys):
        return {"goal": self.goal}

    def close(self):
        pass


class Overwriting(Aim):
    """Copies one file over another in the episode of a seed, as another program might."""

    def __init__(self, seed, source, target):
        super().__init__()
        self.at, self.files = seed, (source, target)

    def reset(self, seed, start=None):
        super().reset(seed, start)
        if seed == self.at:
            shutil.copy(*self.files)


def layer(weight, bias=(0, 0)):
    made = nn.Linear(2, 2)
    made.weight.data, made.bias.data = torch.tensor(weight), torch.tensor(bias).float()
    return made


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = layer([[1.0, 0.0], [0.0, 1.0]])

    def forward(self, goal):
        return self.net(goal) + 0.1 * torch.randn_like(goal)
