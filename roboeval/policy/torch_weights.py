"""Choosing one set of weights from a training checkpoint, and loading all of it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from roboeval.errors import CheckpointError
from roboeval.messages import listed

_WRAPPERS = ("module", "_orig_mod")
_EMA = re.compile(r"(^|[._])ema([._]|$)", re.IGNORECASE)

Tensors = dict[str, torch.Tensor]


def load_weights(module: torch.nn.Module, content: Any, chosen: str | None, origin: str) -> str:
    """Load strictly, and return the name of the set that was used ("" for the whole file)."""
    own = module.state_dict()
    keys = {_unwrapped(key): key for key in own}
    found = list(_flattened(content))
    stored = {key: tensor for key, _, tensor in found}
    if len(stored) < len(found):
        raise CheckpointError(
            f"Tensors in {origin} share a name once `module.` and `_orig_mod.` are dropped. "
            "Save one set of weights on its own."
        )
    sets = _weight_sets(stored, keys)
    if chosen is None:
        chosen = _only_set(sets, {key: holder for key, holder, _ in found}, origin)
    prefix = f"{_unwrapped(chosen)}." if chosen else ""
    weights = {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
    if chosen and not weights:
        raise CheckpointError(
            f"{origin} has no weights under '{chosen}'. Set policy.weights to one of: "
            f"{listed(repr(name) for name in sets)}."
        )
    _check_complete(weights, {short: own[key] for short, key in keys.items()}, origin)
    module.load_state_dict({keys[key]: value for key, value in weights.items()}, strict=True)
    return chosen


def count_values(content: Any) -> int:
    return sum(tensor.numel() for _, _, tensor in _flattened(content))


def _unwrapped(key: str) -> str:
    """Without the names that DataParallel and torch.compile add."""
    *path, leaf = key.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])


def _flattened(content: Any, holder: str = "") -> Iterator[tuple[str, str, torch.Tensor]]:
    """Each tensor's dotted name, the name of the mapping that holds it, and the tensor."""
    children = enumerate(content) if isinstance(content, list | tuple) else ()
    for key, value in content.items() if isinstance(content, Mapping) else children:
        if isinstance(value, torch.Tensor):
            yield _unwrapped(f"{holder}{key}"), holder, value
        else:
            yield from _flattened(value, f"{holder}{key}.")


def _weight_sets(stored: Tensors, wanted: Collection[str]) -> list[str]:
    """The prefixes that hold the model's tensors, leaving out chance matches of a few names."""
    counts: dict[str, int] = {}
    for key in stored:
        parts = key.split(".")
        for cut in range(len(parts)):
            if ".".join(parts[cut:]) in wanted:
                prefix = ".".join(parts[:cut])
                counts[prefix] = counts.get(prefix, 0) + 1
                break
    return [prefix for prefix, count in counts.items() if 2 * count > max(counts.values())]


def _only_set(sets: list[str], holders: Mapping[str, str], origin: str) -> str:
    """Choose for the user only where nothing that could matter is passed over."""
    if not sets:
        return ""
    prefix = f"{sets[0]}." if sets[0] else ""
    used = {holder for key, holder in holders.items() if key.startswith(prefix)}
    rest = [key for key in holders if not key.startswith(prefix)]
    passed_over = [key for key in rest if holders[key] in used or _EMA.search(key)]
    if len(sets) > 1 or passed_over:
        beside = f" Beside the model's are {listed(passed_over, 3)}." if len(sets) == 1 else ""
        raise CheckpointError(
            f"{origin} holds more than one set of weights.{beside} Choose with policy.weights: "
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
    lines = [f"\n  {len(keys)} {kind}: {listed(keys, 5)}" for kind, keys in faults.items() if keys]
    if lines:
        raise CheckpointError(
            f"The tensors in {origin} don't fit the model. Check policy.factory and "
            f"policy.factory_kwargs.{''.join(lines)}"
        )
