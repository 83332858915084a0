"""Finding the best cell with as few episodes as the evidence allows."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from roboeval.analysis.matching import match
from roboeval.analysis.sequential import survivors
from roboeval.engine.crew import Crew
from roboeval.errors import ConfigError, RunFailedError
from roboeval.store.run import Run
from roboeval.sweep.grid import Cell, check_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    runs: dict[Cell, Run]
    standing: list[Cell]
    """The winner, or those that were still tied when the budget ran out."""


def run_race(cells: Sequence[Cell], crew: Crew, round_size: int) -> Outcome:
    if len(cells) < 2:
        raise ConfigError("A race needs two checkpoints or settings at least.")
    check_settings(cells, crew)
    runs: dict[Cell, Run] = {}

    def record(a: Cell, b: Cell) -> tuple[int, int]:
        matched = match(runs[a], runs[b])
        if not matched.paired:
            raise RunFailedError(f"{a.label} and {b.label} start differently, so they can't race.")
        if len(matched.a) == 1 and matched.has_repeats:
            raise RunFailedError("Every seed gives the same episode, so a race can show nothing.")
        wins, losses = map(len, matched.sole_successes())
        # Where starts repeat, the distinct ones count only while they agree with the rates.
        return (wins, losses) if (losses - wins) * matched.difference("success") >= 0 else (0, 0)

    alive, episodes, budget = list(cells), 0, cells[0].episodes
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
    if run.score.unsettled:
        raise RunFailedError(
            f"{cell.label} has episodes that ended in an error or a timeout, so the race stops. "
            "The same command runs those again, and carries on."
        )
    if run.success_rate is None:
        raise RunFailedError("A race needs a success signal, and this environment gives none.")
    return run
