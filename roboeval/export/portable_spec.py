"""The names and the spec that an exported file carries."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from roboeval.config.policy_spec import ActionSpec, InputSpec, PolicySpec
from roboeval.export.subject import Subject, with_noise_inputs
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
    renamed = {
        key: tuple(outputs[name] for name in getattr(spec.action, key))
        for key in ("output", "deterministic_output")
    }
    samples = spec.action.deterministic is False
    env = config.env or spec.env or ""
    portable = PolicySpec(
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
    return with_noise_inputs(portable, noise)


def left_to_spec(spec: PolicySpec, gives_scores: bool) -> list[str]:
    """What a spec does around its graph: a line for each input, and one for the actions.

    Args:
        gives_scores: Whether the graph scores discrete options, rather than choosing one.
    """
    lines = [f"{name}: {_input_steps(each)}" for name, each in spec.inputs.items()]
    action = spec.action
    steps = _settings(action, exclude={"output", "deterministic_output", "deterministic"})
    if gives_scores:
        steps.append("sample an option" if action.deterministic is False else "take the argmax")
    if spec.action_steps and (spec.horizon or 1) > 1:
        steps.append(f"run {spec.action_steps} of the {spec.horizon} rows before the next call")
    if spec.ensemble_decay is not None:
        steps.append(f"ensemble_decay {spec.ensemble_decay:g}")
    chosen = action.output if action.deterministic is False else action.deterministic_output
    if steps or action.deterministic_output:
        names = ", ".join(chosen or action.output) or "actions"
        lines.append(f"{names}: {', '.join(steps) or 'the output to act on'}")
    return lines


def _input_steps(spec: InputSpec) -> str:
    steps = _settings(spec, exclude={"join", "shape", "dtype", "layout", "pixel_max"})
    if spec.join:
        steps.insert(0, f"join ({'; '.join(map(_input_steps, spec.join))})")
    if spec.cameras:
        as_bytes = spec.dtype == "uint8"
        steps.append(f"{spec.layout} pixels from 0 to {255 if as_bytes else spec.pixel_max:g}")
    return ", ".join(steps) or "as it is"


def _settings(part: InputSpec | ActionSpec, exclude: set[str]) -> list[str]:
    """Each key that isn't at its default, in the order of use, with its value if that is short."""
    settings = []
    for key, value in part.model_dump(mode="json", exclude_defaults=True, exclude=exclude).items():
        shown = str(value).replace("'", "")
        named_only = value is True or isinstance(value, dict) or len(shown) > 60
        settings.append(key if named_only else f"{key} {shown}")
    return settings
