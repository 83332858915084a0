"""`roboeval verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument


def command(file: Annotated[Path, Argument(metavar="FILE.zip")]) -> None:
    """Check every file in an archive against its SHA-256.

    \b
    Example:
      roboeval verify old.zip
    """
    from roboeval.store.restore import verify

    print(f"{file}: all {len(verify(file))} files are intact.")
