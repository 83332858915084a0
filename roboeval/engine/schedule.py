"""When the model is called, and which of its rows runs. Pure, and made new for each episode.

With a horizon of 6 and k = 4, capitals are the rows that run:

    step    0  1  2  3  4  5  6  7  8
    call 0  A0 A1 A2 A3 a4 a5
    call 4              B0 B1 B2 B3 b4
"""

from __future__ import annotations

import numpy as np


class Schedule:
    def __init__(self, action_steps: int) -> None:
        self._period = action_steps
        self._chunk = np.empty(0)
        self._called_at = 0

    def steps_to_call(self, step: int) -> int:
        """0 on a step that calls the model."""
        return -step % self._period

    def take(self, step: int, chunk: np.ndarray) -> None:
        self._chunk, self._called_at = chunk, step

    def action(self, step: int) -> np.ndarray:
        return self._chunk[step - self._called_at]  # type: ignore[no-any-return]
