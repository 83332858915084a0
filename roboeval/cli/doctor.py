"""`roboeval doctor`."""

from __future__ import annotations

from typer import Exit


def command() -> None:
    """Check OpenGL, ffmpeg, CUDA and clashing wheels, and give the fix for each problem.

    \b
    Example:
      roboeval doctor
    """
    from roboeval.engine.doctor import examine

    failed = False
    for name, finding in examine():
        print(f"{finding.level:<8} {name:<13} {finding.detail}")
        if finding.fix:
            print(f"{'':<22} {finding.fix}")
        failed |= finding.level == "problem"
    raise Exit(failed)
