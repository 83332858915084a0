"""The spec inside a checkpoint, with the user's changes laid over it."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from roboeval.config.base import validated
from roboeval.config.layers import merged
from roboeval.config.policy_spec import PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import CheckpointError
from roboeval.policy.statistics_file import read_statistics, with_numbers

log = logging.getLogger(__name__)

# Not the whole package: `roboeval:rollout`, given the right arguments, would run anything.
_TRUSTED_FACTORIES = ("roboeval.demo.network:DemoNetwork",)
OPT_IN = "If you trust where it came from, pass --trust-checkpoint."
BUILD_KEYS = ("factory", "factory_kwargs", "weights")
"""The keys that make a torch module from a file of weights."""


def without_unused(
    spec: PolicySpec, keys: Iterable[str], kind: str, config: RolloutConfig
) -> PolicySpec:
    """Drop keys that do nothing for this kind of policy, so that a run doesn't record them.

    They aren't refused, as one config may serve several kinds. A resumed run keeps its record.
    """
    blank = PolicySpec()
    unused = [key for key in keys if getattr(spec, key) != getattr(blank, key)]
    if config.resume or not unused:
        return spec
    log.warning("Ignoring %s: not used by %s.", ", ".join(f"policy.{k}" for k in unused), kind)
    return spec.model_copy(update={key: getattr(blank, key) for key in unused})


def resolve_spec(embedded: Any, config: RolloutConfig, origin: Path) -> PolicySpec:
    """`embedded` is JSON text, a mapping or None, straight from an untrusted file."""
    try:
        data = json.loads(embedded) if embedded and isinstance(embedded, str | bytes) else embedded
    except ValueError as error:
        raise CheckpointError(f"The spec inside {origin} isn't valid JSON: {error}.") from None
    own = validated(PolicySpec, data or {}, f"The spec inside {origin}")
    if not config.trust_checkpoint:
        _refuse_code(own, config, origin)
    return overridden(own, config, origin.parent)


def overridden(own: PolicySpec, config: RolloutConfig, folder: Path = Path()) -> PolicySpec:
    layers = [spec.model_dump(exclude_unset=True) for spec in (own, config.policy)]
    if config.deterministic or config.stochastic:
        layers.append({"action": {"deterministic": config.deterministic}})
    data = merged(*layers)
    file = data.pop("statistics", None)
    statistics = read_statistics(folder / file) if file else {}
    origin = str(folder / file) if file else "policy.statistics names no file, so it"
    spec = validated(PolicySpec, with_numbers(data, statistics, origin), "policy")
    before, after = _trained_with(own), _trained_with(spec)
    for key, value in before.items():
        if value is not None and after[key] != value and not own.statistics:
            log.warning("The config overrides the checkpoint's own %s.", key)
    return spec


def _trained_with(spec: PolicySpec) -> Mapping[str, Any]:
    inputs = {f"normalisation of '{name}'": item.normalize for name, item in spec.inputs.items()}
    return {
        "control rate": spec.control_hz,
        "normalisation of actions": spec.action.normalize,
        **inputs,
    }


def _refuse_code(own: PolicySpec, config: RolloutConfig, origin: Path) -> None:
    named = []
    if own.factory and own.factory not in _TRUSTED_FACTORIES and not config.policy.factory:
        named.append(own.factory)
    if own.env and ":" in own.env and not (config.env or config.policy.env):
        named.append(own.env)
    if named:
        raise CheckpointError(
            f"The spec inside {origin} names code to import: {', '.join(named)}. {OPT_IN}"
        )
