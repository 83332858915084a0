"""Finding out, by calling it, what a model's file doesn't say: state, and whether it batches."""

from __future__ import annotations

import logging
import random

import numpy as np

from roboeval.errors import ConfigError
from roboeval.messages import first_line
from roboeval.policy.protocol import Arrays, Backend

log = logging.getLogger(__name__)


def find_state(policy: Backend, inputs: Arrays) -> None:
    policy.reset(0)
    # Other inputs come in between, or a model that only remembers its inputs would seem the same.
    first, _, second = (predict(policy, each) for each in (inputs, _nudged(inputs), inputs))
    stateful = policy.holds_state() or not _agree(first, second)
    if stateful and policy.spec.stateful is False:
        raise ConfigError(
            "policy.stateful is false, but the model keeps state or draws random numbers."
        )
    policy.spec = policy.spec.model_copy(update={"stateful": policy.spec.stateful or stateful})
    policy.reset(0)
    if not _agree(first, predict(policy, inputs)):
        log.warning(
            "After a reset the policy answered the same inputs differently, so episodes depend on "
            "each other or on chance. Its reset(seed) must clear all state and seed all randomness."
        )


def check_batching(policy: Backend, inputs: Arrays, size: int) -> None:
    if problem := _batching_problem(policy, inputs, size):
        raise ConfigError(f"This policy {problem}, so it can't use --batch-size. Use --workers.")


def _batching_problem(policy: Backend, inputs: Arrays, size: int) -> str | None:
    if policy.spec.stateful:
        return "keeps state or randomness of its own"
    if any(port.shape and port.shape[0] for port in (policy.info.inputs or {}).values()):
        return "has a fixed batch size"
    rows = [inputs, *[_nudged(inputs)] * (size - 1)]
    alone = {at: predict(policy, rows[at]) for at in (0, size - 1)}
    try:
        together = predict(policy, {k: np.concatenate([row[k] for row in rows]) for k in inputs})
        alike = all(
            _alike(value, together[name][at : at + 1])
            for at, outputs in alone.items()
            for name, value in outputs.items()
        )
    except Exception as error:  # Whatever the model raises.
        return f"fails on a batch of {size} ({first_line(error)})"
    return None if alike else "answers differently in a batch"


def _alike(alone: np.ndarray, batched: np.ndarray) -> bool:
    """Looser than `_agree`, as a GPU chooses other kernels for another batch."""
    return alone.shape == batched.shape and np.allclose(alone, batched, 2e-2, 2e-2, equal_nan=True)


def _nudged(inputs: Arrays) -> Arrays:
    return {k: 0.9 * v + 0.01 if v.dtype.kind == "f" else v for k, v in inputs.items()}


def predict(policy: Backend, inputs: Arrays) -> Arrays:
    """With the same global random state each time, and on copies, which a model may write to."""
    random.seed(0)
    np.random.seed(0)
    copies = {name: value.copy() for name, value in inputs.items()}
    outputs = policy.predict(policy.to_device(copies))
    return {name: np.array(value) for name, value in outputs.items()}


def _agree(first: Arrays, second: Arrays) -> bool:
    """Within the rounding by which GPU kernels and a JIT's passes differ."""
    return all(np.allclose(first[k], second[k], 1e-4, 1e-5, equal_nan=True) for k in second)
