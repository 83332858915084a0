"""`roboeval render`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from roboeval.cli import options as shared


def command(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")],
    camera: Annotated[list[str], Option(metavar="NAME", help="A camera; repeat for more.")],
    episode: Annotated[
        list[int] | None, Option(metavar="I", help="An episode; repeat for more. [default: all]")
    ] = None,
    env: Annotated[
        str | None, Option(metavar="FILE:CLASS", help="The run's task, if its file has moved.")
    ] = None,
    video_size: shared.VideoSize = None,
    video_fps: shared.VideoFps = None,
    video_quality: shared.VideoQuality = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing videos.")] = False,
) -> None:
    """Film a finished run from another camera, without its policy.

    \b
    Example:
      roboeval render runs/demo/rollout-step83124-front-5x-20260403-090744 --camera angle
    """
    options = shared.given(locals(), leave_out=("run", "episode", "overwrite"))
    from roboeval.engine.rerender import render_run

    for path in render_run(run, options, episode, overwrite):
        print(path)
