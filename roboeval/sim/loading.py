"""From the value of `--env` to an environment."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from roboeval.config.code import load_object, names_a_file, users_code
from roboeval.config.env_spec import EnvSpec
from roboeval.errors import EnvError, suggest
from roboeval.sim.demo_transfer.task import DemoTransfer
from roboeval.sim.env import Env

DEMO_TASK = "demo-transfer"
_ENV_MEMBERS = ("spec", "reset", "step", "read", "render", "close")


def make_env(name: str, kwargs: Mapping[str, Any]) -> Env:
    if name == DEMO_TASK:
        factory = DemoTransfer
    elif names_a_file(name):
        factory = load_object(name)
    else:
        raise EnvError(f"Unknown environment '{name}'. {suggest(name, [DEMO_TASK])}")
    with users_code(f"Making the environment {name}"):
        env: Env = factory(**kwargs)
        missing = [member for member in _ENV_MEMBERS if member not in dir(env)]
        if missing:
            raise EnvError(
                f"{name} isn't an environment: it lacks {', '.join(missing)}. "
                "Subclass roboeval.MujocoTask, or follow roboeval.Env."
            )
        if not isinstance(env.spec, EnvSpec):
            raise EnvError(f"The `spec` of {name} must be a roboeval.EnvSpec.")
    return env
