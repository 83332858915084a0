"""One side of a parity check, run on a batch of recorded inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import numpy as np

from roboeval.export.subject import NOISE_PREFIX, row_count
from roboeval.policy.protocol import Arrays, Backend

if TYPE_CHECKING:
    from roboeval.policy.torch_backend import TorchBackend


class ProbedModel:
    """It is fed by the first side's names, and given shared noise where it can take it."""

    def __init__(self, policy: Backend, names: Mapping[str, str], rows: Arrays) -> None:
        self.policy, self._names = policy, names
        self._torch = cast("TorchBackend", policy) if policy.info.backend == "torch" else None
        policy.wanted = None
        ports = (policy.info.inputs or {}).values()
        self.fixed_batch = next((p.shape[0] for p in ports if p.shape and p.shape[0]), None)
        self.noise = self._noise_shapes(rows)

    def use_own_noise(self) -> None:
        """Only torch can. A graph's noise inputs have to be fed."""
        if self._torch:
            self.noise = {}

    def run(self, rows: Arrays, batch_size: int, seed: int = 0) -> dict[str, np.ndarray]:
        count, feed = row_count(rows), self._renamed(rows)
        for position, (name, shape) in enumerate(self.noise.items()):
            rng = np.random.default_rng(position)
            feed[name] = rng.standard_normal((count, *shape), np.float32)
        parts, policy = [], with_fed_noise(self.policy, self.noise)
        for start in range(0, count, batch_size):
            policy.reset(seed + start)
            batch = {name: value[start : start + batch_size].copy() for name, value in feed.items()}
            outputs = policy.predict(policy.to_device(batch))
            parts.append({name: np.array(value) for name, value in outputs.items()})
        return {name: np.concatenate([np.atleast_1d(p[name]) for p in parts]) for name in parts[0]}

    def random_outputs(self, rows: Arrays) -> set[str]:
        """Those that still depend on randomness of the model's own."""
        few = {name: value[:4] for name, value in rows.items()}
        first, second = (self.run(few, self.fixed_batch or 1, seed) for seed in (0, 100))
        varying = {
            n for n in first if not np.allclose(first[n], second[n], 1e-5, 1e-6, equal_nan=True)
        }
        return varying | set(getattr(self.policy, "random_outputs", ()))

    def _renamed(self, rows: Arrays) -> dict[str, np.ndarray]:
        return {own: rows[name] for name, own in self._names.items()}

    def _noise_shapes(self, rows: Arrays) -> dict[str, tuple[int, ...]]:
        if self._torch:
            from roboeval.export.noise import noise_shapes

            return noise_shapes(self._torch, self._renamed(rows))
        return {
            name: tuple(axis or 1 for axis in (port.shape or ())[1:])
            for name, port in (self.policy.info.inputs or {}).items()
            if name.startswith(NOISE_PREFIX)
        }


def with_fed_noise(policy: Backend, shapes: Mapping[str, tuple[int, ...]]) -> Backend:
    """The model, taking its random draws as inputs of these shapes. A graph already does."""
    if not shapes or policy.info.backend != "torch":
        return policy
    from roboeval.export.noise import NoiseFedModel

    return NoiseFedModel(cast("TorchBackend", policy), shapes)
