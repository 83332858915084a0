"""From what the user asked for to a checkpoint and one config."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from roboeval.config.base import validated
from roboeval.config.layers import ConfigSource, Layer, layer_from, merged, training_run_config
from roboeval.config.rollout import RUNS, RolloutConfig
from roboeval.engine.resume import with_stored_config
from roboeval.errors import ConfigError
from roboeval.policy.checkpoint import Checkpoint, Server
from roboeval.policy.lookup import find_checkpoint
from roboeval.store.files import sha256_of
from roboeval.store.manifest import CheckpointRecord

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    source: object
    """A Checkpoint, a Server, or a live module or policy."""
    config: RolloutConfig
    raced: bool = False
    home: Path = field(default_factory=Path.cwd)
    """The working folder when the run was asked for. The user's code may change to another."""

    @property
    def is_live(self) -> bool:
        return not isinstance(self.source, Checkpoint | Server)

    def changed(self, **options: Any) -> Request:
        return dataclasses.replace(self, config=self.config.model_copy(update=options))

    def record(self) -> CheckpointRecord:
        source = self.source
        if isinstance(source, Server):
            return CheckpointRecord(label=urlsplit(source.url).netloc.rpartition("@")[2])
        if not isinstance(source, Checkpoint):
            return CheckpointRecord(label=getattr(source, "__name__", type(source).__name__))
        return CheckpointRecord(
            label=source.label,
            path=str(source.path),
            sha256=source.sha256(),
            step=source.step,
            companions={str(file): sha256_of(file) for file in source.companions},
        )


def results_folder(source: object, home: Path = Path()) -> Path:
    """Where a checkpoint's run folders go."""
    if not isinstance(source, Checkpoint):
        return RUNS / ("remote" if isinstance(source, Server) else "live")
    if source.is_demo:
        return RUNS / "demo"
    inside = source.training_run.is_relative_to((home / RUNS).absolute())
    return source.training_run if inside else RUNS / source.training_run.name


def make_request(
    ckpt: object, config: ConfigSource, options: dict[str, Any], announce: bool = True
) -> Request:
    """Options win over `config`, and that over the training run's `roboeval.yaml`."""
    say = log.info if announce else log.debug
    live = ckpt is not None and not isinstance(ckpt, str | os.PathLike)
    named = {} if live or ckpt is None else {"ckpt": ckpt}
    asked = merged(layer_from(config), layer_from(options | named, "Bad option"))
    if asked.get("resume"):
        if live:
            raise ConfigError("A live policy's run can't be resumed.")
        asked = with_stored_config(asked, say)
    if asked.get("gpus_per_worker") and not asked.get("ray"):
        raise ConfigError("--gpus-per-worker is a request to a Ray cluster. Add --ray.")
    if live:
        return Request(ckpt, validated(RolloutConfig, asked | {"ckpt": None}, "Bad options"))
    if not asked.get("ckpt"):
        raise ConfigError("Say which checkpoint to run: --ckpt NAME_OR_PATH.")
    if asked["ckpt"].startswith(("ws://", "wss://")):
        return Request(Server(asked["ckpt"]), validated(RolloutConfig, asked, "Bad options"))
    return _checkpoint_request(asked, say)


def _checkpoint_request(asked: Layer, say: Callable[..., None]) -> Request:
    backend = asked.get("backend")
    checkpoint = find_checkpoint(asked["ckpt"], backend)
    takes_shared = not (checkpoint.is_demo or asked.get("resume"))
    if takes_shared and (shared := training_run_config(checkpoint.path)):
        say("config      %s", shared)
        asked = merged(layer_from(shared), asked)
        if asked.get("backend") != backend:
            checkpoint = find_checkpoint(asked["ckpt"], asked["backend"])
    say("checkpoint  %s", checkpoint.reference)
    asked = asked | {"ckpt": checkpoint.reference}
    return Request(checkpoint, validated(RolloutConfig, asked, "Bad options"))
