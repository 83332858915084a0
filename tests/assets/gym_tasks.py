"""Gymnasium environments with awkward spaces. Importing this registers them."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Nested(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    observation_space = spaces.Dict(
        arm=spaces.Dict(angle=spaces.Box(-9, 9, (2,)), mode=spaces.Discrete(3)),
        pixels=spaces.Box(0, 255, (6, 8, 3), np.uint8),
    )
    action_space = spaces.Dict(grip=spaces.Discrete(2, start=5), move=spaces.Box(-1, 1, (2,)))

    def __init__(self, render_mode=None, flag="is_success", seeded=True):
        self.render_mode, self.flag, self.seeded = render_mode, flag, seeded

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random if self.seeded else np.random.default_rng()
        self.angle = rng.random(2)
        return self._observe(), {}

    def step(self, action):
        self.angle = self.angle + action["move"]
        return (
            self._observe(),
            action["grip"],
            False,
            False,
            {self.flag: np.float32(action["grip"] == 6)},
        )

    def _observe(self):
        return {"arm": {"angle": self.angle, "mode": 2}, "pixels": np.full((6, 8, 3), 51, np.uint8)}

    def render(self):
        return np.full((10, 10, 3), 200, np.uint8)


class Shaped(gymnasium.Env):
    """Random observations of any sizes. It checks each action, and the first option is masked."""

    def __init__(self, observations, continuous=0, branches=()):
        self.observation_space = spaces.Tuple([spaces.Box(-1, 1, (n,)) for n in observations])
        parts = [spaces.Box(-np.inf, np.inf, (continuous,))] if continuous else []
        self.action_space = spaces.Tuple(parts + [spaces.Discrete(n) for n in branches])
        masks = [np.arange(n) > 0 for n in branches]
        self.info = {"action_mask": np.concatenate(masks)} if branches else {}

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), self.info

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), 0.0, False, False, self.info


for kind in (Nested, Shaped):
    if f"{kind.__name__}-v0" not in gymnasium.registry:
        gymnasium.register(f"{kind.__name__}-v0", kind, max_episode_steps=12)


class Heavier(gymnasium.Wrapper):
    """Edits its model at each reset, as domain randomisation does."""

    def __init__(self, pixels=False):
        env = gymnasium.make("Reacher-v5")
        if pixels:
            space = spaces.Dict(state=env.observation_space, eye=Nested.observation_space["pixels"])
            eye = np.zeros((6, 8, 3), np.uint8)
            env = gymnasium.wrappers.TransformObservation(
                env, lambda state: {"state": state, "eye": eye}, space
            )
        super().__init__(env)

    def reset(self, **options):
        self.unwrapped.model.dof_armature[:] *= 1.5
        return super().reset(**options)

    def rest_action(self):
        return np.array([0.25, -0.5])


def reacher():
    return gymnasium.make("Reacher-v5")
