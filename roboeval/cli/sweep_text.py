"""The standings of a sweep, for a terminal."""

from __future__ import annotations

from collections.abc import Mapping

from tabulate import tabulate

from roboeval.messages import percent_range, printable
from roboeval.store.run import Run
from roboeval.sweep.grid import Cell
from roboeval.sweep.race import Outcome


def describe_grid(runs: Mapping[Cell, Run]) -> str:
    return tabulate([_row(*item) for item in runs.items()], "keys", disable_numparse=True)


def describe_race(outcome: Outcome) -> str:
    tied, rows = len(outcome.standing) > 1, []
    for cell, run in outcome.runs.items():
        row = _row(cell, run)
        del row["95% interval"]  # It assumes a number of episodes that was fixed beforehand.
        kept = "tied" if tied else "winner"
        rows.append(row | {"race": kept if cell in outcome.standing else "dropped"})
    names = ", ".join(printable(cell.label) for cell in outcome.standing)
    ending = f"Still tied at the budget: {names}" if tied else f"{names} wins"
    used = sum(len(run.episodes) for run in outcome.runs.values())
    table = tabulate(rows, "keys", disable_numparse=True)
    return f"{table}\n\n{ending}, after {used} episodes in all."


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
