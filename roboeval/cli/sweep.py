"""`roboeval sweep`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from roboeval.cli import options as shared
from roboeval.errors import ConfigError

if TYPE_CHECKING:
    from roboeval.store.run import Run
    from roboeval.sweep.grid import Cell

_OWN_FLAGS = ("checkpoints", "vary", "race", "round_size", "watch", "until_idle", "out", "config")


def command(
    checkpoints: Annotated[
        list[str], Argument(metavar="CKPT...", help="Names, paths, globs or training runs.")
    ],
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="A config key and its values; repeat to cross more."),
    ] = None,
    episodes: Annotated[
        int | None, Option(metavar="N", help="For each cell; in a race, at most. [default: 5]")
    ] = None,
    race: Annotated[bool, Option("--race", help="Drop cells once they are shown worse.")] = False,
    round_size: Annotated[int, Option(metavar="N", min=1, help="Episodes in a race's round.")] = 5,
    watch: Annotated[bool, Option("--watch", help="Follow one live training run.")] = False,
    until_idle: Annotated[
        float | None, Option(metavar="S", min=0, help="Stop watching after S quiet seconds.")
    ] = None,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="DIR", help="[default: sweep/ beside the checkpoints' runs]"),
    ] = None,
    camera: Annotated[
        list[str] | None, Option(metavar="NAME", help="A camera to film. [default: none]")
    ] = None,
    env: shared.Env = None,
    config: shared.Config = None,
    seed: shared.Seed = None,
    max_steps: shared.MaxSteps = None,
    stop_on_success: shared.StopOnSuccess = None,
    backend: shared.Backend = None,
    device: shared.Device = None,
    trust_checkpoint: shared.Trust = None,
    workers: shared.Workers = None,
    threads: shared.Threads = None,
    ray: shared.Ray = None,
) -> None:
    """Run checkpoints crossed with config values, on shared seeds. Run it again to resume.

    \b
    Example:
      roboeval sweep 'demo:*' --race --episodes 100 --workers auto
    """
    options = shared.given(locals(), leave_out=_OWN_FLAGS)
    if watch and (race or len(checkpoints) > 1 or not Path(checkpoints[0]).is_dir()):
        raise ConfigError("--watch takes one training run's folder, and can't race.")
    if until_idle is not None and not watch:
        raise ConfigError("--until-idle is for --watch.")
    from roboeval.cli.sweep_text import describe_grid, describe_race
    from roboeval.engine.crew import Crew
    from roboeval.engine.request import results_folder
    from roboeval.policy.checkpoint import Checkpoint
    from roboeval.policy.lookup import find_checkpoints
    from roboeval.sweep.grid import Grid, check_settings, parse_axes
    from roboeval.sweep.race import run_race
    from roboeval.sweep.watch import follow

    found = [] if watch else find_checkpoints(checkpoints, backend)
    folder = out or (Path(checkpoints[0]) if watch else results_folder(found[0])) / "sweep"
    grid = Grid(config, options, parse_axes(vary or []), folder)
    runs: dict[Cell, Run] = {}
    with Crew() as crew:

        def evaluate(*some: Checkpoint) -> None:
            cells = grid.cells(some)
            if not runs:
                check_settings(cells, crew)
            runs.update({cell: cell.run(crew, cell.episodes) for cell in cells})
            print(describe_grid(runs), _write_report(runs, folder), sep="\n\n", flush=True)

        if watch:
            follow(Path(checkpoints[0]), backend, evaluate, until_idle)
        elif race:
            outcome = run_race(grid.cells(found), crew, round_size)
            runs = outcome.runs
            print(describe_race(outcome), _write_report(runs, folder), sep="\n\n")
        else:
            evaluate(*found)
    raise Exit(any(run.score.not_ok for run in runs.values()))


def _write_report(runs: Mapping[Cell, Run], folder: Path) -> str:
    from roboeval.analysis.comparison import compare_runs
    from roboeval.analysis.report.page import write_report
    from roboeval.cli.printing import short_path
    from roboeval.sweep.grid import warn_of_edits

    warn_of_edits(runs.values())
    comparison = compare_runs(list(runs.values()), None, [cell.label for cell in runs])
    page = write_report(list(runs.values()), comparison, folder / "report.html")
    return f"report  {short_path(page)}"
