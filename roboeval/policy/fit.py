"""Checking a policy against an environment, and filling in what its spec leaves out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

import numpy as np

from roboeval.config.env_spec import EnvSpec
from roboeval.config.policy_spec import (
    IMAGE_OPTIONS,
    SOURCES,
    Dtype,
    InputSpec,
    Normalize,
    PolicySpec,
)
from roboeval.errors import ConfigError, nearest, suggest
from roboeval.policy.draft import guess_inputs
from roboeval.policy.feeder import Feeder
from roboeval.policy.protocol import Arrays, ModelInfo, Port


class Mismatch(NamedTuple):
    what: str
    policy: str
    environment: str


def fit_inputs(spec: PolicySpec, model: ModelInfo, env: EnvSpec) -> PolicySpec:
    """The spec with every input complete, or one error that lists all that doesn't fit."""
    ports = model.inputs or {}
    inputs = {
        name: _with_dtype(each, ports.get(name))
        for name, each in (spec.inputs or guess_inputs(model, env)).items()
    }
    for name, each in inputs.items():
        _check_wellformed(f"policy.inputs.{name}", each)
    _check_statistics("policy.action.normalize", spec.action.normalize)
    spec = spec.model_copy(update={"inputs": inputs})
    _check_names(spec, model)
    mismatches = [
        mismatch
        for name, each in inputs.items()
        for mismatch in _input_mismatches(name, each, ports.get(name), env)
    ]
    if spec.control_hz is not None and not math.isclose(
        spec.control_hz, env.control_hz, rel_tol=1e-3
    ):
        mismatches.append(
            Mismatch("control rate", f"{spec.control_hz:g} Hz", f"{env.control_hz:g} Hz")
        )
    if model.outputs:
        output = choose_output(spec, model.outputs)
        spec = spec.model_copy(update={"action": spec.action.model_copy(update={"output": output})})
        mismatches += _action_mismatches(spec, model.outputs[output].shape, env)
    _raise_any(mismatches)
    return spec


def fit_outputs(spec: PolicySpec, outputs: Arrays, env: EnvSpec) -> PolicySpec:
    """The spec completed from a real prediction for a batch of one."""
    output = choose_output(spec, outputs)
    shape = outputs[output].shape
    if len(shape) not in (2, 3) or shape[0] != 1:
        raise ConfigError(
            f"The model's output '{output}' has shape {list(shape)} for a batch of 1. It must be "
            "[batch, action] or [batch, horizon, action]."
        )
    _raise_any(list(_action_mismatches(spec, shape, env)))
    horizon = shape[1] if len(shape) == 3 else 1
    if spec.horizon not in (None, horizon):
        raise ConfigError(
            f"policy.horizon is {spec.horizon}, but the model predicts {horizon} rows."
        )
    if not -horizon <= spec.action.first_row < horizon:
        raise ConfigError(
            f"policy.action.first_row is {spec.action.first_row}, but the model predicts "
            f"{horizon} rows."
        )
    action = spec.action.model_copy(update={"output": output})
    return spec.model_copy(update={"horizon": horizon, "action": action})


def choose_output(spec: PolicySpec, outputs: Mapping[str, object]) -> str:
    chosen = spec.action.output
    if chosen is None:
        usual = [name for name in outputs if len(outputs) == 1 or name in ("actions", "action")]
        if len(usual) == 1:
            return usual[0]
        raise ConfigError(
            f"The model has {len(outputs)} outputs ({', '.join(outputs)}). "
            "Name the one that holds the actions in policy.action.output."
        )
    if chosen not in outputs:
        raise ConfigError(f"The model has no output '{chosen}'. {suggest(chosen, outputs)}")
    return chosen


def _with_dtype(spec: InputSpec, port: Port | None) -> InputSpec:
    stated = port.dtype if port and port.dtype in get_args(Dtype) else "float32"
    return spec.model_copy(update={"dtype": spec.dtype or stated})


def _check_wellformed(key: str, spec: InputSpec) -> None:
    if len(spec.sources) != 1:
        raise ConfigError(
            f"{key} has {len(spec.sources)} sources. Give exactly one of: {', '.join(SOURCES)}."
        )
    if spec.cameras and spec.size is None:
        raise ConfigError(f"{key} needs the size that it was trained on, such as `size: 640x480`.")
    for option in IMAGE_OPTIONS if not spec.cameras else ():
        if getattr(spec, option) != InputSpec.model_fields[option].default:
            raise ConfigError(f"{key}.{option} is for cameras only.")
    if spec.normalize and not np.issubdtype(spec.dtype, np.floating):
        raise ConfigError(f"{key} is {spec.dtype}, which can't hold normalised values.")
    _check_statistics(f"{key}.normalize", spec.normalize)


def _check_statistics(key: str, normalize: Normalize | None) -> None:
    given = set(normalize.model_dump(exclude_none=True)) if normalize else {"mean", "std"}
    if given not in ({"mean", "std"}, {"min", "max"}):
        raise ConfigError(
            f"{key} needs mean and std, or min and max. It has {', '.join(given) or 'neither'}."
        )


def _check_names(spec: PolicySpec, model: ModelInfo) -> None:
    if model.inputs is None:
        return
    unknown = [name for name in spec.inputs if name not in model.inputs]
    unfed = [
        name for name, port in model.inputs.items() if port.required and name not in spec.inputs
    ]
    if unknown or unfed:
        hint = " If forward() takes one dict, set policy.call: dict." * (model.backend == "torch")
        raise ConfigError(
            f"policy.inputs has {', '.join(spec.inputs)}, but the model takes "
            f"{', '.join(model.inputs)}. The names must match.{hint}"
        )


def _input_mismatches(
    name: str, spec: InputSpec, port: Port | None, env: EnvSpec
) -> Iterator[Mismatch]:
    absent = [("state", key, tuple(env.state)) for key in spec.state or () if key not in env.state]
    absent += [("camera", key, env.cameras) for key in spec.cameras if key not in env.cameras]
    for kind, key, offered in absent:
        guess = f" (nearest: {near})" if (near := nearest(key, offered)) else ""
        yield Mismatch(f"input {name}", f"{kind} {key}", f"{', '.join(offered) or 'none'}{guess}")
    if absent:
        return
    layout = " + ".join(f"{key}{list(env.state[key])}" for key in spec.state or ())
    bare = _example(
        spec.model_copy(update={"normalize": None, "history": None, "flatten": False}), env
    )
    width = 3 if spec.cameras else bare.shape[-1]
    if wrong := _wrong_lengths(spec.normalize, width):
        yield Mismatch(f"input {name}", f"statistics for {wrong} values", layout or "3 colours")
        return
    example = _example(spec, env)
    given = Port(example.shape, example.dtype.name)
    if port and not _accepts(port, given):
        yield Mismatch(f"input {name}", str(port), f"{given} from {layout or spec.sources[0]}")


def _example(spec: InputSpec, env: EnvSpec) -> np.ndarray:
    feeder = Feeder(PolicySpec(inputs={"example": spec}))
    keys, views = feeder.needs(0)
    frames = {view: np.zeros((view[1][1], view[1][0], 3), np.uint8) for view in views}
    feeder.push(0, {key: np.zeros(env.state[key]) for key in keys}, frames)
    return feeder.inputs()["example"]


def _accepts(port: Port, given: Port) -> bool:
    if port.dtype not in (None, given.dtype):
        return False
    if port.shape is None or given.shape is None:
        return True
    axes = zip(port.shape, given.shape, strict=False)
    return len(port.shape) == len(given.shape) and all(a in (None, b) for a, b in axes)


def _wrong_lengths(normalize: Normalize | None, width: int) -> int | None:
    statistics = normalize.model_dump(exclude_none=True).values() if normalize else ()
    return next((len(each) for each in statistics if len(each) not in (1, width)), None)


def _action_mismatches(
    spec: PolicySpec, shape: tuple[int | None, ...] | None, env: EnvSpec
) -> Iterator[Mismatch]:
    takes = f"{env.action_dim} values"
    if shape and shape[-1] not in (None, env.action_dim):
        yield Mismatch("action", f"{shape[-1]} values", takes)
    elif wrong := _wrong_lengths(spec.action.normalize, env.action_dim):
        yield Mismatch("action", f"statistics for {wrong} values", takes)


def _raise_any(mismatches: list[Mismatch]) -> None:
    if mismatches:
        rows = [Mismatch("", "the policy wants", "the environment has"), *mismatches]
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        table = "".join(f"\n  {a:<{first}}  {b:<{second}}  {c}" for a, b, c in rows)
        raise ConfigError(
            f"The policy doesn't fit the environment. Check --env and the policy's spec.{table}"
        )
