"""`roboeval list`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

if TYPE_CHECKING:
    from roboeval.store.run import Run

_HEADERS = (
    "checkpoint",
    "task",
    "episodes",
    "success",
    "control rate",
    "date",
    "status",
    "size",
    "folder",
)


def command(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="A folder or an archive.")] = Path(
        "runs"
    ),
) -> None:
    """List runs, oldest first. The control rate is the steps a second that the loop reached.

    \b
    Example:
      roboeval list runs/demo
    """
    from tabulate import tabulate

    from roboeval.errors import printable
    from roboeval.store.reading import readable_runs

    runs = sorted(readable_runs(folder), key=lambda run: run.started_at)
    rows = [[printable(cell) for cell in _row(run)] for run in runs]
    print(tabulate(rows, _HEADERS, disable_numparse=True) if rows else f"No runs in {folder}.")


def _row(run: Run) -> list[str]:
    from roboeval.cli.printing import short_path, size_text
    from roboeval.store.reading import size_of

    task = run.manifest.config["env"] if run.manifest else "-"
    planned = run.manifest.config["episodes"] if run.manifest else len(run.episodes)
    step_ms = run.timing.all_steps_ms.loop_total.mean if run.timing else None
    rule = " (final)" if run.manifest and run.manifest.config["success_rule"] == "final" else ""
    faults = len(run.episodes) - run.score.statuses.get("ok", 0)
    return [
        run.label,
        Path(task).name if ".py:" in task else task,
        str(planned) if planned == len(run.episodes) else f"{len(run.episodes)} of {planned}",
        "-" if run.success_rate is None else f"{run.success_rate:.1%}{rule}",
        f"{1000 / step_ms:.0f} Hz" if step_ms else "-",
        f"{run.started_at.astimezone():%Y-%m-%d %H:%M}",
        run.status + f", {faults} not ok" * bool(faults),
        size_text(size_of(run)),
        short_path(run.path),
    ]
