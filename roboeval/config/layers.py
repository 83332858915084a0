"""Laying flags over config files, and config files over each other."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roboeval.config.base import validated
from roboeval.config.code import anchored
from roboeval.config.rollout import RolloutConfig
from roboeval.config.yaml_file import read_yaml
from roboeval.errors import ConfigError

log = logging.getLogger(__name__)

_TRAINING_RUN_CONFIGS = ("roboeval.yaml", "roboeval.yml")
_NUMBER_OR_BOOL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)

Layer = dict[str, Any]
"""The keys that one source of options really sets."""
ConfigSource = RolloutConfig | Mapping[str, Any] | str | os.PathLike[str] | None


def merged(*layers: Mapping[str, Any]) -> Layer:
    """Later layers win. Mappings are merged key by key, and anything else is replaced."""
    result: Layer = {}
    for layer in layers:
        for key, value in layer.items():
            below = result.get(key)
            if isinstance(value, Mapping) and isinstance(below, Mapping):
                value = merged(below, value)
            result[key] = value
    return result


def flattened(nested: Mapping[str, Any], prefix: str = "") -> Layer:
    """With dotted keys."""
    flat: Layer = {}
    for key, value in nested.items():
        name = f"{prefix}{key}"
        flat |= flattened(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def layer_from(source: ConfigSource, origin: str = "config") -> Layer:
    if isinstance(source, str | os.PathLike):
        return _read_layer(Path(source))
    return _as_layer(source or {}, origin, Path.cwd())


def training_run_config(checkpoint: Path) -> Path | None:
    """The nearest `roboeval.yaml` above a checkpoint."""
    folders = (checkpoint, *checkpoint.parents)
    candidates = (folder / name for folder in folders for name in _TRAINING_RUN_CONFIGS)
    return next((path for path in candidates if path.is_file()), None)


def _read_layer(path: Path) -> Layer:
    data = read_yaml(path) or {}
    if not data:
        log.warning("%s is empty.", path)
    if not isinstance(data, dict):
        raise ConfigError(f"{path} must hold `key: value` lines, such as `episodes: 10`.")
    folder = path.absolute().parent
    layer = _as_layer(data, str(path), folder)
    keywords = {**layer.get("env_kwargs", {}), **layer.get("policy", {}).get("factory_kwargs", {})}
    for key, value in keywords.items():
        # These have no declared type, so there is no telling whether text was meant.
        if isinstance(value, str) and _NUMBER_OR_BOOL.fullmatch(value):
            log.warning("%s: %s is in quotes, so it is passed on as the text %r.", path, key, value)
    if layer.get("ckpt") and os.path.exists(folder / layer["ckpt"]):
        layer["ckpt"] = str(folder / layer["ckpt"])
    return layer


def _as_layer(data: Any, origin: str, folder: Path) -> Layer:
    layer = validated(RolloutConfig, data, origin).model_dump(exclude_unset=True)
    _anchor_paths(layer, folder)
    _add_implied_keys(layer)
    return layer


def _anchor_paths(layer: Layer, folder: Path) -> None:
    policy = layer.get("policy", {})
    for section, key in ((layer, "ckpt"), (layer, "env"), (policy, "env"), (policy, "factory")):
        if section.get(key):
            section[key] = anchored(section[key], folder)
    if policy.get("statistics") and (folder / policy["statistics"]).is_file():
        policy["statistics"] = str(folder / policy["statistics"])  # Else it is beside the weights.


def _add_implied_keys(layer: Layer) -> None:
    """What one key implies for another must win over the layers below, as the key itself does."""
    policy = layer.get("policy", {})
    for key in ("env", "action_steps", "ensemble_decay"):
        if policy.get(key) is not None and layer.get(key) is None:
            layer[key] = policy[key]
    for key, opposite in (("deterministic", "stochastic"), ("stochastic", "deterministic")):
        if layer.get(key):
            layer[opposite] = False
    if layer.get("camera"):
        layer.setdefault("no_video", False)
