"""Running any object that follows `Policy`, or a bare function of the inputs."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from roboeval.config.base import validated
from roboeval.config.policy_spec import PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import ConfigError
from roboeval.policy.protocol import ONLY_OUTPUT, Arrays, Backend, ModelInfo
from roboeval.policy.specs import overridden


class PythonBackend(Backend):
    def __init__(self, policy: Any, config: RolloutConfig) -> None:
        if config.device not in ("auto", "cpu"):
            raise ConfigError("A Python policy chooses its own device. Drop --device.")
        self._predict = getattr(policy, "predict", policy)
        self._reset = getattr(policy, "reset", lambda seed: None)
        own = validated(PolicySpec, getattr(policy, "spec", {}), "The policy's spec")
        self.spec = overridden(own, config)
        self.info = ModelInfo("python", "cpu")
        self._threads, self._undo = config.threads or 1, ExitStack()
        if torch := sys.modules.get("torch"):
            from roboeval.policy.torch_state import keeping_generators

            self._undo.enter_context(keeping_generators())
            self._undo.callback(torch.set_num_threads, torch.get_num_threads())

    def predict(self, inputs: Arrays) -> Arrays:
        result = self._predict(inputs)
        outputs = result if isinstance(result, Mapping) else {ONLY_OUTPUT: result}
        return {name: np.asarray(outputs[name]) for name in self.wanted or outputs}

    def reset(self, seed: int) -> None:
        if torch := sys.modules.get("torch"):  # The policy may use it, and may import it late.
            torch.manual_seed(seed)
            torch.set_num_threads(self._threads)
        self._reset(seed)

    def close(self) -> None:
        self._undo.close()

    def holds_state(self) -> bool:
        # Arbitrary code can't be looked into, so it has to say that it holds none.
        return self.spec.stateful is not False
