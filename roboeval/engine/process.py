"""Running the user's code in a process that may be the user's own, and cleaning up after it."""

from __future__ import annotations

import logging
import os
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from typing import Any

import numpy as np

from roboeval.errors import RoboevalError
from roboeval.sim.env import Env
from roboeval.sim.loading import make_env
from roboeval.sim.mujoco import gl
from roboeval.user_code import keeping_search_path, users_code

log = logging.getLogger(__name__)


@contextmanager
def leaving_as_found() -> Iterator[None]:
    """Put back the working folder, `sys.path`, the OpenGL context and the global generators."""
    with ExitStack() as undo:
        undo.enter_context(chdir(os.getcwd()))
        undo.enter_context(keeping_search_path())
        undo.enter_context(gl.keeping_context())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):  # An environment may use it, whatever the policy.
            undo.callback(torch.set_rng_state, torch.get_rng_state())
        yield


@contextmanager
def opened_env(name: str, kwargs: Mapping[str, Any]) -> Iterator[Env]:
    """An environment that is closed afterwards. If that fails, the results still stand."""
    env = make_env(name, kwargs)
    try:
        yield env
    finally:
        try:
            with users_code("Closing the environment"):
                env.close()
        except RoboevalError as error:
            log.warning("%s", error)
