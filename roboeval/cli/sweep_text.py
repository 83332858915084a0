"""The standings of a sweep, for a terminal."""

from __future__ import annotations

from tabulate import tabulate

from roboeval.messages import first_line, percent_range, printable
from roboeval.store.run import Run
from roboeval.sweep.grid import Cell
from roboeval.sweep.race import Outcome
from roboeval.sweep.sweep import Sweep


def describe_cell(cell: Cell, run: Run) -> str:
    """One line, for a watch to print as each cell ends."""
    row = _row(cell, run)
    label = row.pop("")
    return f"{label}: " + ", ".join(f"{name} {value}" for name, value in row.items())


def describe_grid(sweep: Sweep) -> str:
    rows = [_row(cell, run) for cell, run in sweep.runs.items()]
    return tabulate(rows, "keys", disable_numparse=True) + _left_out(sweep)


def describe_race(sweep: Sweep, outcome: Outcome) -> str:
    names = ", ".join(printable(cell.label) for cell in outcome.standing)
    if len(outcome.standing) > 1:
        kept, ending = "tied", f"Still tied at the budget: {names}"
    elif sweep.failures:  # What wasn't run wasn't beaten.
        kept, ending = "remains", f"{names or 'No cell'} remains"
    else:
        kept, ending = "winner", f"{names} wins"
    results = dict.fromkeys(outcome.standing, kept) | dict.fromkeys(outcome.dropped, "dropped")
    rows = []
    for cell, run in sweep.runs.items():
        row = _row(cell, run)
        del row["95% interval"]  # It assumes a number of episodes that was fixed beforehand.
        rows.append(row | {"race": results.get(cell, "left out")})
    used = sum(len(run.episodes) for run in sweep.runs.values())
    table = tabulate(rows, "keys", disable_numparse=True)
    return f"{table}\n\n{ending}, after {used} episodes in all.{_left_out(sweep)}"


def _left_out(sweep: Sweep) -> str:
    lines = [printable(f"{each.label}: {first_line(each.error)}") for each in sweep.failures]
    return "\n  ".join(["\n\nLeft out:", *lines]) if lines else ""


def _row(cell: Cell, run: Run) -> dict[str, object]:
    score = run.score
    return {
        "": printable(cell.label),
        "episodes": score.episodes,
        "success": "-" if score.success_rate is None else f"{score.success_rate:.1%}",
        "95% interval": percent_range(score.success_ci95) if score.success_ci95 else "-",
        "reward": f"{run.avg_reward:.6g}" + (" (cut short)" if score.not_ok else ""),
        "not ok": score.not_ok,
    }
