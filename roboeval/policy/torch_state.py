"""Putting a torch module back as it was."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def keeping_generators() -> Iterator[None]:
    """`torch.manual_seed` seeds every device's generator, so all are put back."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=list(gpus), device_type="cuda"))
        if torch.backends.mps.is_available():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield


class ModuleState:
    """A module's buffers, modes and plain attributes at one moment. Parameters aren't copied."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}
        for part in module.modules():
            self._remember(vars(part))
        self._buffers = list(module.buffers())

    def _remember(self, value: Any) -> None:
        if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
            self._tensors[id(value)] = value, value.detach().clone()
        elif isinstance(value, dict | list | deque | set) and id(value) not in self._containers:
            content = dict(value) if isinstance(value, dict) else copy.copy(value)
            self._containers[id(value)] = value, content
            for inner in content.values() if isinstance(content, dict) else content:
                self._remember(inner)

    def restore(self) -> None:
        """In place, so that whatever else refers to these objects sees them restored too."""
        for container, content in self._containers.values():
            if _identities(container) != _identities(content):
                container.clear()
                refill = container.update if isinstance(content, dict | set) else container.extend
                refill(content)
        for tensor, value in self._tensors.values():
            if not _same(tensor, value):  # Writing would upset a backward pass that is pending.
                tensor.data = value.clone()

    def buffers_changed(self) -> bool:
        replaced = _identities(self._module.buffers()) != _identities(self._buffers)
        return replaced or not all(_same(*pair) for pair in self._tensors.values())


def _identities(container: Any) -> list[object]:
    if isinstance(container, dict):
        return [(key, id(value)) for key, value in container.items()]
    return [id(value) for value in container]


def _same(tensor: torch.Tensor, value: torch.Tensor) -> bool:
    return tensor.shape == value.shape and torch.equal(tensor, value)
