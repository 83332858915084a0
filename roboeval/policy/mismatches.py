"""Where a policy and an environment don't fit, all in one table."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from roboeval.config.env_spec import EnvSpec
from roboeval.config.policy_spec import InputSpec, Normalize, PolicySpec
from roboeval.errors import ConfigError
from roboeval.messages import nearest
from roboeval.policy.actions import is_scores
from roboeval.policy.feeder import Feeder
from roboeval.policy.protocol import Port


class Mismatch(NamedTuple):
    what: str
    policy: str
    environment: str


def raise_any(mismatches: Iterable[Mismatch], env: EnvSpec | None = None) -> None:
    rows = [Mismatch("", "the policy wants", "the environment has"), *mismatches]
    if len(rows) > 1:
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        table = "".join(f"\n  {a:<{first}}  {b:<{second}}  {c}" for a, b, c in rows)
        rest = f"\nIn all, the environment has {offered_by(env)}" if env else ""
        raise ConfigError(
            "The policy doesn't fit the environment. Check --env and the policy's spec."
            f"{table}{rest}"
        )


def offered_by(env: EnvSpec) -> str:
    """Every state key with its shape, and every camera with its size if that is fixed."""
    state = ", ".join(f"{key}{list(shape)}" for key, shape in env.state.items())
    sizes = {name: f" at {width}x{height}" for name, (width, height) in env.camera_sizes.items()}
    cameras = ", ".join(name + sizes.get(name, "") for name in env.cameras)
    return f"{state or 'no state'}; cameras: {cameras or 'none'}"


def rate_mismatches(spec: PolicySpec, env: EnvSpec) -> Iterator[Mismatch]:
    if spec.control_hz and not math.isclose(spec.control_hz, env.control_hz, rel_tol=1e-3):
        yield Mismatch("control rate", f"{spec.control_hz:g} Hz", f"{env.control_hz:g} Hz")


def input_mismatches(name: str, spec: InputSpec, port: Port | None, env: EnvSpec) -> list[Mismatch]:
    what = f"input {name}"
    found = [Mismatch(what, *wrong) for part in spec.parts for wrong in _absent(part, env)]
    # Each part is tried alone before the whole, which can't be built from a part that is wrong.
    for part in reversed(spec.parts):
        found = found or [Mismatch(what, *wrong) for wrong in _unbuildable(part, env)]
    if found:
        return found
    example = example_input(spec, env)
    given = Port(example.shape, example.dtype.name)
    if port and not port.accepts(given):
        return [Mismatch(what, str(port), f"{given} from {_layout(spec, env)}")]
    return []


def _absent(spec: InputSpec, env: EnvSpec) -> Iterator[tuple[str, str]]:
    wanted = [("state", key, tuple(env.state)) for key in spec.state or ()]
    wanted += [("camera", key, env.cameras) for key in spec.cameras]
    for kind, key, offered in wanted:
        if key not in offered:
            guess = f" (nearest: {near})" if (near := nearest(key, offered)) else ""
            yield f"{kind} {key}", f"{', '.join(offered) or 'none'}{guess}"
    for camera in spec.cameras:
        own = env.camera_sizes.get(camera)
        if own and spec.size and own != spec.size:
            yield (
                f"camera {camera} at {spec.size[0]}x{spec.size[1]}",
                f"{own[0]}x{own[1]} (make that the `size`, and scale it with `resize`)",
            )


def _unbuildable(spec: InputSpec, env: EnvSpec) -> Iterator[tuple[str, str]]:
    shape = spec.shape if spec.previous_output else None
    plain = {"normalize": None, "history": None, "flatten": False, "shape": shape}
    raw = example_input(spec.model_copy(update=plain), env)[0]
    if spec.shape is not None and math.prod(spec.shape) != raw.size:
        yield f"the shape {list(spec.shape)}", _layout(spec, env)
    width = 3 if spec.cameras else (spec.shape or raw.shape or (1,))[-1]
    if wrong := _wrong_length(spec.normalize, width):
        yield f"statistics for {wrong} values", "3 colours" if spec.cameras else _layout(spec, env)


def _layout(spec: InputSpec, env: EnvSpec) -> str:
    if spec.join:
        return " + ".join(_layout(part, env) for part in spec.join)
    return " + ".join(f"{key}{list(env.state[key])}" for key in spec.state or ()) or spec.sources[0]


def example_input(spec: InputSpec, env: EnvSpec) -> np.ndarray:
    """Of the right shape and type, from a state and frames of zeros."""
    feeder = Feeder(PolicySpec(inputs={"example": spec}), env, seed=0)
    keys, views = feeder.needs(0)
    frames = {view: np.zeros((view[1][1], view[1][0], 3), np.uint8) for view in views}
    feeder.push(0, {key: np.zeros(env.state[key]) for key in keys}, frames)
    return feeder.inputs()["example"]


def _wrong_length(normalize: Normalize | None, width: int) -> int | None:
    statistics = normalize.model_dump(exclude_none=True).values() if normalize else ()
    return next((len(each) for each in statistics if len(each) not in (1, width)), None)


def action_width(shapes: Sequence[tuple[int | None, ...] | None]) -> int | None:
    """Of these outputs joined, if every one's is known."""
    widths = [shape[-1] if len(shape) > 1 else 1 for shape in shapes if shape]
    known = [width for width in widths if width]
    return sum(known) if known and len(known) == len(shapes) else None


def action_mismatches(spec: PolicySpec, width: int | None, env: EnvSpec) -> Iterator[Mismatch]:
    if width is not None and width != env.action_size and not is_scores(width, env):
        yield Mismatch("action", f"{width} values", _action_layout(env))
    elif wrong := _wrong_length(spec.action.normalize, env.action_dim):
        yield Mismatch("action", f"statistics for {wrong} values", _action_layout(env))
    mask = spec.action.mask
    if mask and math.prod(env.state.get(mask, (0,))) != (sum(env.action_branches) or None):
        offered = ", ".join(f"{key}{list(shape)}" for key, shape in env.state.items())
        yield Mismatch("action mask", f"state {mask}, a flag for each option", offered)


def _action_layout(env: EnvSpec) -> str:
    parts = [f"{env.action_dim} values"] if env.action_dim else []
    if env.action_branches:
        parts.append(f"choices among {list(env.action_branches)}")
    return " and ".join(parts)
