"""Running any object that follows `Policy`, or a bare function of the inputs."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from roboeval.config.base import validated
from roboeval.config.policy import PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import ConfigError
from roboeval.policy.base import ONLY_OUTPUT, Arrays, Model, ModelInfo, seeded_reset
from roboeval.policy.batch_axes import BatchAxes
from roboeval.policy.spec import overridden

if TYPE_CHECKING:
    from roboeval.policy.formats.torch_state import EvalMode


class PythonModel(Model):
    """The policy may use torch, and may import it at any time. Nothing here imports it first.

    Args:
        undo: What to put back on `close`, from before the policy was made.
    """

    def __init__(self, policy: Any, config: RolloutConfig, undo: ExitStack) -> None:
        if config.device not in ("auto", "cpu"):
            raise ConfigError("A Python policy chooses its own device. Drop --device.")
        self._policy, self._predict = policy, getattr(policy, "predict", policy)
        self._reset = _own_reset(policy)
        own = validated(PolicySpec, getattr(policy, "spec", {}), "The policy's spec")
        self.spec = overridden(own, config)
        self.info = ModelInfo("python", "cpu")
        self._threads, self._undo = config.threads or 1, undo.pop_all()
        self._eval_mode: EvalMode | None = None
        self._first_call = True

    def predict(self, inputs: Arrays) -> Arrays:
        axes = BatchAxes.of(self.spec)
        inputs = axes.to_model(inputs)
        if self._first_call and self._eval_mode:
            with self._eval_mode.catching_calls():
                result = self._predict(inputs)
        else:
            result = self._predict(inputs)
        self._first_call = False
        outputs = result if isinstance(result, Mapping) else {ONLY_OUTPUT: result}
        return axes.from_model({name: _to_array(outputs[name]) for name in self.wanted or outputs})

    def reset(self, seed: int) -> None:
        was_imported = self._prepare_torch(seed)
        self._reset(seed)
        if not was_imported and self._prepare_torch(seed):
            self._reset(seed)  # It imported torch, and may have drawn from it unseeded.
        if self._eval_mode:
            self._eval_mode.apply_within([self._policy, self._predict])
        self._first_call = True

    def close(self) -> None:
        self._undo.close()

    def holds_state(self) -> bool:
        # Arbitrary code can't be looked into, so it has to say that it holds none.
        return self.spec.stateful is not False

    def _prepare_torch(self, seed: int) -> bool:
        """Whether torch is in use."""
        torch = sys.modules.get("torch")
        if torch is None:
            return False
        if self._eval_mode is None:
            from roboeval.policy.formats.torch_state import EvalMode

            self._undo.callback(torch.set_num_threads, torch.get_num_threads())
            self._eval_mode = EvalMode()
            self._undo.callback(self._eval_mode.restore)
        torch.manual_seed(seed)
        torch.set_num_threads(self._threads)
        return True


@contextmanager
def keeping_torch() -> Iterator[None]:
    """Leave torch as it was, or if it is first imported meanwhile, as an import leaves it."""
    if sys.modules.get("torch"):
        from roboeval.policy.formats.torch_state import keeping_settings

        with keeping_settings():
            yield
        return
    try:
        yield
    finally:
        if torch := sys.modules.get("torch"):
            torch.seed()
            torch.set_grad_enabled(True)


def _own_reset(policy: Any) -> Callable[[int], Any]:
    reset = getattr(policy, "reset", None)
    if reset is None:
        return lambda seed: None
    try:
        signature = inspect.signature(reset)
    except (TypeError, ValueError):  # Compiled code may not give one.
        return reset  # type: ignore[no-any-return]
    if seeded := seeded_reset(reset, signature, follows_protocol=True):
        return seeded
    raise ConfigError(f"The policy's reset{signature} must need no argument other than `seed`.")


def _to_array(value: Any) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        from roboeval.policy.formats.torch_state import to_numpy

        return to_numpy(value)
    return np.asarray(value)
