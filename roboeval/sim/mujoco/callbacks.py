"""MuJoCo's callbacks (`set_mjcb_control` and its kin), of which a process has one set.

Videos and batches need several copies of an environment. Each would take the callbacks from the
last, and no model compiles while a Python callback is set. So an environment's callbacks are set
only while one of its own methods runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import mujoco

from roboeval.errors import EnvError

Callbacks = Mapping[str, Any]
"""By MuJoCo's name, such as `mjcb_control`. One that isn't set is None or left out."""

_NAMES = [name.removeprefix("get_") for name in dir(mujoco) if name.startswith("get_mjcb_")]
_ENV_METHODS = ("reset", "step", "read", "render", "snapshot", "restore", "rest_action", "close")


def installed() -> Callbacks:
    """The callbacks that are set now."""
    callbacks = {name: getattr(mujoco, f"get_{name}")() for name in _NAMES}
    return {name: callback for name, callback in callbacks.items() if callback is not None}


def _install(callbacks: Callbacks) -> None:
    for name in _NAMES:
        getattr(mujoco, f"set_{name}")(callbacks.get(name))


@contextmanager
def set_aside() -> Iterator[dict[str, Any]]:
    """Undo a block's changes to the callbacks. If it made any, the dict ends up with its own.

    MuJoCo's compiler says only "Python exception raised" of a callback, so this names it.
    """
    found = installed()
    own: dict[str, Any] = {}
    try:
        yield own
    except (ValueError, EnvError) as error:
        if "Python exception raised" in str(error) and (names := list(installed())):
            raise EnvError(
                f"MuJoCo can't compile a model while mujoco.set_{names[0]} has set a Python "
                "callback. Set it in the environment, after its model is compiled, or use "
                "@MujocoTask.each_substep instead."
            ) from error
        raise
    finally:
        if (now := installed()) != found:
            own.update({name: now.get(name) for name in _NAMES})  # Clearing one counts too.
            _install(found)


def confine(env: object, own: Callbacks) -> None:
    """Have an environment's own callbacks set while its methods run, and only then."""
    if not own:
        return
    running = False

    def with_callbacks(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal own, running
            if running:
                return method(*args, **kwargs)
            outer, running = installed(), True
            _install(own)
            try:
                return method(*args, **kwargs)
            finally:
                own, running = installed(), False
                _install(outer)

        return call

    for name in _ENV_METHODS:
        if method := getattr(env, name, None):
            setattr(env, name, with_callbacks(method))
