"""Running two models through the same episodes."""

from __future__ import annotations

import logging
import math
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from roboeval.analysis.comparison import compare_runs
from roboeval.analysis.results import Comparison
from roboeval.analysis.tables import margin_sentence
from roboeval.config.rollout import RolloutConfig
from roboeval.engine.crew import Crew
from roboeval.engine.request import Request
from roboeval.engine.runner import run_request
from roboeval.errors import ExportError, RunFailedError
from roboeval.export.findings import ClosedLoop
from roboeval.export.probed_model import with_fed_noise
from roboeval.export.verdict import SIDES, Tolerance, Verdict
from roboeval.messages import counted, listed
from roboeval.policy.checkpoint import Checkpoint
from roboeval.policy.loading import open_policy
from roboeval.store import layout
from roboeval.store.episode import Episode, read_trajectory
from roboeval.store.manifest import CheckpointRecord
from roboeval.store.run import Run

log = logging.getLogger(__name__)

_NEGLIGIBLE_REWARD = 1e-3
"""As a share of the reward. Rounding can shift every episode the same way, by next to nothing."""
_IN_THIS_PROCESS = {"workers": 1, "ray": None, "episode_timeout": None, "resume": None}


def compare_episodes(
    models: list[tuple[Checkpoint, RolloutConfig]],
    episodes: int,
    tolerance: Tolerance,
    margin: float | None,
    verdict: Verdict,
) -> ClosedLoop:
    """Run both models on the same seeds, and add what their scores show to `verdict`."""
    with tempfile.TemporaryDirectory() as scratch:
        runs = []
        for side, (checkpoint, config) in zip(SIDES, models, strict=True):
            log.info("running %d episodes with the %s model", episodes, side)
            options = {"episodes": episodes, "out": Path(scratch, side), **_IN_THIS_PROCESS}
            try:
                runs.append(
                    _run(checkpoint, config.model_copy(update=options), verdict.shared_noise)
                )
            except RunFailedError as error:  # Its advice is to resume a folder that is now gone.
                cause = error.__cause__ or error
                raise ExportError(f"The {side} model's episodes stopped: {cause}") from None
        comparison = compare_runs(runs, None, labels=SIDES, margin=margin)
        partings = {e.seed or 0: _parting(runs, e.index, tolerance) for e in runs[0].episodes}
    for side, run in zip(SIDES, runs, strict=True):
        if fault := next((e for e in run.episodes if e.status not in ("ok", "diverged")), None):
            verdict.failures.append(f"With the {side} model, on seed {fault.seed}: {fault.error}")
    differences = _outcome_differences(*runs)
    verdict.notes += [
        f"The episodes differ in {what} on {counted(len(seeds), 'seed')} of {episodes}: "
        f"{listed(seeds)}."
        for what, seeds in differences.items()
        if seeds
    ]
    pair = comparison.pairs[0]
    if pair.withheld:
        verdict.notes.append(f"There is no verdict on the scores: {pair.withheld}.")
    if margin is None:
        verdict.failures += _significant_differences(comparison)
    else:
        answer = margin_sentence(pair, margin)
        findings = verdict.notes if pair.within_margin else verdict.failures
        findings.append(f"{answer[0].upper()}{answer[1:]}.")
    return ClosedLoop(
        comparison=comparison,
        first_parting_step=partings,
        differing_seeds=sorted({seed for seeds in differences.values() for seed in seeds}),
    )


@dataclass(frozen=True)
class _LoadedRequest(Request):
    """A request to run a model that is already loaded, recorded under its checkpoint's name."""

    checkpoint: Checkpoint = field(kw_only=True)

    def record(self) -> CheckpointRecord:
        return Request(self.checkpoint, self.config).record()


def _run(
    checkpoint: Checkpoint, config: RolloutConfig, noise: Mapping[str, tuple[int, ...]]
) -> Run:
    with ExitStack() as stack:
        request = Request(checkpoint, config)
        if noise:
            policy = stack.enter_context(closing(open_policy(checkpoint, config)))
            request = _LoadedRequest(with_fed_noise(policy, noise), config, checkpoint=checkpoint)
        return run_request(request, stack.enter_context(Crew()))


def _parting(runs: list[Run], index: int, tolerance: Tolerance) -> int | None:
    a, b = (read_trajectory(run.path / layout.episode_name(index))["action"] for run in runs)
    shared = min(len(a), len(b))
    if shared:
        apart = np.flatnonzero(tolerance.exceeded(a[:shared], b[:shared]).any(axis=1))
        if len(apart):
            return int(apart[0])
    return None if len(a) == len(b) else shared


def _outcome_differences(a: Run, b: Run) -> dict[str, list[int]]:
    """The seeds on which two runs differ, for each part of an episode's outcome."""
    # Rewards that cancel out can leave an episode's sum near zero.
    floor = _NEGLIGIBLE_REWARD * abs(a.avg_reward or 0)

    def same_reward(x: Episode, y: Episode) -> bool:
        return math.isclose(x.reward or 0, y.reward or 0, rel_tol=_NEGLIGIBLE_REWARD, abs_tol=floor)

    pairs = list(zip(a.episodes, b.episodes, strict=True))
    return {
        "success": [x.seed or 0 for x, y in pairs if x.success != y.success],
        "status": [x.seed or 0 for x, y in pairs if x.status != y.status],
        "reward": [x.seed or 0 for x, y in pairs if not same_reward(x, y)],
    }


def _significant_differences(comparison: Comparison) -> list[str]:
    """Chaotic tasks drift apart from rounding alone, so only the statistics can fail them."""
    pair, first = comparison.pairs[0], comparison.runs[0]
    reward = first.avg_max_reward if pair.metric == "max_reward" else first.avg_reward
    negligible = _NEGLIGIBLE_REWARD * abs(reward or 0)
    if pair.verdict == "undecided" or (
        pair.metric != "success" and abs(pair.difference) < negligible
    ):
        return []
    return [f"Their episodes differ significantly in {pair.metric} (p = {pair.p_value:.2g})."]
