"""Models that come with no spec: run the obvious kind, and draft a spec for the rest."""

from __future__ import annotations

from roboeval.config.env_spec import EnvSpec
from roboeval.config.policy_spec import InputSpec
from roboeval.errors import ConfigError, nearest
from roboeval.policy.protocol import ModelInfo, Port


def guess_inputs(model: ModelInfo, env: EnvSpec) -> dict[str, InputSpec]:
    """One flat input is fed the one state vector. Anything more would be a guess."""
    ports = {"observation": Port()} if model.inputs is None else model.inputs
    required = {name: port for name, port in ports.items() if port.required}
    flat = all(port.shape is None or len(port.shape) == 2 for port in required.values())
    if len(required) == 1 and flat and len(env.state) == 1:
        return {name: InputSpec(state=tuple(env.state)) for name in required}
    offered = [f"{key}{list(shape)}" for key, shape in env.state.items()]
    lines = [
        f"    {name}: {_source_for(name, port, env)}  # {port}" for name, port in required.items()
    ]
    takes = ", ".join(f"{name} {port}" for name, port in required.items())
    cameras = ", ".join(env.cameras) or "none"
    raise ConfigError(
        "The checkpoint doesn't say how to feed it.\n"
        f"  the model takes:      {takes}\n"
        f"  the environment has:  {', '.join(offered)}; cameras: {cameras}\n"
        "Check this draft, add any normalisation, and save it as roboeval.yaml beside the "
        "checkpoint:\n\npolicy:\n  inputs:\n" + "\n".join(lines)
    )


def _source_for(name: str, port: Port, env: EnvSpec) -> str:
    shape = port.shape or ()
    if len(shape) == 4 or any(word in name.lower() for word in ("image", "pixel", "rgb", "cam")):
        camera = nearest(name, env.cameras) or next(iter(env.cameras), "CAMERA")
        channels_last = shape[-1:] == (3,)
        height, width = (shape[-3:-1] if channels_last else shape[-2:]) or (None, None)
        size = f"{width or 'WIDTH'}x{height or 'HEIGHT'}"
        return f"{{camera: {camera}, size: {size}{', layout: hwc' * channels_last}}}"
    return f"{{state: {nearest(name, env.state) or '[' + ', '.join(env.state) + ']'}}}"
