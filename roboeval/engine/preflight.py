"""Everything that is checked, warmed up and settled before the first episode."""

from __future__ import annotations

import contextlib
import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roboeval.config.code import users_code
from roboeval.config.env_spec import EnvSpec
from roboeval.config.policy_spec import PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.engine.driver import call_model
from roboeval.engine.episode import observe
from roboeval.engine.seeds import seed_globals
from roboeval.errors import ConfigError, DivergedError, EnvError, UserCodeError, first_line, suggest
from roboeval.policy.actions import ActionDecoder, is_scores
from roboeval.policy.feeder import Feeder
from roboeval.policy.fit import fit_outputs
from roboeval.policy.protocol import Arrays, Backend
from roboeval.sim.env import Env, StepResult
from roboeval.sim.simulation import start_hash

log = logging.getLogger(__name__)

_SEEDS_TO_TRY = 5
_CALLS_TO_MEASURE = 7


@dataclass(frozen=True)
class WarmUp:
    seconds: float
    """For all of it: the first frames, a few model calls and one step."""
    gives_success: bool
    call_ms: float | None
    """A warm model call, if the latency is to be `measured`."""


def check_cameras(cameras: Sequence[str], env: EnvSpec) -> None:
    for camera in cameras:
        if camera not in env.cameras:
            raise ConfigError(f"Unknown camera '{camera}'. {suggest(camera, env.cameras)}")


def warm_up(policy: Backend, env: Env, config: RolloutConfig) -> WarmUp:
    """Call the model on a real first observation, and complete its spec from the answer.

    A fault on some seeds is those episodes' result. A fault on all is bad input.
    """
    started = time.perf_counter()
    *first_seeds, last_seed = range(config.seed, config.seed + min(config.episodes, _SEEDS_TO_TRY))
    for seed in first_seeds:
        with contextlib.suppress(UserCodeError):
            inputs, gives_success = _try(policy, env, seed, config.batch_size)
            break
    else:
        inputs, gives_success = _try(policy, env, last_seed, config.batch_size)
    call_ms = None
    if config.latency_ms == "measured":
        replies = (call_model(policy, [inputs])[0] for _ in range(_CALLS_TO_MEASURE))
        call_ms = 1000 * statistics.median(reply.copy_s + reply.model_s for reply in replies)
    return WarmUp(time.perf_counter() - started, gives_success, call_ms)


def _try(policy: Backend, env: Env, seed: int, batch_size: int) -> tuple[Arrays, bool]:
    with users_code("Resetting the environment"):
        at_reset = _check_reset(env, seed)
        feeder = Feeder(policy.spec, env.spec, seed=0)
        feeder.push(0, *observe(env, feeder.needs(0)))
        inputs = feeder.inputs()
    shapes = ", ".join(f"{name} {value.dtype}{list(value.shape)}" for name, value in inputs.items())
    with users_code(f"Calling the model with {shapes}"):
        policy.wanted = None
        policy.reset(0)
        outputs = _predict(policy, inputs)
        policy.spec = fit_outputs(policy.spec, outputs, env.spec)
        policy.wanted = policy.spec.outputs
        _find_state(policy, inputs)
    if batch_size > 1:
        _check_batching(policy, inputs, batch_size)
    mask = env.read([key for key in [policy.spec.action.mask] if key])
    action = ActionDecoder(policy.spec, env.spec, seed=0).chunk(outputs, 0, mask)[0]
    _check_can_sample(policy.spec, outputs, env.spec)
    # A policy that is merely bad is a result, so its faults are left for the episodes.
    with users_code("Stepping the environment"), contextlib.suppress(DivergedError):
        result = env.step(np.where(np.isfinite(action), action, 0))
        _check_result(result)
        return inputs, result.success is not None or at_reset is not None
    return inputs, at_reset is not None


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


def _check_reset(env: Env, seed: int) -> bool | None:
    hashes = set()
    for _ in range(2):
        seed_globals(seed)
        success: bool | None = getattr(env.reset(seed), "success", None)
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


def _find_state(policy: Backend, inputs: Arrays) -> None:
    policy.reset(0)
    # Other inputs come in between, or a model that only remembers its inputs would seem the same.
    first, _, second = (_predict(policy, each) for each in (inputs, _nudged(inputs), inputs))
    stateful = policy.holds_state() or not _agree(first, second)
    if stateful and policy.spec.stateful is False:
        raise ConfigError(
            "policy.stateful is false, but the model keeps state or draws random numbers."
        )
    policy.spec = policy.spec.model_copy(update={"stateful": policy.spec.stateful or stateful})
    policy.reset(0)
    if not _agree(first, _predict(policy, inputs)):
        log.warning(
            "After a reset the policy answered the same inputs differently, so episodes depend on "
            "each other or on chance. Its reset(seed) must clear all state and seed all randomness."
        )


def _check_batching(policy: Backend, inputs: Arrays, size: int) -> None:
    fixed = any(port.shape and port.shape[0] for port in (policy.info.inputs or {}).values())
    problem = "keeps state or randomness of its own" if policy.spec.stateful else None
    problem = problem or ("has a fixed batch size" if fixed else None)
    if problem is None:
        rows = [inputs, *[_nudged(inputs)] * (size - 1)]
        alone = [_predict(policy, each) for each in rows[:2]]
        try:
            together = _predict(
                policy, {k: np.concatenate([row[k] for row in rows]) for k in inputs}
            )
            split = [
                {k: value[at : at + 1] for k, value in together.items()} for at in (0, size - 1)
            ]
            # Looser than elsewhere, as a GPU chooses other kernels for another batch.
            alike = (
                a[k].shape == b[k].shape and np.allclose(a[k], b[k], 2e-2, 2e-2, equal_nan=True)
                for a, b in zip(alone, split, strict=True)
                for k in a
            )
            problem = None if all(alike) else "answers differently in a batch"
        except Exception as error:
            problem = f"fails on a batch of {size} ({first_line(error)})"
    if problem:
        raise ConfigError(f"This policy {problem}, so it can't use --batch-size. Use --workers.")


def _nudged(inputs: Arrays) -> Arrays:
    return {k: 0.9 * v + 0.01 if v.dtype.kind == "f" else v for k, v in inputs.items()}


def _predict(policy: Backend, inputs: Arrays) -> Arrays:
    seed_globals(0)
    copies = {name: value.copy() for name, value in inputs.items()}
    outputs = policy.predict(policy.to_device(copies))
    return {name: np.array(value) for name, value in outputs.items()}


def _agree(first: Arrays, second: Arrays) -> bool:
    """Within the rounding by which GPU kernels and a JIT's passes differ."""
    return all(np.allclose(first[k], second[k], 1e-4, 1e-5, equal_nan=True) for k in second)
