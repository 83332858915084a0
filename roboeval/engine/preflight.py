"""A trial of the policy and the environment before the first episode, which also warms them up."""

from __future__ import annotations

import contextlib
import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roboeval.config.env import EnvSpec
from roboeval.config.policy import PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.engine.driver import call_model
from roboeval.engine.episode import observe
from roboeval.engine.seeds import seed_globals
from roboeval.errors import ConfigError, DivergedError, EnvError, UserCodeError, suggest
from roboeval.policy.actions import ActionDecoder, is_scores
from roboeval.policy.base import Arrays, Model
from roboeval.policy.fit import fit_outputs
from roboeval.policy.inputs import Feeder, Frames
from roboeval.policy.probes import check_batching, find_state, predict
from roboeval.sim.clock import StepLength, timed_step
from roboeval.sim.env import Env, StepResult, as_flag
from roboeval.sim.mujoco.simulation import reset_env, start_hash
from roboeval.user_code import users_code

log = logging.getLogger(__name__)

_SEEDS_TO_TRY = 5
_CALLS_TO_MEASURE = 7


@dataclass(frozen=True)
class WarmUp:
    seconds: float
    """For all of it: the first frames, a few model calls and one step."""
    gives_success: bool
    step_length: StepLength
    call_ms: float | None
    """A warm model call, if the latency is to be `measured`."""


def check_cameras(cameras: Sequence[str], env: EnvSpec) -> None:
    for camera in cameras:
        if camera not in env.cameras:
            raise ConfigError(f"Unknown camera '{camera}'. {suggest(camera, env.cameras)}")


def warm_up(policy: Model, env: Env, config: RolloutConfig) -> WarmUp:
    """Call the model on a real first observation, and complete its spec from the answer.

    A fault on some seeds is those episodes' result. A fault on all is bad input.
    """
    started = time.perf_counter()
    *first_seeds, last_seed = range(config.seed, config.seed + min(config.episodes, _SEEDS_TO_TRY))
    for seed in first_seeds:
        with contextlib.suppress(UserCodeError):
            inputs, gives_success, length = _try(policy, env, seed, config.batch_size)
            break
    else:
        inputs, gives_success, length = _try(policy, env, last_seed, config.batch_size)
    call_ms = None
    if config.latency_ms == "measured":
        replies = (call_model(policy, inputs) for _ in range(_CALLS_TO_MEASURE))
        call_ms = 1000 * statistics.median(copy_s + model_s for _, _, copy_s, model_s in replies)
    return WarmUp(time.perf_counter() - started, gives_success, length, call_ms)


def _try(policy: Model, env: Env, seed: int, batch_size: int) -> tuple[Arrays, bool, StepLength]:
    with users_code("Resetting the environment"):
        at_reset = _check_reset(env, seed)
        feeder = Feeder(policy.spec, env.spec, seed=0)
        state, frames = observe(env, feeder.needs(0))
        _warn_of_blank_frames(state, frames)
        feeder.push(0, state, frames)
        inputs = feeder.inputs()
    shapes = ", ".join(f"{name} {value.dtype}{list(value.shape)}" for name, value in inputs.items())
    given = f"a dict of {shapes}" if policy.info.backend == "python" else shapes
    with users_code(f"Calling the model with {given}"):
        policy.wanted = None
        policy.reset(0)
        outputs = predict(policy, inputs)
        policy.spec = fit_outputs(policy.spec, outputs, env.spec)
        policy.wanted = policy.spec.outputs
        find_state(policy, inputs)
    if batch_size > 1:
        with users_code("Calling the model with a batch"):
            check_batching(policy, inputs, batch_size)
    mask = env.read([key for key in [policy.spec.action.mask] if key])
    action = ActionDecoder(policy.spec, env.spec, seed=0).chunk(outputs, 0, mask)[0]
    _check_can_sample(policy.spec, outputs, env.spec)
    # A policy that is merely bad is a result, so its faults are left for the episodes.
    with users_code("Stepping the environment"), contextlib.suppress(DivergedError):
        result, length = timed_step(env, np.where(np.isfinite(action), action, 0))
        _check_result(result)
        return inputs, result.success is not None or at_reset is not None, length
    return inputs, at_reset is not None, StepLength()


def _warn_of_blank_frames(state: Arrays, frames: Frames) -> None:
    pictures = {camera: frame for (camera, _), frame in frames.items()}
    for key, value in state.items():  # A stack of frames is state, not a camera.
        value = np.asarray(value)
        if value.dtype == np.uint8 and value.ndim >= 3 and value.size:
            pictures[key] = value
    for name, picture in pictures.items():
        pixels = picture.reshape(-1, 3 if picture.shape[-1] == 3 else 1)
        if (pixels == pixels[0]).all():
            log.warning(
                "The policy's first frame from '%s' is blank: every pixel is %s. Check the "
                "camera, the lights and OpenGL (`roboeval doctor`).",
                name,
                pixels[0].tolist(),
            )


def _check_can_sample(spec: PolicySpec, outputs: Arrays, env: EnvSpec) -> None:
    noisy = any(part.noise for each in spec.inputs.values() for part in each.parts)
    width = sum(np.atleast_1d(outputs[name][0]).shape[-1] for name in spec.action.chosen)
    if spec.action.deterministic is False and not (spec.stateful or noisy or is_scores(width, env)):
        raise ConfigError("--stochastic: this model has nothing to sample. Drop the flag.")


def _check_result(result: object) -> None:
    if not isinstance(result, StepResult):
        raise EnvError(f"step() returned a {type(result).__name__}, not a roboeval.StepResult.")
    if np.shape(result.reward) != () or np.asarray(result.reward).dtype.kind not in "biuf":
        raise EnvError(f"The reward must be one number, but it is {result.reward!r:.60}.")
    for name in ("success", "terminated", "truncated"):
        as_flag(getattr(result, name), name)


def _check_reset(env: Env, seed: int) -> bool | None:
    hashes = set()
    for _ in range(2):
        seed_globals(seed)
        success = as_flag(getattr(reset_env(env, seed), "success", None))
        hashes.add(start_hash(env))
    if len(hashes) > 1:
        log.warning(
            "Two resets with seed %d gave different states, so this run is not reproducible. "
            "Draw all of the environment's randomness from its seed.",
            seed,
        )
    for key, value in env.read(list(env.spec.state)).items():
        if np.shape(value) != env.spec.state[key]:
            raise EnvError(
                f"The environment's spec gives '{key}' the shape {list(env.spec.state[key])}, "
                f"but it reads as {list(np.shape(value))}."
            )
    return success
