"""`roboeval restore`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    file: Annotated[Path, Argument(metavar="FILE.zip")],
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="Where the runs go.")],
) -> None:
    """Unpack an archive, checking every file. Nothing is overwritten.

    \b
    Example:
      roboeval restore old.zip -o runs/restored
    """
    from roboeval.cli.printing import short_path
    from roboeval.store.restore import restore

    for folder in restore(file, out):
        print(short_path(folder))
