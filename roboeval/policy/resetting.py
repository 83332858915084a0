"""Calling a policy's or a module's own `reset`, whatever its signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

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
