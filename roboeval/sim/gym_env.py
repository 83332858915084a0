"""Any Gymnasium environment as an `Env`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import mujoco
import numpy as np

from roboeval.config.env_spec import ACTION_MASK, EnvSpec
from roboeval.errors import EnvError, RenderError
from roboeval.sim.clock import UNKNOWN_RATE_HZ, declared_rates
from roboeval.sim.env import Snapshot, StepResult, as_flag
from roboeval.sim.gym_spaces import ActionLayout, is_image, observation_leaves
from roboeval.sim.holding import hold_kind
from roboeval.sim.simulation import Simulation

OWN_RENDER = "render"
"""The camera that is the environment's own `render()`."""
FREE_CAMERA = "free"
_SUCCESS_KEYS = ("is_success", "success")


class GymEnv:
    """Actions are passed on unclipped. The step limit is left to the episode loop."""

    def __init__(self, env: gymnasium.Env[Any, Any], max_steps: int | None) -> None:
        self._env = env
        self.unwrapped: Any = env.unwrapped
        self._actions = ActionLayout(env.action_space)
        leaves = observation_leaves(env.observation_space)
        self._paths = {key: path for key, (path, _) in leaves.items()}
        self._images = {key: leaf for key, (_, leaf) in leaves.items() if is_image(leaf)}
        self._observation, self._info = env.reset(seed=0)
        state = {key: leaf.shape for key, (_, leaf) in leaves.items()}
        if ACTION_MASK in self._info and ACTION_MASK not in state:
            state[ACTION_MASK] = (sum(self._actions.branches),)
        self.declared_rates = declared_rates(env)
        self.spec = EnvSpec(
            state=state,
            action_dim=self._actions.continuous,
            action_branches=tuple(self._actions.branches),
            control_hz=next(iter(self.declared_rates.values()), UNKNOWN_RATE_HZ),
            max_steps=max_steps,
            cameras=self._cameras(),
            camera_sizes={key: leaf.shape[1::-1] for key, leaf in self._images.items()},
        )

    def _cameras(self) -> tuple[str, ...]:
        own = [OWN_RENDER] if self._env.render_mode == "rgb_array" else []
        return (*own, *self._images)

    def reset(self, seed: int) -> StepResult:
        self._observation, self._info = self._env.reset(seed=seed)
        return StepResult(success=_success_in(self._info))

    def rest_action(self) -> np.ndarray | None:
        has_one = self._env.has_wrapper_attr("rest_action")
        return self._env.get_wrapper_attr("rest_action")() if has_one else None

    def step(self, action: np.ndarray) -> StepResult:
        answer = self._env.step(self._actions.unflatten(action))
        self._observation, reward, terminated, truncated, self._info = answer
        return StepResult(reward, _success_in(self._info), terminated, truncated)  # type: ignore[arg-type]

    def read(self, keys: Sequence[str]) -> Mapping[str, np.ndarray]:
        state = {}
        for key in keys:
            if key in self._paths:
                value = self._observation
                for part in self._paths[key]:
                    value = value[part]
                state[key] = np.asarray(value)
            else:
                mask = self._info[key]
                state[key] = np.concatenate(mask) if isinstance(mask, tuple) else np.asarray(mask)
        return state

    def render(self, camera: str, size: tuple[int, int]) -> np.ndarray:
        if camera in self._images:
            return _fitted(self.read([camera])[camera], size)
        try:
            return _fitted(np.asarray(self._env.render()), size)
        except gymnasium.error.DependencyNotInstalled as error:
            raise RenderError(f"{error}, or pass --no-video.") from None

    def check_frames(self, views: Sequence[tuple[str, tuple[int, int]]]) -> None:
        """Its frames are its own already."""

    def close(self) -> None:
        self._env.close()


class PixelMujocoGymEnv(GymEnv):
    """Its observation is already an image, so it is filmed as it runs."""

    def __init__(self, env: gymnasium.Env[Any, Any], max_steps: int | None) -> None:
        core: Any = env.unwrapped
        self._simulation = Simulation(core.model, core.data)
        super().__init__(env, max_steps)

    def reset(self, seed: int) -> StepResult:
        self._simulation.restore_pristine_model()
        return super().reset(seed)


class MujocoGymEnv(GymEnv):
    """Its model's cameras are drawn on demand, and filmed by replay."""

    def __init__(self, env: gymnasium.Env[Any, Any], max_steps: int | None) -> None:
        self.unwrapped = env.unwrapped
        self.simulation = Simulation(*self._model_and_data())
        super().__init__(env, max_steps)
        model = self.simulation.model
        if model.nu == self.spec.action_dim and not model.nmocap and hold_kind(model) == "zero":
            self.spec = self.spec.model_copy(update={"hold": "zero"})
        # Gymnasium-Robotics moves its goal marker only when it is about to draw.
        self._marks_goal = all(hasattr(self.unwrapped, n) for n in ("_render_callback", "goal"))

    def _model_and_data(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        return self.unwrapped.model, self.unwrapped.data

    def _cameras(self) -> tuple[str, ...]:
        cameras = self.simulation.cameras
        named = cameras.names
        renderer = getattr(self.unwrapped, "mujoco_renderer", None)
        cameras.add_free(FREE_CAMERA, getattr(renderer, "default_cam_config", None) or {})
        first = "track" if "track" in named else FREE_CAMERA
        return tuple(dict.fromkeys([first, *cameras.names]))

    def reset(self, seed: int) -> StepResult:
        self.simulation.restore_pristine_model()
        result = super().reset(seed)
        if self._model_and_data()[1] is not self.simulation.data:
            raise EnvError(
                "This environment builds a new MuJoCo model at reset, so it can't be replayed. "
                "Wrap it in a class that follows roboeval.Env."
            )
        self.simulation.refresh_assets()
        if self._marks_goal and hasattr(self.unwrapped, "_is_success"):  # Its reset doesn't say.
            seen = self.unwrapped._get_obs()
            solved = self.unwrapped._is_success(seen["achieved_goal"], seen["desired_goal"])
            return StepResult(success=bool(solved))
        return result

    def step(self, action: np.ndarray) -> StepResult:
        result = super().step(action)
        self.simulation.check_stable()
        return result

    def render(self, camera: str, size: tuple[int, int]) -> np.ndarray:
        if self._marks_goal:
            self.unwrapped._render_callback()
        return self.simulation.cameras.render(camera, size)

    def snapshot(self) -> Snapshot:
        snapshot = self.simulation.snapshot()
        return {**snapshot, "goal": np.array(self.unwrapped.goal)} if self._marks_goal else snapshot

    def restore(self, snapshot: Snapshot) -> None:
        self.simulation.restore(snapshot)
        if self._marks_goal:
            self.unwrapped.goal = snapshot["goal"].copy()

    def close(self) -> None:
        self.simulation.cameras.close()
        super().close()


def adapter_for(env: gymnasium.Env[Any, Any]) -> type[GymEnv]:
    if not isinstance(getattr(env.unwrapped, "data", None), mujoco.MjData):
        return GymEnv
    images = any(is_image(leaf) for _, leaf in observation_leaves(env.observation_space).values())
    return PixelMujocoGymEnv if images else MujocoGymEnv


def _success_in(info: Mapping[str, Any]) -> bool | None:
    for key in _SUCCESS_KEYS:
        if info.get(key) is not None:
            return as_flag(info[key], key)
    return None


def _fitted(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Scaled to fit, with black bars rather than distortion."""
    height, width = frame.shape[:2]
    if (width, height) == size:
        return frame[:, :, :3]
    import cv2

    scale = min(size[0] / width, size[1] / height)
    inner = max(round(width * scale), 1), max(round(height * scale), 1)
    left, top = (size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2
    canvas = np.zeros((size[1], size[0], 3), np.uint8)
    scaled = cv2.resize(frame[:, :, :3], inner, interpolation=cv2.INTER_AREA)
    canvas[top : top + inner[1], left : left + inner[0]] = scaled
    return canvas
