"""Tasks: what a policy is evaluated on. A plain `--env` is a suite of one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from roboeval.config.rollout import RolloutConfig
from roboeval.errors import ConfigError


@dataclass(frozen=True)
class Task:
    """A name, and a way to make the environment.

    Args:
        env: What `--env` would be.
        env_kwargs: The arguments of its constructor.
    """

    name: str
    env: str
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)


def tasks_of(config: RolloutConfig, trained_for: str | None = None) -> tuple[Task, ...]:
    """The tasks that a config asks for, or else the one that the policy was trained for."""
    if env := config.env or trained_for:
        return (Task(env, env, config.env_kwargs),)
    raise ConfigError(
        "The checkpoint doesn't say which environment it is for. Give --env: "
        "demo-transfer, a Gymnasium id or file.py:Class."
    )
