"""`roboeval list`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from roboeval.messages import printable

if TYPE_CHECKING:
    from roboeval.store.run import Run


def command(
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
    from roboeval.store.reading import readable_runs

    folder = folder or RUNS
    runs = sorted(readable_runs(folder), key=lambda run: run.started_at)
    rows = [{name: printable(cell) for name, cell in _row(run).items()} for run in runs]
    print(tabulate(rows, "keys", disable_numparse=True) if rows else f"No runs in {folder}.")


def _row(run: Run) -> dict[str, str]:
    from roboeval.cli.printing import short_path, size_text
    from roboeval.store.reading import size_of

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
