"""Borrowing torch and its modules, and putting them back as they were."""

from __future__ import annotations

import copy
import functools
import gc
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

_SEARCH_DEPTH = 6
_LONGEST_SEARCHED = 1000
"""A longer collection is data, such as a replay buffer."""


@contextmanager
def keeping_generators() -> Iterator[None]:
    """`torch.manual_seed` seeds every device's generator, so all are put back."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=list(gpus), device_type="cuda"))
        if torch.backends.mps.is_available():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield


@contextmanager
def keeping_settings() -> Iterator[None]:
    """Put back torch's generators, thread count and grad mode."""
    with keeping_generators(), ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        yield


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return tensor.numpy(force=True)


class EvalMode:
    """Puts modules in eval mode, and later gives each part the mode that it had."""

    def __init__(self) -> None:
        # Weak, as a policy may make a new module for each episode.
        self._parts: weakref.WeakValueDictionary[int, torch.nn.Module]
        self._parts = weakref.WeakValueDictionary()
        self._was_training: dict[int, bool] = {}
        self._switched: list[weakref.ref[torch.nn.Module]] = []

    def apply(self, module: torch.nn.Module) -> None:
        """Only once, so that a policy can still switch a module back on purpose."""
        if id(module) in self._parts:
            return
        for part in module.modules():
            # A frozen TorchScript module has no mode.
            if id(part) not in self._parts and hasattr(part, "training"):
                self._parts[id(part)], self._was_training[id(part)] = part, part.training
        was_training = getattr(module, "training", False)
        with suppress(NotImplementedError):  # An exported program's mode is fixed in its graph.
            module.eval()
            if was_training:
                self._switched.append(weakref.ref(module))

    def apply_within(self, holder: object) -> None:
        """To the modules among an object's attributes, collections and closures."""
        level = [holder]
        seen: set[int] = set()
        for _ in range(_SEARCH_DEPTH):
            fresh = {id(each): each for each in level if id(each) not in seen}
            seen |= fresh.keys()
            for each in fresh.values():
                if issubclass(type(each), torch.nn.Module):
                    self.apply(each)  # type: ignore[arg-type]
            level = [inner for each in fresh.values() for inner in _held_by(each)]

    @contextmanager
    def catching_calls(self) -> Iterator[None]:
        """Apply to any module that this thread calls, wherever it is kept and whenever made."""
        thread = threading.get_ident()

        def before_call(module: torch.nn.Module, _: Any) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                self.apply(module)

        with torch.nn.modules.module.register_module_forward_pre_hook(before_call):
            yield

    def restore(self) -> None:
        for reference in reversed(self._switched):
            if (module := reference()) is not None:
                module.train()  # A module's own `train` may do more, such as unmerge LoRA weights.
        for key, part in self._parts.items():
            part.training = self._was_training[key]


def _held_by(value: Any) -> list[Any]:
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    if isinstance(value, dict | list | tuple | set | deque):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _LONGEST_SEARCHED else []
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        cells = gc.get_referents(*value.__closure__ or ())
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*cells, *used, value.__defaults__]
    return list(getattr(value, "__dict__", {}).values())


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
