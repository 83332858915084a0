"""Settling each option that was left to the policy or the environment."""

from __future__ import annotations

import logging
from typing import Any

from roboeval.config.policy import PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.engine.schedule import delay_in_steps
from roboeval.errors import ConfigError
from roboeval.sim.env import Env
from roboeval.sim.hold import Hold

log = logging.getLogger(__name__)


def resolved(
    config: RolloutConfig, spec: PolicySpec, env: Env, control_hz: float, call_ms: float | None
) -> RolloutConfig:
    """The config with nothing left to a default that could differ on another day."""
    rows = len(range(spec.horizon or 0)[spec.action.first_row :])
    action_steps = config.action_steps or spec.action_steps or rows
    if action_steps > rows:
        after = f" (of which {rows} from first_row on)" if rows != spec.horizon else ""
        raise ConfigError(
            f"--action-steps is {action_steps}, but the model's horizon is {spec.horizon}{after}. "
            f"Use {rows} or fewer."
        )
    max_steps = config.max_steps or env.spec.max_steps
    if max_steps is None:
        raise ConfigError("The environment has no step limit. Give one with --max-steps.")
    decay = spec.ensemble_decay if config.ensemble_decay is None else config.ensemble_decay
    if decay is not None and env.spec.action_branches:
        raise ConfigError("Discrete choices can't be averaged. Drop --ensemble-decay.")
    if decay is not None and action_steps == rows:
        log.warning("At k = %d no chunks overlap, so there is nothing to ensemble.", rows)
    if not (config.no_video or env.spec.cameras):
        log.info("The environment has no camera, so nothing is filmed.")
    settled = {
        "policy": spec,
        "deterministic": spec.action.deterministic is True,
        "stochastic": spec.action.deterministic is False,
        "action_steps": action_steps,
        "max_steps": max_steps,
        "control_hz": control_hz,
        "ensemble_decay": decay,
        "camera": () if config.no_video else config.camera or env.spec.cameras[:1],
    }
    return config.model_copy(update=settled | _latency(config, env, control_hz, rows, call_ms))


def _latency(
    config: RolloutConfig, env: Env, control_hz: float, rows: int, call_ms: float | None
) -> dict[str, Any]:
    latency = float(config.latency_ms) if call_ms is None else round(call_ms, 3)
    delay, hold = delay_in_steps(latency, control_hz), config.hold or env.spec.hold
    if delay and hold is None:
        raise ConfigError(
            "Under latency the robot must sometimes hold still, and this environment doesn't say "
            "how. Give --hold repeat for position targets, or --hold zero for torques or deltas."
        )
    if delay:
        Hold(env, hold)  # Raises if it can't.
    if delay >= rows and config.latency_mode == "async":
        log.warning(
            "A chunk of %d rows is over before it arrives, %d steps late, so the robot only ever "
            "holds. --latency-mode blocking would run it.",
            rows,
            delay,
        )
    return {"latency_ms": latency, "hold": hold}
