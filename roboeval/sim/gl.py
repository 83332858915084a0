"""OpenGL contexts that need no display."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from typing import Any

import mujoco

from roboeval.errors import RenderError
from roboeval.messages import first_line

MESA_INSTALL = "apt-get install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libopengl0 libglib2.0-0"
_SOFTWARE_RENDERERS = ("llvmpipe", "softpipe", "swrast", "software", "gdi generic")


def make_way_for_mesa() -> None:
    """Triton, which CUDA builds of torch import on demand, has an LLVM of its own. If Mesa's is
    loaded first, importing Triton ends the process with a segmentation fault."""
    if sys.platform == "linux" and importlib.util.find_spec("triton"):
        importlib.import_module("triton")


def open_context(width: int, height: int) -> Any:
    """A new, current context: EGL on Linux, unless MUJOCO_GL names another back end."""
    make_way_for_mesa()
    try:
        if sys.platform == "linux" and os.environ.get("MUJOCO_GL", "") in ("", "egl"):
            from mujoco.egl import GLContext
        else:
            GLContext = mujoco.GLContext
        context = GLContext(width, height)
        context.make_current()
        if not getattr(context, "_context", True):  # GLFW only warns.
            raise RuntimeError("no window could be opened")
    except Exception as error:  # Each back end fails in its own way, even with AttributeError.
        raise RenderError(
            f"OpenGL isn't available ({first_line(error)}). On Debian or Ubuntu run "
            f"`sudo {MESA_INSTALL}`, or set MUJOCO_GL to a back end that works here. "
            "A policy that uses no camera runs without OpenGL if you pass --no-video."
        ) from error
    return context


@functools.cache
def renderer_name() -> str:
    """The driver that draws this process's frames."""
    context = open_context(16, 16)
    from OpenGL import GL  # Only now: the context decides which platform PyOpenGL binds to.

    name = str(GL.glGetString(GL.GL_RENDERER).decode())
    context.free()
    return name


def is_software() -> bool:
    return any(name in renderer_name().lower() for name in _SOFTWARE_RENDERERS)
