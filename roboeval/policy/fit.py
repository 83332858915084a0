"""Checking a policy against an environment, and filling in what its spec leaves out."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, get_args

import numpy as np

from roboeval.config.base import validated
from roboeval.config.env_spec import ACTION_MASK, EnvSpec
from roboeval.config.layers import merged
from roboeval.config.policy_spec import (
    IMAGE_OPTIONS,
    SOURCES,
    ActionSpec,
    Dtype,
    InputSpec,
    Normalize,
    PolicySpec,
)
from roboeval.errors import ConfigError, suggest
from roboeval.policy import mismatches
from roboeval.policy.actions import is_scores
from roboeval.policy.conventions import conventional_inputs, guess_inputs
from roboeval.policy.protocol import Arrays, ModelInfo, Port

_CONTINUOUS = ("actions", "action", "continuous_actions")
_DISCRETE = ("discrete_actions", "actions", "action", "q_values", "logits")


def fit_inputs(spec: PolicySpec, model: ModelInfo, env: EnvSpec) -> PolicySpec:
    """The spec with every input complete, or one error that lists all that doesn't fit."""
    ports = model.inputs or {}
    usual = conventional_inputs(model, env)
    for name, each in spec.inputs.items():
        if each.sources and not set(each.sources) & usual.get(name, {}).keys():
            usual.pop(name, None)  # The spec has chosen another kind of source.
    given = merged(usual, {k: v.model_dump(exclude_unset=True) for k, v in spec.inputs.items()})
    inputs = {
        name: _completed(validated(InputSpec, each, f"policy.inputs.{name}"), ports.get(name))
        for name, each in (given or guess_inputs(model, env)).items()
    }
    for name, each in inputs.items():
        _check_wellformed(f"policy.inputs.{name}", each)
    _check_statistics("policy.action.normalize", spec.action.normalize)
    spec = spec.model_copy(update={"inputs": inputs})
    _check_names(spec, model)
    found = [*mismatches.rate_mismatches(spec, env)]
    for name, each in inputs.items():
        found += mismatches.input_mismatches(name, each, ports.get(name), env)
    width = None
    if model.outputs:
        spec = _with_outputs(spec, model.outputs, env)
        width = mismatches.action_width([model.outputs[name].shape for name in spec.action.chosen])
    mismatches.raise_any([*found, *mismatches.action_mismatches(spec, width, env)])
    return spec


def fit_outputs(spec: PolicySpec, outputs: Arrays, env: EnvSpec) -> PolicySpec:
    """The spec completed from a real prediction for a batch of one."""
    spec = _with_outputs(spec, outputs, env)
    shapes = [outputs[name].shape for name in spec.action.chosen]
    for name, shape in zip(spec.action.chosen, shapes, strict=True):
        if not 1 <= len(shape) <= 3 or shape[0] != 1:
            raise ConfigError(
                f"The model's output '{name}' has shape {list(shape)} for a batch of 1. It must be "
                "[batch, action] or [batch, horizon, action]."
            )
    width = mismatches.action_width(shapes) or 0
    mismatches.raise_any(mismatches.action_mismatches(spec, width, env))
    horizon = shapes[0][1] if len(shapes[0]) == 3 else 1
    if spec.horizon not in (None, horizon):
        raise ConfigError(
            f"policy.horizon is {spec.horizon}, but the model predicts {horizon} rows."
        )
    action = spec.action
    if not -horizon <= action.first_row < horizon:
        raise ConfigError(
            f"policy.action.first_row is {action.first_row}, but the model predicts {horizon} rows."
        )
    if is_scores(width, env):
        mask = action.mask or (ACTION_MASK if ACTION_MASK in env.state else None)
        action = action.model_copy(update={"mask": mask})
    elif action.mask:
        raise ConfigError("policy.action.mask is for scores, but the model chooses by itself.")
    elif action.deterministic and not action.deterministic_output:
        raise ConfigError(
            "--deterministic: the model has no deterministic_* output. Drop the flag, or name "
            "the output in policy.action.deterministic_output."
        )
    return spec.model_copy(update={"horizon": horizon, "action": action})


def _with_outputs(spec: PolicySpec, names: Collection[str], env: EnvSpec) -> PolicySpec:
    action = spec.action
    output = action.output or _usual_outputs(
        [n for n in names if n not in spec.carried_outputs], env
    )
    twins = tuple(f"deterministic_{name}" for name in output)
    steady = action.deterministic_output or (twins if set(twins) <= set(names) else ())
    for name in (*output, *steady, *spec.carried_outputs):
        if name not in names:
            raise ConfigError(f"The model has no output '{name}'. {suggest(name, names)}")
    changes: dict[str, Any] = {"output": output, "deterministic_output": steady}
    if action.deterministic is None and steady:
        changes["deterministic"] = True
    return spec.model_copy(update={"action": ActionSpec(**dict(action) | changes)})


def _usual_outputs(names: list[str], env: EnvSpec) -> tuple[str, ...]:
    if len(names) == 1:
        return (names[0],)
    kinds = [_CONTINUOUS] * bool(env.action_dim) + [_DISCRETE] * bool(env.action_branches)
    found = [[name for name in usual if name in names] for usual in kinds]
    if not all(found):
        raise ConfigError(
            f"The model has {len(names)} outputs ({', '.join(names)}). Name the one that holds "
            "this environment's actions in policy.action.output."
        )
    # Old ML-Agents files have an `action` beside `continuous_actions`.
    specific = [[name for name in each if "_actions" in name] or each for each in found]
    return tuple(dict.fromkeys(each[0] for each in specific))


def _completed(spec: InputSpec, port: Port | None) -> InputSpec:
    usual = "int64" if spec.step_index and spec.scale == 1 and not spec.normalize else "float32"
    changes: dict[str, Any] = {
        "dtype": spec.dtype or (port.dtype if port and port.dtype in get_args(Dtype) else usual)
    }
    if spec.previous_output and not spec.shape and port and port.shape and all(port.shape[1:]):
        changes["shape"] = port.shape[1:]
    return spec.model_copy(update=changes)


def _check_wellformed(key: str, spec: InputSpec) -> None:
    if len(spec.sources) != 1:
        raise ConfigError(
            f"{key} has {len(spec.sources)} sources. Give exactly one of: {', '.join(SOURCES)}."
        )
    if spec.cameras and spec.size is None:
        raise ConfigError(f"{key} needs the size that it was trained on, such as `size: 640x480`.")
    if spec.previous_output and spec.shape is None:
        raise ConfigError(f"{key} needs its `shape` without the batch, to start from zeros.")
    if spec.past_actions == "aligned" and spec.history is None:
        raise ConfigError(f"{key} is aligned with a history, so it needs `history`.")
    for option in ("shape", "one_hot") if spec.cameras else IMAGE_OPTIONS:
        if getattr(spec, option) != InputSpec.model_fields[option].default:
            raise ConfigError(f"{key}.{option} is {'not ' * bool(spec.cameras)}for cameras.")
    if spec.normalize and not np.issubdtype(spec.dtype or "float32", np.floating):
        raise ConfigError(f"{key} is {spec.dtype}, which can't hold normalised values.")
    _check_statistics(f"{key}.normalize", spec.normalize)
    for position, part in enumerate(spec.join or ()):
        if part.history:
            raise ConfigError(f"{key}.join.{position} can't have a history. Give it to the whole.")
        _check_wellformed(f"{key}.join.{position}", part)


def _check_statistics(key: str, normalize: Normalize | None) -> None:
    given = set(normalize.model_dump(exclude_none=True)) if normalize else {"mean", "std"}
    if given not in ({"mean", "std"}, {"min", "max"}):
        raise ConfigError(
            f"{key} needs mean and std, or min and max. It has {', '.join(given) or 'neither'}."
        )


def _check_names(spec: PolicySpec, model: ModelInfo) -> None:
    ports = model.inputs
    if ports is None:
        return
    unfed = any(port.required and name not in spec.inputs for name, port in ports.items())
    if unfed or not spec.inputs.keys() <= ports.keys():
        hint = " If forward() takes one dict, set policy.call: dict." * (model.backend == "torch")
        raise ConfigError(
            f"policy.inputs has {', '.join(spec.inputs)}, but the model takes "
            f"{', '.join(ports)}. The names must match.{hint}"
        )
