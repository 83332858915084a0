"""Taking a model's inputs from real episodes."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from roboeval.engine.driver import drive
from roboeval.engine.rig import Rig
from roboeval.errors import ExportError
from roboeval.policy.protocol import Arrays, Backend
from roboeval.store.episode import Episode

_EPISODES = 2
_FIRST_CALLS = 3
"""Of each episode. They hold the padded histories."""


def recorded_rows(rig: Rig, count: int) -> dict[str, np.ndarray]:
    """The first calls of each episode, and a random sample of the rest."""
    recorder = _Recorder(rig.policy, count - _EPISODES * _FIRST_CALLS)
    episodes: list[Episode] = []
    with tempfile.TemporaryDirectory() as folder:
        for index in range(_EPISODES):
            recorder.calls = 0
            drive(recorder, [rig.episode(Path(folder), index, episodes.append)], batch_size=1)
    rows = [*recorder.firsts, *(inputs for _, inputs in recorder.sample)]
    if not rows:
        raise ExportError(f"No inputs could be recorded from an episode: {episodes[0].error}")
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


class _Recorder(Backend):
    """Passes each call on. It keeps few inputs, since frames are large."""

    def __init__(self, policy: Backend, sample_size: int) -> None:
        self._policy, self._sample_size = policy, sample_size
        self._rng = np.random.default_rng(0)
        self.calls = 0
        self.firsts: list[Arrays] = []
        self.sample: list[tuple[float, Arrays]] = []

    def to_device(self, inputs: Arrays) -> Any:
        self.calls += 1
        copies = {name: value.copy() for name, value in inputs.items()}
        if self.calls <= _FIRST_CALLS:
            self.firsts.append(copies)
        else:
            self.sample.append((self._rng.random(), copies))
            self.sample = sorted(self.sample, key=lambda item: item[0])[: self._sample_size]
        return self._policy.to_device(inputs)

    def predict(self, inputs: Any) -> Arrays:
        return self._policy.predict(inputs)

    def reset(self, seed: int) -> None:
        self._policy.reset(seed)
