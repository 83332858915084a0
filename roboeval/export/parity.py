"""Are two checkpoints the same policy?"""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from roboeval.analysis.comparison import compare_runs
from roboeval.analysis.results import Comparison
from roboeval.config.policy_spec import SOURCES, PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.engine.execution import Crew
from roboeval.engine.request import Request
from roboeval.engine.runner import run_request
from roboeval.errors import ConfigError
from roboeval.export.findings import ClosedLoop, Parity, Side
from roboeval.export.open_loop import compare_outputs, input_names
from roboeval.export.subject import Subject
from roboeval.export.verdict import SIDES, Tolerance, Verdict
from roboeval.policy.checkpoint import Checkpoint
from roboeval.policy.inspection import count_parameters
from roboeval.policy.loading import open_policy
from roboeval.policy.protocol import Arrays, Backend, Port
from roboeval.store import layout
from roboeval.store.episode import read_trajectory
from roboeval.store.run import Run

log = logging.getLogger(__name__)

_SHARED_KEYS = ("env", "env_kwargs", "seed", "max_steps", "action_steps", "stop_on_success")
_NEGLIGIBLE_REWARD = 1e-3
"""As a share of the reward. Rounding can shift every episode the same way, by next to nothing."""


def check_parity(
    a: Subject, rows: Arrays, b: Request, tolerance: Tolerance, episodes: int
) -> Parity:
    checkpoint = b.source
    if not isinstance(checkpoint, Checkpoint):
        raise ConfigError("A remote policy can't be checked for parity.")
    shared = a.config.model_dump(
        include={*_SHARED_KEYS, "success_rule", "threads", "latency_ms", "ensemble_decay"}
    )
    config = b.config.model_copy(update=shared | {"no_video": True})
    log.info("giving both models the same %d inputs", len(next(iter(rows.values()))))
    with closing(open_policy(checkpoint, config)) as policy:
        verdict = compare_outputs(a, policy, rows, tolerance)
        sides = _side(a.policy, a.checkpoint), _side(policy, checkpoint)
        config = _with_spec(config, a, policy, verdict)
    _compare_sizes(*sides, verdict)
    closed_loop = None
    if a.rig is None:
        verdict.notes.append("There is no environment, so no episodes were run. Give --env.")
    elif (
        episodes
        and all(error.max_abs_error is not None for error in verdict.errors)
        and verdict.errors
    ):
        requests = Request(a.checkpoint, a.config), Request(checkpoint, config)
        closed_loop = _closed_loop(requests, episodes, tolerance, verdict)
    return Parity(
        passed=not verdict.failures,
        a=sides[0],
        b=sides[1],
        inputs={name: str(Port((None, *v.shape[1:]), v.dtype.name)) for name, v in rows.items()},
        rows=len(next(iter(rows.values()))),
        recorded=a.rig is not None,
        open_loop=verdict.errors,
        closed_loop=closed_loop,
        failures=verdict.failures,
        notes=verdict.notes,
    )


def _side(policy: Backend, checkpoint: Checkpoint) -> Side:
    return Side(
        path=checkpoint.reference,
        backend=policy.info.backend,
        device=policy.info.device,
        parameters=count_parameters(policy, checkpoint),
        details=dict(policy.info.details),
    )


def _compare_sizes(a: Side, b: Side, verdict: Verdict) -> None:
    if a.parameters == b.parameters or None in (a.parameters, b.parameters):
        return
    if a.backend == b.backend == "torch":
        verdict.failures.append(f"They have {a.parameters:,} and {b.parameters:,} parameters.")
    else:
        verdict.notes.append(
            "ONNX counts buffers and constants as parameters, and drops unused ones."
        )


def _with_spec(config: RolloutConfig, a: Subject, b: Backend, verdict: Verdict) -> RolloutConfig:
    """A file that someone else exported has no spec, and borrows the first model's."""
    spec = a.policy.spec
    names = input_names(list(spec.inputs), b)
    if not b.spec.inputs and spec.inputs and names:
        borrowed = {
            "inputs": {names[name]: spec.inputs[name] for name in names},
            "action": spec.action.model_copy(update={"output": (), "deterministic_output": ()}),
        }
        return config.model_copy(update={"policy": b.spec.model_copy(update=borrowed)})
    if different := _spec_differences(spec, b.spec, names or {}):
        verdict.failures.append(f"The two specs differ in {', '.join(different)}.")
    return config


def _spec_differences(a: PolicySpec, b: PolicySpec, names: Mapping[str, str]) -> list[str]:
    """The open loop feeds both from the first's spec, so it can't see these."""
    keys = ("first_row", "normalize", "clip")
    found = [f"action.{key}" for key in keys if getattr(a.action, key) != getattr(b.action, key)]
    for name, other in names.items():
        if theirs := b.inputs.get(other):
            # Some are filled in only when a spec meets its environment.
            unsettled = {"dtype", "shape", "previous_output", *(() if theirs.sources else SOURCES)}
            ours = a.inputs[name].model_dump(exclude=unsettled)
            found += [
                f"{name}.{key}"
                for key, v in theirs.model_dump(exclude=unsettled).items()
                if v != ours[key]
            ]
    return found


def _closed_loop(
    requests: tuple[Request, Request], episodes: int, tolerance: Tolerance, verdict: Verdict
) -> ClosedLoop:
    with tempfile.TemporaryDirectory() as scratch, Crew() as crew:
        runs = []
        for side, request in zip(SIDES, requests, strict=True):
            log.info("running %d episodes with the %s model", episodes, side)
            changes = {"episodes": episodes, "out": Path(scratch, side), "workers": 1}
            runs.append(
                run_request(
                    Request(request.source, request.config.model_copy(update=changes)), crew
                )
            )
        comparison = compare_runs(runs, None, labels=SIDES)
        partings = {e.seed or 0: _parting(runs, e.index, tolerance) for e in runs[0].episodes}
    for side, run in zip(SIDES, runs, strict=True):
        faulty = [e for e in run.episodes if e.status in ("invalid_action", "error", "timeout")]
        if faulty:
            verdict.failures.append(
                f"With the {side} model, on seed {faulty[0].seed}: {faulty[0].error}"
            )
    if any(step is not None for step in partings.values()):
        verdict.failures += _closed_loop_failures(comparison)
    return ClosedLoop(comparison=comparison, first_parting_step=partings)


def _parting(runs: list[Run], index: int, tolerance: Tolerance) -> int | None:
    a, b = (read_trajectory(run.path / layout.episode_name(index))["action"] for run in runs)
    shared = min(len(a), len(b))
    apart = np.flatnonzero(tolerance.exceeded(a[:shared], b[:shared]).any(axis=1))
    return int(apart[0]) if len(apart) else None if len(a) == len(b) else shared


def _closed_loop_failures(comparison: Comparison) -> list[str]:
    """Chaotic tasks drift apart from rounding alone, so only the statistics can fail them."""
    first, pair = comparison.runs[0], comparison.pairs[0]
    tiny = pair.metric != "success" and abs(pair.difference) < _NEGLIGIBLE_REWARD * abs(
        first.avg_reward or 0
    )
    if pair.verdict != "undecided" and not tiny:
        return [f"Their episodes differ significantly in {pair.metric} (p = {pair.p_value:.2g})."]
    return []
