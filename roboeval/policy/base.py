"""What the harness asks of a policy, and of a loaded model."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from roboeval.config.policy import PolicySpec

Arrays = Mapping[str, np.ndarray]
ONLY_OUTPUT = "actions"
"""The name given to the output of a model that returns one bare array."""


@runtime_checkable
class Policy(Protocol):
    """Maps inputs to a whole chunk of actions. When it is called is up to the harness."""

    @property
    def spec(self) -> PolicySpec: ...

    def predict(self, inputs: Arrays) -> np.ndarray | Arrays:
        """[batch, horizon, action] or [batch, action], alone or among other named outputs.

        `inputs` has an array for each input of the spec, with the batch axis first.
        """

    def reset(self, seed: int) -> None:
        """Forget the last episode, and seed any randomness."""


@dataclass(frozen=True)
class Port:
    """An input or output of a model, as far as its file describes it."""

    shape: tuple[int | None, ...] | None = None
    """With None for an axis of any length."""
    dtype: str | None = None
    required: bool = True

    def accepts(self, given: Port) -> bool:
        if self.dtype not in (None, given.dtype):
            return False
        if self.shape is None or given.shape is None:
            return True
        axes = zip(self.shape, given.shape, strict=False)
        return len(self.shape) == len(given.shape) and all(a in (None, b) for a, b in axes)

    def __str__(self) -> str:
        axes = ["?" if axis is None else str(axis) for axis in self.shape or ()]
        shape = "" if self.shape is None else f"[{', '.join(axes)}]"
        return f"{self.dtype or ''}{shape}" or "any shape"


@dataclass(frozen=True)
class ModelInfo:
    """What was loaded, and where it really runs. Its ports have the batch axis first."""

    backend: str
    device: str
    inputs: Mapping[str, Port] | None = None
    """None if the model takes any names."""
    outputs: Mapping[str, Port] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    """Recorded in `run.json`: the execution provider, the set of weights and the like."""


class Model(ABC):
    """A loaded model. The harness completes `spec` as it learns of the environment."""

    spec: PolicySpec
    info: ModelInfo
    wanted: list[str] | None = None
    """The outputs that `predict` must return. All of them until the harness has chosen."""

    def to_device(self, inputs: Arrays) -> Any:
        """The last part of preprocessing. The result goes to `predict`."""
        return inputs

    @abstractmethod
    def predict(self, inputs: Any) -> Arrays:
        """The outputs, on the host. The device is idle when this returns."""

    @abstractmethod
    def reset(self, seed: int) -> None: ...

    def holds_state(self) -> bool:
        """Whether the calls since `reset` are known to have used hidden state or randomness."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release the model, and put back whatever was borrowed from the caller."""


_NOT_SEEDS = ("done", "dones", "env_ids", "env_idx", "mask", "batch_size", "num_envs")


def seeded_reset(
    reset: Callable[..., Any], signature: inspect.Signature, follows_protocol: bool
) -> Callable[[int], Any] | None:
    """`reset` as a function of the seed, or None if it needs something else.

    Args:
        follows_protocol: It is a `Policy`'s, whose first argument is the seed under any name.
    """
    parameters = list(signature.parameters.values())
    named = [each for each in parameters if "seed" in each.name.lower().split("_")]
    kinds = {each.kind for each in parameters}
    if named and named[0].kind is not named[0].POSITIONAL_ONLY and _takes(signature, named[0].name):
        return lambda seed: reset(**{named[0].name: seed})
    if parameters and _takes(signature, None, positional=True):
        first = parameters[0]
        if first in named or (follows_protocol and first.name not in _NOT_SEEDS):
            return reset
    if inspect.Parameter.VAR_POSITIONAL in kinds:  # It may pass them on to anything.
        return None
    if _takes(signature, "seed"):
        return lambda seed: reset(seed=seed)
    return (lambda seed: reset()) if _takes(signature, None) else None


def _takes(signature: inspect.Signature, keyword: str | None, positional: bool = False) -> bool:
    try:
        signature.bind(*([0] if positional else []), **({keyword: 0} if keyword else {}))
    except TypeError:
        return False
    return True
