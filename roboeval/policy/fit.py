"""Checking a policy against an environment, and filling in what its spec leaves out."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, get_args

from roboeval.config.base import validated
from roboeval.config.env_spec import ACTION_MASK, EnvSpec
from roboeval.config.layers import merged
from roboeval.config.policy_spec import (
    ActionSpec,
    Dtype,
    InputSpec,
    PolicySpec,
)
from roboeval.errors import ConfigError
from roboeval.messages import suggest
from roboeval.policy import mismatches
from roboeval.policy.actions import is_scores
from roboeval.policy.conventions import conventional_inputs, guess_inputs
from roboeval.policy.protocol import Arrays, ModelInfo, Port
from roboeval.policy.spec_checks import check_spec

_CONTINUOUS = ("actions", "action", "continuous_actions")
_DISCRETE = ("discrete_actions", "actions", "action", "q_values", "logits")


def fit_inputs(spec: PolicySpec, model: ModelInfo, env: EnvSpec) -> PolicySpec:
    """The spec with every input complete, or one error that lists all that doesn't fit."""
    spec = spec.model_copy(update={"inputs": _all_inputs(spec, model, env)})
    check_spec(spec, model)
    found = [*mismatches.rate_mismatches(spec, env)]
    for name, each in spec.inputs.items():
        found += mismatches.input_mismatches(name, each, (model.inputs or {}).get(name), env)
    width = None
    if model.outputs:
        spec = _with_outputs(spec, model.outputs, env)
        width = mismatches.action_width([model.outputs[name].shape for name in spec.action.chosen])
    mismatches.raise_any([*found, *mismatches.action_mismatches(spec, width, env)], env)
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
    for name in spec.carried_outputs:
        if outputs[name].shape[:1] != (1,):
            raise ConfigError(
                f"The model's output '{name}' has shape {list(outputs[name].shape)} for a batch "
                "of 1. Give the batch_axis of the input that it is carried to."
            )
    width = mismatches.action_width(shapes) or 0
    mismatches.raise_any(mismatches.action_mismatches(spec, width, env), env)
    horizon = shapes[0][1] if len(shapes[0]) == 3 else 1
    _check_horizon(spec, horizon)
    action = _with_mask(spec.action, is_scores(width, env), env)
    return spec.model_copy(update={"horizon": horizon, "action": action})


def _all_inputs(spec: PolicySpec, model: ModelInfo, env: EnvSpec) -> dict[str, InputSpec]:
    """The spec's own over its family's conventions, or failing both, a guess."""
    usual, ports = conventional_inputs(model, env), model.inputs or {}
    for name, each in spec.inputs.items():
        if each.sources and not set(each.sources) & usual.get(name, {}).keys():
            usual.pop(name, None)  # The spec has chosen another kind of source.
    given = {name: each.model_dump(exclude_unset=True) for name, each in spec.inputs.items()}
    return {
        name: _completed(validated(InputSpec, each, f"policy.inputs.{name}"), ports.get(name))
        for name, each in (merged(usual, given) or guess_inputs(model, env)).items()
    }


def _check_horizon(spec: PolicySpec, horizon: int) -> None:
    predicts = f"but the model predicts {horizon} rows"
    if spec.horizon not in (None, horizon):
        raise ConfigError(f"policy.horizon is {spec.horizon}, {predicts}.")
    if not -horizon <= spec.action.first_row < horizon:
        raise ConfigError(f"policy.action.first_row is {spec.action.first_row}, {predicts}.")


def _with_mask(action: ActionSpec, gives_scores: bool, env: EnvSpec) -> ActionSpec:
    """Scores can be masked, and have a best. A model that chooses by itself has neither."""
    if gives_scores:
        mask = action.mask or (ACTION_MASK if ACTION_MASK in env.state else None)
        return action.model_copy(update={"mask": mask})
    if action.mask:
        raise ConfigError("policy.action.mask is for scores, but the model chooses by itself.")
    if action.deterministic and not action.deterministic_output:
        raise ConfigError(
            "--deterministic: the model has no deterministic_* output. Drop the flag, or name "
            "the output in policy.action.deterministic_output."
        )
    return action


def _with_outputs(spec: PolicySpec, names: Collection[str], env: EnvSpec) -> PolicySpec:
    action = spec.action
    candidates = [name for name in names if name not in spec.carried_outputs]
    output = action.output or _usual_outputs(candidates, env)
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
    needed = {_CONTINUOUS: env.action_dim, _DISCRETE: env.action_branches}
    found = [[name for name in usual if name in names] for usual in needed if needed[usual]]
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
