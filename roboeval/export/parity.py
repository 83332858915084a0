"""Are two checkpoints the same policy?"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import closing

from roboeval.analysis.comparison import check_margin
from roboeval.config.policy_spec import SOURCES, PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.engine.request import Request
from roboeval.errors import ConfigError
from roboeval.export.closed_loop import compare_episodes
from roboeval.export.findings import Parity, Side
from roboeval.export.open_loop import compare_outputs, input_names
from roboeval.export.subject import Subject, row_count, with_noise_inputs
from roboeval.export.verdict import Tolerance, Verdict
from roboeval.policy.checkpoint import Checkpoint
from roboeval.policy.inspection import count_parameters
from roboeval.policy.loading import open_policy
from roboeval.policy.protocol import Arrays, Backend, Port

log = logging.getLogger(__name__)

_MODEL_KEYS = ("ckpt", "policy", "backend", "device", "trust_checkpoint")
"""The options that say which model is loaded. All others are the first model's, for both."""


def check_margin_testable(margin: float | None, subject: Subject, episodes: int) -> None:
    """Refuse a margin where no episodes can run to answer it."""
    if margin is None:
        return
    check_margin(margin)
    if not episodes:
        raise ConfigError("--margin compares scores, so it needs --episodes above 0.")
    if subject.rig is None:
        raise ConfigError("--margin compares scores, so it needs an environment. Give --env.")


def check_parity(
    a: Subject, rows: Arrays, b: Request, tolerance: Tolerance, episodes: int, margin: float | None
) -> Parity:
    checkpoint = b.source
    if not isinstance(checkpoint, Checkpoint):
        raise ConfigError("A remote policy can't be checked for parity.")
    check_margin_testable(margin, a, episodes)
    config = a.config.model_copy(update={key: getattr(b.config, key) for key in _MODEL_KEYS})
    log.info("giving both models the same %d inputs", row_count(rows))
    with closing(open_policy(checkpoint, config)) as policy:
        verdict = compare_outputs(a, policy, rows, tolerance)
        sides = _side(a.policy, a.checkpoint), _side(policy, checkpoint)
        config = _with_spec(config, a, policy, verdict)
    _compare_sizes(*sides, verdict)
    closed_loop = scores_agree = within_margin = None
    if a.rig is None:
        verdict.notes.append("There is no environment, so no episodes were run. Give --env.")
    elif episodes and verdict.all_measured:
        models = [(a.checkpoint, a.config), (checkpoint, config)]
        closed_loop = compare_episodes(models, episodes, tolerance, margin, verdict)
        pair = closed_loop.comparison.pairs[0]
        scores_agree = not (closed_loop.differing_seeds or pair.withheld)
        within_margin = pair.within_margin
    elif margin is not None:
        verdict.failures.append("No episodes could be run, so the margin wasn't tested.")
    return Parity(
        passed=not verdict.failures,
        scores_agree=scores_agree,
        margin=margin,
        within_margin=within_margin,
        a=sides[0],
        b=sides[1],
        inputs={name: str(Port((None, *v.shape[1:]), v.dtype.name)) for name, v in rows.items()},
        rows=row_count(rows),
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
        spec = b.spec.model_copy(update=borrowed)
        if b.info.backend != "torch":
            spec = with_noise_inputs(spec, verdict.shared_noise)
        return config.model_copy(update={"policy": spec})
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
            first, second = (s.model_dump(exclude=unsettled) for s in (a.inputs[name], theirs))
            found += [f"{name}.{key}" for key in first if first[key] != second[key]]
    return found
