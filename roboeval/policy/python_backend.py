"""Running any object that follows `Policy`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from roboeval.config.base import validated
from roboeval.config.policy_spec import PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import ConfigError
from roboeval.policy.protocol import ONLY_OUTPUT, Arrays, Backend, ModelInfo, Policy
from roboeval.policy.specs import overridden


class PythonBackend(Backend):
    def __init__(self, policy: Policy, config: RolloutConfig) -> None:
        if config.device not in ("auto", "cpu"):
            raise ConfigError("A Python policy chooses its own device. Drop --device.")
        self._policy = policy
        self.spec = overridden(validated(PolicySpec, policy.spec, "The policy's spec"), config)
        self.info = ModelInfo("python", "cpu")

    def predict(self, inputs: Arrays) -> Arrays:
        result = self._policy.predict(inputs)
        outputs = result if isinstance(result, Mapping) else {ONLY_OUTPUT: result}
        return {name: np.asarray(outputs[name]) for name in self.spec.outputs or outputs}

    def reset(self, seed: int) -> None:
        self._policy.reset(seed)

    def holds_state(self) -> bool:
        # Arbitrary code can't be looked into, so it has to say that it holds none.
        return self.spec.stateful is not False
