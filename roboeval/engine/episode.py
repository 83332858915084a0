"""The episode loop."""

from __future__ import annotations

import math
import time
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from roboeval.engine.environments import instruction_of
from roboeval.engine.plan import Plan, Stream, Trial, derived_seed
from roboeval.engine.recorder import Recorder
from roboeval.engine.schedule import ChunkSchedule
from roboeval.errors import EnvError, InvalidActionError
from roboeval.policy.actions import ActionDecoder
from roboeval.policy.base import Arrays
from roboeval.policy.inputs import Frames, InputBuilder, Needs
from roboeval.sim.control import Hold
from roboeval.sim.env import Env
from roboeval.sim.perturb import perturbed


class Reply(NamedTuple):
    """The answer to one episode's model call.

    Args:
        outputs: The model's, for the whole batch.
        batch_index: This episode's place in that batch.
        transfer_s: Its share of the seconds spent joining the batch and moving it to the device.
        inference_s: Its share of the seconds in the model.
    """

    outputs: Arrays
    batch_index: int
    transfer_s: float
    inference_s: float


def run_steps(
    env: Env, plan: Plan, trial: Trial, recorder: Recorder
) -> Generator[Arrays, Reply, None]:
    """Step an environment that has been reset, until its episode ends.

    At each model call it yields the model's inputs, and is sent the reply, so that several episodes
    can share a call. The time spent waiting for the others is in no phase.
    """
    task, config, seed = plan.tasks[trial.task], plan.config, trial.seed
    text = recorder.instruction = instruction_of(env, task.task, plan.spec)
    builder = InputBuilder(plan.spec, task.spec, derived_seed(seed, Stream.INPUT_NOISE), text or "")
    decoder = ActionDecoder(plan.spec, task.spec, derived_seed(seed, Stream.SAMPLING))
    blocking = config.latency_mode == "blocking"
    schedule = ChunkSchedule(plan.action_steps, task.delay_steps, blocking, plan.ensemble_decay)
    seen = perturbed(
        env, config.perturb, plan.spec.cameras, derived_seed(seed, Stream.PERTURBATION)
    )
    hold = Hold(env, task.hold if task.delay_steps else None)
    recorder.begin(env, hold)

    clock = time.perf_counter
    for step in range(task.max_steps):
        started = clock()
        steps_to_call = schedule.steps_to_call(step)
        state, frames = observe(seen, builder.needs(steps_to_call))
        observed = clock()

        builder.push(steps_to_call, state, frames)
        inputs = builder.inputs() if steps_to_call == 0 else None
        prepared = resumed = clock()

        transfer_s = inference_s = 0.0
        if inputs is not None:
            if step == 0:
                recorder.first_frames = frames
            outputs, batch_index, transfer_s, inference_s = yield inputs
            resumed = clock()
            schedule.take(step, decoder.chunk(outputs, batch_index, state))
            builder.after_call(outputs, batch_index)
        action = _checked(hold.fill(schedule.action(step)), step)
        decided = clock()

        result = seen.step(action.copy())
        stepped = clock()

        obs_read = observed - started
        preprocess = prepared - observed + transfer_s
        inference = decided - resumed + inference_s
        env_step = stepped - decided
        loop_total = clock() - started - (resumed - prepared) + transfer_s + inference_s
        times = obs_read, preprocess, inference, env_step, loop_total
        recorder.add(action, result, inputs is not None, times)
        builder.after_step(action, result.reward)
        if result.terminated or result.truncated or (result.success and config.stop_on_success):
            return


def observe(env: Env, needs: Needs) -> tuple[Arrays, Frames]:
    """Read the state keys, and draw the frames, that the policy needs at this step."""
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
