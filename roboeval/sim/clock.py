"""An environment's control rate: what it declares, and what a step really takes."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from roboeval.sim.env import Env, StepResult
from roboeval.sim.mujoco.simulation import mujoco_data, simulation_of

log = logging.getLogger(__name__)

UNKNOWN_RATE_HZ = 30.0
"""Stands in where nothing gives the rate, with a warning."""


class StepLength(NamedTuple):
    """How long one step of an environment was, wrappers included."""

    seconds: float | None = None
    """Of simulated time. None where there is no MuJoCo clock, or it didn't advance."""
    inner_steps: int = 1
    """How often the Gymnasium environment inside the wrappers was stepped."""


def timed_step(env: Env, action: np.ndarray) -> tuple[StepResult, StepLength]:
    """Take one step, and measure it."""
    simulation = simulation_of(env)
    clocks = [simulation.data] if simulation else mujoco_data(env)
    before = [data.time for data in clocks]
    result, inner_steps = _counted_step(env, action)
    passed = [data.time - time for data, time in zip(clocks, before, strict=True)]
    passed = [seconds for seconds in passed if seconds > 0]
    # Two clocks that disagree are a robot's and a planner's, and nothing says which is which.
    agreed = passed and _same(min(passed), max(passed))
    return result, StepLength(passed[0] if agreed else None, max(inner_steps, 1))


def _counted_step(env: Env, action: np.ndarray) -> tuple[StepResult, int]:
    core = getattr(env, "unwrapped", env)
    if core is env or "step" in vars(core):
        return env.step(action), 1
    count, own_step = 0, core.step

    def counting_step(*args: Any, **kwargs: Any) -> Any:
        nonlocal count
        count += 1
        return own_step(*args, **kwargs)

    vars(core)["step"] = counting_step
    try:
        return env.step(action), count
    finally:
        del vars(core)["step"]


def control_rate(env: Env, length: StepLength, asked: float | None) -> float:
    """Steps per simulated second: as asked, else as measured, else as declared."""
    sources: dict[str, float] = getattr(env, "declared_rates", {"spec": env.spec.control_hz})
    declared = {source: round(rate / length.inner_steps, 9) for source, rate in sources.items()}
    stated = next(iter(declared.values()), None)
    measured = round(1 / length.seconds, 9) if length.seconds else None
    if asked:
        if measured and not _same(asked, measured):
            log.warning(
                "--control-hz is %g, but a step takes 1/%g s of simulated time. The flag doesn't "
                "change the simulation, only how latency and videos count its steps.",
                asked,
                measured,
            )
        return asked
    if measured and stated and _same(measured, stated):
        return stated  # Without the rounding of a sum of timesteps.
    if measured:
        if stated:
            log.warning(
                "The environment declares %g Hz, but a step takes 1/%g s of simulated time, so "
                "the control rate is %g Hz.",
                stated,
                measured,
                measured,
            )
        return float(f"{measured:.9g}")
    if stated is None:
        log.warning(
            "The environment's control rate is unknown, and %g Hz stands in for it. Latency and "
            "the speed of videos depend on it: give --control-hz.",
            UNKNOWN_RATE_HZ,
        )
        return UNKNOWN_RATE_HZ
    if not all(_same(stated, rate) for rate in declared.values()):
        log.warning(
            "The environment gives several control rates (%s), and %g Hz is taken. Latency and "
            "the speed of videos depend on it: --control-hz settles it.",
            ", ".join(f"{source} {rate:g}" for source, rate in declared.items()),
            stated,
        )
    return stated


def _same(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)


def declared_rates(env: Any) -> dict[str, float]:
    """What a Gymnasium environment says of its steps a second, by source, most telling first."""
    core, metadata = env.unwrapped, env.metadata
    period: Any = getattr(core, "dt", None)
    stated = {
        "control_hz": getattr(core, "control_hz", None),
        "control_freq": getattr(core, "control_freq", None),
        "1/dt": 1 / period if _is_positive(period) else None,
        "render_fps": metadata.get("render_fps") if isinstance(metadata, Mapping) else None,
    }
    return {source: round(float(rate), 9) for source, rate in stated.items() if _is_positive(rate)}  # type: ignore[arg-type]


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf
