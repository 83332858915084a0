"""The environments of a user's suite."""

import numpy as np

from roboeval import EnvSpec, StepResult


class Side:
    """A point that must pass 1 on one side. Odd seeds start too far off, if it is `hard`."""

    open_now = most_open = made = 0
    render = None

    def __init__(self, side=1, hard=False, signal=True, control_hz=10):
        self.side, self.hard, self.signal = side, hard, signal
        state = {"goal": (2,), "x": (1,)}
        self.spec = EnvSpec(
            state=state, action_dim=2, control_hz=control_hz, max_steps=4, hold="zero"
        )
        Side.made += 1
        Side.open_now += 1
        Side.most_open = max(Side.most_open, Side.open_now)

    def reset(self, seed):
        far = self.hard and seed % 2
        self.x = np.random.default_rng(seed).uniform(-0.1, 0.1) - 9 * far * self.side

    def step(self, action):
        self.x += float(action[0]) / 2
        return StepResult(self.x * self.side, self.x * self.side > 1 if self.signal else None)

    def read(self, keys):
        return {"goal": np.full(2, float(self.side)), "x": np.array([self.x])}

    def close(self):
        Side.open_now -= 1


class Stored(Side):
    """Only its stored start 1 is out of reach."""

    def reset(self, seed, start):
        self.x = [0.0, -9.0, 0.1][start]
