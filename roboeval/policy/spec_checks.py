"""Faults that a completed spec has in any environment."""

from __future__ import annotations

import numpy as np

from roboeval.config.policy_spec import (
    IMAGE_OPTIONS,
    SOURCES,
    InputSpec,
    Normalize,
    PolicySpec,
)
from roboeval.errors import ConfigError
from roboeval.policy.protocol import ModelInfo


def check_spec(spec: PolicySpec, model: ModelInfo) -> None:
    for name, each in spec.inputs.items():
        _check_input(f"policy.inputs.{name}", each)
        if each.batch_axis and model.backend == "remote":
            raise ConfigError(f"policy.inputs.{name}.batch_axis: a server is sent no batch axis.")
    _check_statistics("policy.action.normalize", spec.action.normalize)
    _check_names(spec, model)


def _check_input(key: str, spec: InputSpec) -> None:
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
    if spec.action_units != "env" and not spec.past_actions:
        raise ConfigError(f"{key}.action_units is for past_actions.")
    for option in ("shape", "one_hot") if spec.cameras else IMAGE_OPTIONS:
        if getattr(spec, option) != InputSpec.model_fields[option].default:
            scope = "not for cameras" if spec.cameras else "for cameras"
            raise ConfigError(f"{key}.{option} is {scope}.")
    if spec.normalize and not np.issubdtype(spec.dtype or "float32", np.floating):
        raise ConfigError(f"{key} is {spec.dtype}, which can't hold normalised values.")
    _check_statistics(f"{key}.normalize", spec.normalize)
    for position, part in enumerate(spec.join or ()):
        if part.history:
            raise ConfigError(f"{key}.join.{position} can't have a history. Give it to the whole.")
        if part.batch_axis:
            raise ConfigError(f"{key}.join.{position} can't have a batch_axis, as it is flattened.")
        _check_input(f"{key}.join.{position}", part)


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
        is_torch = model.backend == "torch"
        hint = " If forward() takes one dict, set policy.call: dict." if is_torch else ""
        raise ConfigError(
            f"policy.inputs has {', '.join(spec.inputs)}, but the model takes "
            f"{', '.join(ports)}. The names must match.{hint}"
        )
