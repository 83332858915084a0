"""Running two models through the same episodes."""

from __future__ import annotations

import logging
import tempfile
from pathlib import Path

import numpy as np

from roboeval.analysis.comparison import compare_runs
from roboeval.analysis.results import Comparison
from roboeval.engine.crew import Crew
from roboeval.engine.request import Request
from roboeval.engine.runner import run_request
from roboeval.export.findings import ClosedLoop
from roboeval.export.verdict import SIDES, Tolerance, Verdict
from roboeval.store import layout
from roboeval.store.episode import read_trajectory
from roboeval.store.run import Run

log = logging.getLogger(__name__)

_NEGLIGIBLE_REWARD = 1e-3
"""As a share of the reward. Rounding can shift every episode the same way, by next to nothing."""


def compare_episodes(
    requests: tuple[Request, Request], episodes: int, tolerance: Tolerance, verdict: Verdict
) -> ClosedLoop:
    with tempfile.TemporaryDirectory() as scratch, Crew() as crew:
        runs = []
        for side, request in zip(SIDES, requests, strict=True):
            log.info("running %d episodes with the %s model", episodes, side)
            request = request.changed(episodes=episodes, out=Path(scratch, side), workers=1)
            runs.append(run_request(request, crew))
        comparison = compare_runs(runs, None, labels=SIDES)
        partings = {e.seed or 0: _parting(runs, e.index, tolerance) for e in runs[0].episodes}
    for side, run in zip(SIDES, runs, strict=True):
        if fault := next((e for e in run.episodes if e.status not in ("ok", "diverged")), None):
            verdict.failures.append(f"With the {side} model, on seed {fault.seed}: {fault.error}")
    if any(step is not None for step in partings.values()):
        verdict.failures += _significant_differences(comparison)
    return ClosedLoop(comparison=comparison, first_parting_step=partings)


def _parting(runs: list[Run], index: int, tolerance: Tolerance) -> int | None:
    a, b = (read_trajectory(run.path / layout.episode_name(index))["action"] for run in runs)
    shared = min(len(a), len(b))
    apart = np.flatnonzero(tolerance.exceeded(a[:shared], b[:shared]).any(axis=1))
    if len(apart):
        return int(apart[0])
    return None if len(a) == len(b) else shared


def _significant_differences(comparison: Comparison) -> list[str]:
    """Chaotic tasks drift apart from rounding alone, so only the statistics can fail them."""
    pair = comparison.pairs[0]
    negligible = _NEGLIGIBLE_REWARD * abs(comparison.runs[0].avg_reward or 0)
    if pair.verdict == "undecided" or (
        pair.metric != "success" and abs(pair.difference) < negligible
    ):
        return []
    return [f"Their episodes differ significantly in {pair.metric} (p = {pair.p_value:.2g})."]
