"""Finding the best cell with as few episodes as the evidence allows."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from roboeval.analysis.pairs import match
from roboeval.analysis.sequential import survivors
from roboeval.engine.execution import Crew
from roboeval.errors import RunFailedError
from roboeval.store.run import Run
from roboeval.sweep.grid import Cell

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    runs: dict[Cell, Run]
    standing: list[Cell]
    """The winner, or those that were still tied when the budget ran out."""


def race(cells: Sequence[Cell], crew: Crew, budget: int, round_size: int) -> Outcome:
    runs: dict[Cell, Run] = {}

    def record(a: Cell, b: Cell) -> tuple[int, int]:
        matched = match(runs[a], runs[b])
        if not matched.paired:
            raise RunFailedError(f"{a.label} and {b.label} start differently, so they can't race.")
        if len(matched.a) == 1 and matched.has_repeats:
            raise RunFailedError("Every seed gives the same episode, so a race can show nothing.")
        wins, losses = matched.only_wins()
        # Where starts repeat, the distinct ones count only while they agree with the rates.
        return (wins, losses) if (losses - wins) * matched.difference("success") >= 0 else (0, 0)

    alive, episodes = list(cells), 0
    while len(alive) > 1 and episodes < budget:
        episodes = min(episodes + round_size, budget)
        for cell in alive:
            runs[cell] = _scored(cell, cell.run(crew, episodes, raced=True))
        standing = survivors(alive, cells, record)
        for cell in alive:
            if cell not in standing:
                log.info("%s is dropped after %d episodes", cell.label, episodes)
        alive = standing
    return Outcome(runs, alive)


def _scored(cell: Cell, run: Run) -> Run:
    if {"error", "timeout"} & run.score.statuses.keys():
        raise RunFailedError(
            f"{cell.label} has episodes that ended in an error or a timeout, so the race stops. "
            "The same command runs those again, and carries on."
        )
    if run.success_rate is None:
        raise RunFailedError("A race needs a success signal, and this environment gives none.")
    return run
