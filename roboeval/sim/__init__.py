"""Environments, their cameras, and videos drawn from recorded states."""

import importlib
import os

from roboeval.errors import RenderError, first_line

try:
    importlib.import_module("mujoco")
except (RuntimeError, AttributeError, OSError) as error:  # It loads the back end as it is imported.
    if not os.environ.get("MUJOCO_GL"):
        raise
    raise RenderError(
        f"MUJOCO_GL={os.environ['MUJOCO_GL']} doesn't work here ({first_line(error)}). Unset it, "
        "and a back end is chosen for you."
    ) from None
