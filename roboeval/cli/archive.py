"""`roboeval archive`."""

from __future__ import annotations

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from roboeval.errors import RunFolderError
from roboeval.messages import counted


def command(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="Run folders, or folders that hold runs.")
    ],
    out: Annotated[Path, Option("--out", "-o", metavar="FILE.zip", help="A new file.")],
    no_video: Annotated[bool, Option("--no-video", help="Leave the videos out.")] = False,
    include_checkpoint: Annotated[
        bool, Option("--include-checkpoint", help="Add each run's checkpoint.")
    ] = False,
    older_than: Annotated[
        float | None, Option(metavar="DAYS", min=0, help="Only runs begun longer ago than this.")
    ] = None,
    remove: Annotated[
        bool, Option("--remove", help="Delete what was archived, once it has been verified.")
    ] = False,
) -> None:
    """Pack runs into one ordinary zip, with a SHA256SUMS file.

    \b
    Example:
      roboeval archive runs/demo --older-than 30 -o old.zip --remove
    """
    from roboeval.cli.printing import size_text
    from roboeval.store.archive import archive
    from roboeval.store.reading import load_runs

    chosen = list({run.path: run for path in runs for run in load_runs(path)}.values())
    if older_than is not None:
        now = datetime.now(UTC)
        chosen = [r for r in chosen if (now - r.started_at).total_seconds() > older_than * 86_400]
        if not chosen:
            raise RunFolderError(f"None of those runs is older than {older_than:g} days.")
    packed = archive(
        chosen, out, videos=not no_video, checkpoints=include_checkpoint, remove=remove
    )
    size = size_text(out.stat().st_size)
    print(f"{out}: {counted(len(chosen), 'run')}, {counted(packed.files, 'file')}, {size}")
    if remove:
        print(f"Verified it, and removed {packed.removed} files.")
