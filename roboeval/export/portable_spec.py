"""The names and the spec that an exported file carries."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from roboeval.config.policy_spec import InputSpec, PolicySpec
from roboeval.export.subject import Subject
from roboeval.policy.protocol import ONLY_OUTPUT


def output_names(own: list[str], spec: PolicySpec, inputs: Mapping[str, Any]) -> dict[str, str]:
    """The actions get the usual names. In ONNX no output can share an input's name."""
    names = {name: name for name in own}
    action = spec.action
    if len(action.output) == 1 and not {ONLY_OUTPUT} & (inputs.keys() | names.keys()):
        names[action.output[0]] = ONLY_OUTPUT
        names |= dict.fromkeys(action.deterministic_output, f"deterministic_{ONLY_OUTPUT}")
    return {old: f"{new}_out" if new in inputs else new for old, new in names.items()}


def portable_spec(
    subject: Subject, outputs: Mapping[str, str], noise: Mapping[str, tuple[int, ...]]
) -> PolicySpec:
    """The spec as it was run, without what only torch needs, or only this machine has."""
    spec, config = subject.policy.spec, subject.config
    inputs = {
        name: each.model_copy(update={"previous_output": outputs.get(each.previous_output or "")})
        for name, each in spec.inputs.items()
    }
    inputs |= {name: InputSpec(noise=shape) for name, shape in noise.items()}
    renamed = {
        key: tuple(outputs[name] for name in getattr(spec.action, key))
        for key in ("output", "deterministic_output")
    }
    samples = spec.action.deterministic is False
    env = config.env or spec.env or ""
    return PolicySpec(
        env=env if env and ":" not in env else None,
        control_hz=spec.control_hz,
        horizon=spec.horizon,
        action_steps=config.action_steps or spec.action_steps,
        ensemble_decay=config.ensemble_decay if subject.rig else spec.ensemble_decay,
        inputs=inputs,
        action=spec.action.model_copy(
            update={**renamed, "deterministic": False if samples else None}
        ),
    )
