"""Putting a torch module back as it was."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any

import torch


class ModuleState:
    """A module's buffers, modes and plain attributes at one moment. Parameters aren't copied."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._attributes = [(part, _copied(vars(part))) for part in module.modules()]
        held = [value for part in module.modules() for value in vars(part).values()]
        tensors = [*module.buffers(), *(each for each in held if isinstance(each, torch.Tensor))]
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in tensors]
        self._buffers = [buffer for _, buffer in module.named_buffers()]

    def restore(self) -> None:
        for part, attributes in self._attributes:
            vars(part).clear()
            vars(part).update(_copied(attributes))
        for tensor, value in self._tensors:
            if not _same(tensor, value):  # Writing would upset a backward pass that is pending.
                tensor.data = value.clone()

    def buffers_changed(self) -> bool:
        now = list(self._module.buffers())
        replaced = [id(buffer) for buffer in now] != [id(buffer) for buffer in self._buffers]
        return replaced or not all(_same(tensor, value) for tensor, value in self._tensors)


def _same(tensor: torch.Tensor, value: torch.Tensor) -> bool:
    return tensor.shape == value.shape and torch.equal(tensor, value)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    # Hooks stay shared: the handles that remove them point to these very dicts.
    return {
        name: copy.copy(value)
        if isinstance(value, list | dict | deque | set) and "hook" not in name
        else value
        for name, value in attributes.items()
    }
