"""Models that come with no spec: follow their family's conventions, or draft a spec."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from roboeval.config.env import ACTION_MASK, EnvSpec
from roboeval.errors import ConfigError, nearest
from roboeval.policy.base import ModelInfo, Port

Inputs = dict[str, dict[str, Any]]
"""Input specs as they would be written in YAML."""

_LEROBOT_STATE_KEYS = ("agent_pos", "observation.state", "state", "qpos")


def conventional_inputs(model: ModelInfo, env: EnvSpec) -> Inputs:
    """What a family's own names imply. A spec can change any of it."""
    if model.details.get("format") == "LeRobot":
        return _lerobot(model.inputs or {}, env)
    if "version_number" in model.outputs and "memory_size" in model.outputs:
        return _ml_agents(model.inputs or {}, env)
    return {}


def _vectors(env: EnvSpec) -> list[str]:
    return [key for key in env.state if key != ACTION_MASK and key not in env.cameras]


def _lerobot(ports: Mapping[str, Port], env: EnvSpec) -> Inputs:
    inputs: Inputs = {}
    for name in ports:
        feature = name.removeprefix("observation.")
        if feature == "state":
            only = _vectors(env) if len(_vectors(env)) == 1 else [_LEROBOT_STATE_KEYS[0]]
            inputs[name] = {"state": next((k for k in _LEROBOT_STATE_KEYS if k in env.state), only)}
        elif feature.startswith("image"):
            camera = feature.partition(".")[2]
            observed = f"pixels.{camera}".removesuffix(".")
            inputs[name] = {"camera": observed if observed in env.cameras else camera or observed}
        elif name != "noise":
            inputs[name] = {"state": feature}
    return inputs


def _ml_agents(ports: Mapping[str, Port], env: EnvSpec) -> Inputs:
    """Observations go by name where the environment has those names, and else in order."""
    inputs: Inputs = {}
    vectors, cameras = iter(_vectors(env)), iter(env.camera_sizes or env.cameras)
    for name, port in ports.items():
        shape = port.shape or ()
        if name == "recurrent_in":
            inputs[name] = {"previous_output": "recurrent_out"}
        elif name == "action_masks":
            allow_all = {"constant": np.ones(shape[-1] or 0).tolist()}
            inputs[name] = {"state": ACTION_MASK} if ACTION_MASK in env.state else allow_all
        elif len(shape) == 4:
            inputs[name] = _image(name if name in env.cameras else next(cameras, name), shape)
        elif name == "vector_observation" and name not in env.state:
            inputs[name] = {"state": _vectors(env) or name}
        else:
            inputs[name] = {"state": name if name in env.state else next(vectors, name)}
    return inputs


def _image(camera: str, shape: tuple[int | None, ...]) -> dict[str, Any]:
    channels_last = shape[-1:] == (3,)
    height, width = (shape[-3:-1] if channels_last else shape[-2:]) or (None, None)
    size = f"{width or 'WIDTH'}x{height or 'HEIGHT'}"
    return {"camera": camera, "size": size} | ({"layout": "hwc"} if channels_last else {})


def guess_inputs(model: ModelInfo, env: EnvSpec) -> Inputs:
    """One flat input is fed the one state vector. Anything more would be a guess."""
    ports = {"observation": Port()} if model.inputs is None else model.inputs
    required = {name: port for name, port in ports.items() if port.required}
    flat = all(port.shape is None or len(port.shape) <= 2 for port in required.values())
    if len(required) == 1 and flat and len(_vectors(env)) == 1:
        return {name: {"state": _vectors(env)} for name in required}
    takes = ", ".join(f"{name} {port}" for name, port in required.items())
    lines = [
        f"\n    {name}: {_draft(name, port, env)}  # {port}" for name, port in required.items()
    ]
    raise ConfigError(
        "The checkpoint doesn't say how to feed it.\n"
        f"  the model takes:      {takes}\n"
        f"  the environment has:  {offered_by(env)}\n"
        "Check this draft and add any normalisation. Put it in the checkpoint's roboeval.yaml,\n"
        "or make that file beside the checkpoint if there is none above it:\n\n"
        f"policy:\n  inputs:{''.join(lines)}"
    )


def _draft(name: str, port: Port, env: EnvSpec) -> str:
    shape = port.shape or ()
    if len(shape) == 4 or any(word in name.lower() for word in ("image", "pixel", "rgb", "cam")):
        keys = _image(nearest(name, env.cameras) or next(iter(env.cameras), "CAMERA"), shape)
    else:
        keys = {"state": nearest(name, env.state) or f"[{', '.join(_vectors(env))}]"}
    return f"{{{', '.join(f'{key}: {value}' for key, value in keys.items())}}}"


def offered_by(env: EnvSpec) -> str:
    """Every state key with its shape, and every camera with its size if that is fixed."""
    state = ", ".join(f"{key}{list(shape)}" for key, shape in env.state.items())
    sizes = {name: f" at {width}x{height}" for name, (width, height) in env.camera_sizes.items()}
    cameras = ", ".join(name + sizes.get(name, "") for name in env.cameras)
    return f"{state or 'no state'}; cameras: {cameras or 'none'}"
