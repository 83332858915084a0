"""From a model's outputs to a chunk of actions."""

from __future__ import annotations

import numpy as np

from roboeval.config.env_spec import EnvSpec
from roboeval.config.policy_spec import PolicySpec
from roboeval.errors import CheckpointError
from roboeval.policy.protocol import Arrays
from roboeval.policy.transforms import centre_and_spread


class ActionDecoder:
    def __init__(self, spec: PolicySpec, env: EnvSpec) -> None:
        self._spec = spec.action
        self._shape = (spec.horizon, env.action_dim)
        normalize = spec.action.normalize
        self._scaling = None if normalize is None else centre_and_spread(normalize)

    def chunk(self, outputs: Arrays) -> np.ndarray:
        """[rows, action], where row 0 belongs to the step of the call. `outputs` has no batch."""
        rows = np.array(outputs[self._spec.output or ""], ndmin=2)
        if rows.shape != self._shape:
            raise CheckpointError(
                f"The model predicted {list(rows.shape)}, but {list(self._shape)} at first."
            )
        rows = rows[self._spec.first_row :]
        if self._scaling is not None:
            rows = rows * self._scaling[1] + self._scaling[0]
        if self._spec.clip is not None:
            # Clipping mustn't turn an infinity into a plausible action.
            rows = np.where(np.isfinite(rows), np.clip(rows, *self._spec.clip), np.nan)
        return rows
