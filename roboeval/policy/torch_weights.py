"""Choosing one set of weights from a training checkpoint, and loading all of it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from roboeval.errors import CheckpointError

_WRAPPERS = ("module", "_orig_mod")
_EMA = re.compile(r"(^|[._])ema([._]|$)", re.IGNORECASE)

Tensors = dict[str, torch.Tensor]


def load_weights(module: torch.nn.Module, content: Any, chosen: str | None, origin: str) -> str:
    """Load strictly, and return the name of the set that was used ("" for the whole file)."""
    own = module.state_dict()
    keys = {_unwrapped(key): key for key in own}
    stored = _flattened(content)
    sets = _weight_sets(stored, keys)
    if chosen is None:
        chosen = _only_set(sets, stored, origin)
    prefix = f"{_unwrapped(chosen)}." if chosen else ""
    weights = {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
    if not weights:
        raise CheckpointError(
            f"{origin} has no weights under '{chosen}'. Set policy.weights to one of: "
            f"{_listed(repr(name) for name in sets)}."
        )
    _check_complete(weights, {short: own[key] for short, key in keys.items()}, origin)
    module.load_state_dict({keys[key]: value for key, value in weights.items()}, strict=True)
    return chosen


def _unwrapped(key: str) -> str:
    """Without the names that DataParallel and torch.compile add."""
    *path, leaf = key.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])


def _flattened(content: Any, prefix: str = "") -> Tensors:
    if isinstance(content, torch.Tensor):
        return {_unwrapped(prefix.removesuffix(".")): content}
    children = enumerate(content) if isinstance(content, list | tuple) else ()
    flat: Tensors = {}
    for key, value in content.items() if isinstance(content, Mapping) else children:
        inner = _flattened(value, f"{prefix}{key}.")
        if clash := flat.keys() & inner.keys():
            raise CheckpointError(
                f"Two tensors are called '{min(clash)}' once `module.` and `_orig_mod.` are "
                "dropped. Save one set of weights on its own."
            )
        flat |= inner
    return flat


def _weight_sets(stored: Tensors, wanted: Collection[str]) -> list[str]:
    """The prefixes under which more than half as many of the model's tensors lie as under any."""
    counts: dict[str, int] = {}
    for key in stored:
        parts = key.split(".")
        for cut in range(len(parts)):
            if ".".join(parts[cut:]) in wanted:
                prefix = ".".join(parts[:cut])
                counts[prefix] = counts.get(prefix, 0) + 1
                break
    return [prefix for prefix, count in counts.items() if 2 * count > max(counts.values())]


def _only_set(sets: list[str], stored: Tensors, origin: str) -> str:
    if not sets:
        return ""
    averaged = any(_EMA.search(key) for key in stored if not key.startswith(sets[0]))
    if len(sets) > 1 or averaged:
        others = " It also holds EMA weights that don't fit the model." if len(sets) == 1 else ""
        raise CheckpointError(
            f"{origin} holds more than one set of weights.{others} Choose with policy.weights: "
            f"{' or '.join(repr(name) for name in sets)}."
        )
    return sets[0]


def _check_complete(weights: Tensors, wanted: Mapping[str, torch.Tensor], origin: str) -> None:
    faults = {
        "missing": [key for key in wanted if key not in weights],
        "not in the model": [key for key in weights if key not in wanted],
        "of another shape": [
            f"{key} {list(value.shape)} for {list(wanted[key].shape)}"
            for key, value in weights.items()
            if key in wanted
            and not torch.nn.parameter.is_lazy(wanted[key])
            and value.shape != wanted[key].shape
        ],
    }
    lines = [f"\n  {len(keys)} {kind}: {_listed(keys)}" for kind, keys in faults.items() if keys]
    if lines:
        raise CheckpointError(
            f"The tensors in {origin} don't fit the model. Check policy.factory and "
            f"policy.factory_kwargs.{''.join(lines)}"
        )


def _listed(names: Any, most: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")
