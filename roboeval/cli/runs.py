"""`roboeval list`, `archive`, `verify` and `restore`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from roboeval.errors import counted, printable

if TYPE_CHECKING:
    from roboeval.store.run import Run


def list_command(
    folder: Annotated[
        Path | None, Argument(metavar="[DIR]", help="A folder or an archive. [default: runs]")
    ] = None,
) -> None:
    """List runs, oldest first. The control rate is the steps a second that the loop reached.

    \b
    Example:
      roboeval list runs/demo
    """
    from tabulate import tabulate

    from roboeval.config.rollout import RUNS
    from roboeval.store.run import readable_runs

    folder = folder or RUNS
    runs = sorted(readable_runs(folder), key=lambda run: run.started_at)
    rows = [{name: printable(cell) for name, cell in _row(run).items()} for run in runs]
    print(tabulate(rows, "keys", disable_numparse=True) if rows else f"No runs in {folder}.")


def _row(run: Run) -> dict[str, str]:
    from roboeval.cli.printing import short_path, size_text
    from roboeval.store.run import size_of

    config, done = run.manifest.config if run.manifest else {}, len(run.episodes)
    planned, not_ok = config.get("episodes", done), run.score.not_ok
    step_ms = run.timing.all_steps_ms.loop_total.mean if run.timing else None
    rule = " (final)" if config.get("success_rule") == "final" else ""
    return {
        "checkpoint": run.label,
        "task": run.manifest.task if run.manifest else "-",
        "episodes": str(done) if done == planned else f"{done} of {planned}",
        "success": "-" if run.success_rate is None else f"{run.success_rate:.1%}{rule}",
        "control rate": f"{1000 / step_ms:.0f} Hz" if step_ms else "-",
        "date": f"{run.started_at.astimezone():%Y-%m-%d %H:%M}",
        "status": f"{run.status}, {not_ok} not ok" if not_ok else run.status,
        "size": size_text(size_of(run)),
        "folder": short_path(run.path),
    }


def archive_command(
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
    from roboeval.store.archive import archive, runs_to_archive

    chosen = runs_to_archive(runs, older_than)
    packed = archive(
        chosen, out, videos=not no_video, checkpoints=include_checkpoint, remove=remove
    )
    size = size_text(out.stat().st_size)
    print(f"{out}: {counted(len(chosen), 'run')}, {counted(packed.files, 'file')}, {size}")
    if remove:
        print(f"Verified it, and removed {packed.removed} files.")


def verify_command(file: Annotated[Path, Argument(metavar="FILE.zip")]) -> None:
    """Check every file in an archive against its SHA-256.

    \b
    Example:
      roboeval verify old.zip
    """
    from roboeval.store.archive import verify

    print(f"{file}: all {len(verify(file))} files are intact.")


def restore_command(
    file: Annotated[Path, Argument(metavar="FILE.zip")],
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="Where the runs go.")],
) -> None:
    """Unpack an archive, checking every file. Nothing is overwritten.

    \b
    Example:
      roboeval restore old.zip -o runs/restored
    """
    from roboeval.cli.printing import short_path
    from roboeval.store.archive import restore

    for folder in restore(file, out):
        print(short_path(folder))
