"""Statistics of the five phases of a step."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from pydantic import NonNegativeInt

from roboeval.store.files import Record

PHASES = ("obs_read", "preprocess", "inference", "env_step", "loop_total")


class Spread(Record):
    """Milliseconds, with the population std. All null over no samples."""

    mean: float | None
    std: float | None
    min: float | None
    max: float | None


NO_SAMPLES = {"mean": None, "std": None, "min": None, "max": None}


class Phases(Record):
    obs_read: Spread
    preprocess: Spread
    inference: Spread
    env_step: Spread
    loop_total: Spread

    @classmethod
    def of(cls, times_ms: np.ndarray) -> Phases:
        """From [steps, 5]."""
        if not len(times_ms):
            return cls.model_validate(dict.fromkeys(PHASES, NO_SAMPLES))
        columns = {name: getattr(times_ms, name)(axis=0).tolist() for name in NO_SAMPLES}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return cls.model_validate(dict(zip(PHASES, rows, strict=True)))

    @classmethod
    def pooled(cls, parts: Sequence[tuple[int, Phases]]) -> Phases:
        """Exactly what `of` would give for all the parts' samples, from their counts."""
        return cls(**{p: _pool([(n, getattr(each, p)) for n, each in parts]) for p in PHASES})


class TimingSummary(Record):
    count: NonNegativeInt
    model_forward_count: NonNegativeInt
    all_steps_ms: Phases
    model_forward_steps_ms: Phases

    @classmethod
    def of(cls, times_ms: np.ndarray, forward: np.ndarray) -> TimingSummary:
        return cls(
            count=len(times_ms),
            model_forward_count=int(forward.sum()),
            all_steps_ms=Phases.of(times_ms),
            model_forward_steps_ms=Phases.of(times_ms[forward]),
        )

    @classmethod
    def pooled(cls, parts: Sequence[TimingSummary]) -> TimingSummary:
        return cls(
            count=sum(part.count for part in parts),
            model_forward_count=sum(part.model_forward_count for part in parts),
            all_steps_ms=Phases.pooled([(part.count, part.all_steps_ms) for part in parts]),
            model_forward_steps_ms=Phases.pooled(
                [(part.model_forward_count, part.model_forward_steps_ms) for part in parts]
            ),
        )


def _pool(parts: Sequence[tuple[int, Spread]]) -> Spread:
    rows = [(n, s.mean, s.std, s.min, s.max) for n, s in parts if n and s.mean is not None]
    if not rows:
        return Spread(**NO_SAMPLES)
    counts, means, stds, lows, highs = np.array(rows, float).T
    mean = counts @ means / counts.sum()
    variance = counts @ (stds**2 + (means - mean) ** 2) / counts.sum()
    return Spread(mean=mean, std=math.sqrt(variance), min=lows.min(), max=highs.max())
