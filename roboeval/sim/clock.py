"""An environment's control rate: what it declares, and what a step really takes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

UNKNOWN_RATE_HZ = 30.0
"""Stands in where nothing gives the rate, with a warning."""


def declared_rates(env: Any) -> dict[str, float]:
    """What a Gymnasium environment says of its steps a second, by source, most telling first."""
    core, metadata = env.unwrapped, env.metadata
    period = getattr(core, "dt", None)
    stated = {
        "control_hz": getattr(core, "control_hz", None),
        "control_freq": getattr(core, "control_freq", None),
        "1/dt": 1 / period if _is_positive(period) else None,
        "render_fps": metadata.get("render_fps") if isinstance(metadata, Mapping) else None,
    }
    return {source: round(float(rate), 9) for source, rate in stated.items() if _is_positive(rate)}  # type: ignore[arg-type]


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf
