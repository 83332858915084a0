"""The episode loop."""

from __future__ import annotations

import math
import time
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from roboeval.config.rollout import RolloutConfig
from roboeval.engine.schedule import Schedule
from roboeval.engine.trace import Trace
from roboeval.errors import EnvError, InvalidActionError
from roboeval.policy.actions import ActionDecoder
from roboeval.policy.base import Arrays
from roboeval.policy.inputs import Feeder, Frames, Needs
from roboeval.sim.env import Env
from roboeval.sim.hold import Hold

Reply = tuple[Arrays, int, float, float]
"""The model's outputs, this episode's row of them, and its seconds of copying and of the model."""

Calls = Generator[Arrays, Reply, None]
"""An episode under way: it yields a model's inputs, and is sent the reply."""


class Controller(NamedTuple):
    """The harness's side of a policy, made new for each episode."""

    feeder: Feeder
    decoder: ActionDecoder
    schedule: Schedule
    hold: Hold


def run_steps(env: Env, controller: Controller, trace: Trace, config: RolloutConfig) -> Calls:
    """Step an environment that has been reset. Time spent waiting for a reply is in no phase."""
    feeder, decoder, schedule, hold = controller
    clock = time.perf_counter
    for step in range(config.max_steps or 0):
        started = clock()
        steps_to_call = schedule.steps_to_call(step)
        state, frames = observe(env, feeder.needs(steps_to_call))
        observed = clock()

        feeder.push(steps_to_call, state, frames)
        inputs = feeder.inputs() if steps_to_call == 0 else None
        prepared = resumed = clock()

        copy_s = model_s = 0.0
        if inputs is not None:
            outputs, row, copy_s, model_s = yield inputs
            resumed = clock()
            schedule.take(step, decoder.chunk(outputs, row, state))
            feeder.after_call(outputs, row)
        action = _checked(hold.fill(schedule.action(step)), step)
        decided = clock()

        result = env.step(action.copy())
        stepped = clock()

        obs_read = observed - started
        preprocess = prepared - observed + copy_s
        inference = decided - resumed + model_s
        env_step = stepped - decided
        loop_total = clock() - started - (resumed - prepared) + copy_s + model_s
        times = obs_read, preprocess, inference, env_step, loop_total
        if step == 0:
            trace.first_frames = frames
        trace.add(action, result, inputs is not None, times)
        feeder.after_step(action, result.reward)
        if result.terminated or result.truncated or (result.success and config.stop_on_success):
            return


def observe(env: Env, needs: Needs) -> tuple[Arrays, Frames]:
    state = env.read(needs.keys) if needs.keys else {}
    frames = {}
    for camera, (width, height) in needs.views:
        # Copied, since an environment may draw every camera into the same array.
        frame = frames[camera, (width, height)] = np.array(env.render(camera, (width, height)))
        if frame.shape != (height, width, 3) or frame.dtype != np.uint8:
            raise EnvError(
                f"The camera '{camera}' gave {frame.dtype}{list(frame.shape)}, where "
                f"uint8[{height}, {width}, 3] was asked for."
            )
    return state, frames


def _checked(action: np.ndarray, step: int) -> np.ndarray:
    if not math.isfinite(sum(action.tolist())):  # Several times faster than np.isfinite.
        wrong = np.flatnonzero(~np.isfinite(action)).tolist()
        raise InvalidActionError(f"The action of step {step} isn't finite, in dimensions {wrong}.")
    return action
