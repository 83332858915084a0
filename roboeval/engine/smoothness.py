"""How abruptly the commanded actions change."""

from __future__ import annotations

import math

import numpy as np


def smoothness(
    actions: np.ndarray, boundaries: np.ndarray, control_hz: float
) -> dict[str, float | None]:
    """`actions` is [steps, continuous values]. A boundary is the first step of a new chunk."""
    with np.errstate(all="ignore"):
        actions = actions.astype(float)
        jerks = np.linalg.norm(np.diff(actions, n=3, axis=0), axis=1) * control_hz**3
        jumps = np.linalg.norm(np.diff(actions, axis=0), axis=1)
        at_boundary = np.isin(np.arange(1, len(actions)), boundaries)
        square = _mean(jerks**2)
    found = {
        "jerk": square and math.sqrt(square),
        "boundary_jump": _mean(jumps[at_boundary]),
        "inner_jump": _mean(jumps[~at_boundary]),
    }
    return found if actions.size else dict.fromkeys(found)


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) and np.isfinite(values.sum()) else None
