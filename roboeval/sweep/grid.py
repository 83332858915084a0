"""The cells of a sweep: checkpoints crossed with config values, each with a folder of its own."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import logging
import math
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from roboeval.config.layers import ConfigSource, merged, parse_yaml
from roboeval.engine.crew import Crew
from roboeval.engine.request import Request, make_request
from roboeval.engine.resume import HOW_NOT_WHAT
from roboeval.engine.runner import check_request, run_request
from roboeval.errors import ConfigError
from roboeval.policy.checkpoint import Checkpoint, Server
from roboeval.policy.lookup import find_checkpoints
from roboeval.store import layout
from roboeval.store.files import sha256_of
from roboeval.store.manifest import read_manifest
from roboeval.store.run import Run, RunFiles

log = logging.getLogger(__name__)

Source = Checkpoint | Server

MAX_CELLS = 10_000
_SHARED = ("ckpt", "episodes", "seed", "out", "resume")


def parse_axes(arguments: Sequence[str]) -> dict[str, list[Any]]:
    """From `latency_ms=0,40` and `perturb.mass=1,2`."""
    axes: dict[str, list[Any]] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        key = key.strip().replace("-", "_")
        values = parse_yaml(f"[{text}]", f"--vary {argument}")
        if not values or key in axes or len({json.dumps(each) for each in values}) < len(values):
            raise ConfigError(f"--vary {argument}: write KEY=A,B,C, with each key and value once.")
        if key in (*_SHARED, *HOW_NOT_WHAT):
            raise ConfigError(f"--vary {key}: all the cells of a sweep share that.")
        axes[key] = values
    return axes


@dataclass(frozen=True, eq=False)
class Cell:
    """One checkpoint or server under one setting of the axes, and its run folder."""

    request: Request
    label: str
    folder: Path

    @property
    def episodes(self) -> int:
        return self.request.config.episodes

    @property
    def is_begun(self) -> bool:
        return (self.folder / layout.MANIFEST).is_file()

    def run(self, crew: Crew, episodes: int, raced: bool = False) -> Run:
        """Run what its folder lacks of `episodes`, and return all it holds, which may be more."""
        log.info("%s: %d episodes", self.label, episodes)
        request, config = self.request, self.request.config
        if self.is_begun:
            log.info("keeping those already in %s", self.folder)
            stored = read_manifest(self.folder).config["episodes"]
            how = config.model_dump(include=set(HOW_NOT_WHAT), exclude_unset=True)
            options = how | {"resume": self.folder, "episodes": max(stored, episodes)}
            request = make_request(config.ckpt, None, options, announce=False)
        else:
            request = request.changed(out=self.folder, episodes=episodes)
        return run_request(dataclasses.replace(request, raced=raced), crew)

    def check(self, crew: Crew) -> None:
        """Raise what `run` would before its first episode, and write nothing."""
        log.info("%s: checking", self.label)
        check_request(self.request.changed(out=None), crew)


def first_episodes(run: Run, count: int) -> Run:
    """The run as it was after `count` episodes."""
    if len(run.episodes) == count:
        return run
    summaries = (run.path / layout.episode_name(index) / layout.SUMMARY for index in range(count))
    return Run(run.path, run.episodes[:count], run.manifest, RunFiles(run.path, tuple(summaries)))


@dataclass(frozen=True)
class Grid:
    """The settings that a sweep crosses with each checkpoint.

    Args:
        config: What all cells share, as a file or a mapping.
        options: What all cells share, winning over `config`.
        axes: The values of each config key that is varied.
        out: The absolute path of the folder for the cells and the report.
    """

    config: ConfigSource
    options: Mapping[str, Any]
    axes: Mapping[str, Sequence[Any]]
    out: Path

    def check_size(self, sources: int) -> None:
        if sources * math.prod(map(len, self.axes.values())) > MAX_CELLS:
            raise ConfigError(f"A sweep can have {MAX_CELLS:,} cells at most.")

    def cells(self, source: Source, name: str) -> list[Cell]:
        """One for each combination of the axes' values. `name` begins their labels."""
        return [
            self._cell(source, name, dict(zip(self.axes, values, strict=True)))
            for values in itertools.product(*self.axes.values())
        ]

    def _cell(self, source: Source, name: str, setting: dict[str, Any]) -> Cell:
        options = merged(self.options, *(_nested(key, value) for key, value in setting.items()))
        if isinstance(source, Server):
            reference, stem = source.url, _short_name(source).replace(":", "-")
        else:
            reference, stem = source.reference, source.name
        request = make_request(reference, self.config, options, announce=False)
        if not request.config.camera:  # Hundreds of videos are seldom wanted, and can be added.
            request = request.changed(no_video=True)
        values = [f"{key}={value}" for key, value in setting.items()]
        readable = layout.safe_name("-".join([stem, *values]))[:120]
        folder = self.out / f"rollout-{readable}-{_identity(request)}"
        return Cell(request, f"{name} ({', '.join(values)})" if values else name, folder)


def find_sources(names: Sequence[str], backend: str | None) -> list[Source]:
    """The checkpoints and servers that names, globs, folders and addresses stand for, in order."""
    found: list[Source] = []
    for name in names:
        if name.startswith(("ws://", "wss://")):
            found.append(Server(name))
        else:
            found += find_checkpoints([name], backend)
    return list(dict.fromkeys(found))


def names_of(sources: Sequence[Source]) -> dict[Source, str]:
    """A short name for each, or a longer one where two would share it."""
    short = {source: _short_name(source) for source in sources}
    uses = Counter(short.values())
    return {each: name if uses[name] == 1 else _long_name(each) for each, name in short.items()}


def _short_name(source: Source) -> str:
    if isinstance(source, Server):
        return urlsplit(source.url).netloc.rpartition("@")[2]  # Without any password.
    return source.label


def _long_name(source: Source) -> str:
    if isinstance(source, Server):
        return _short_name(source) + urlsplit(source.url).path
    return f"{source.training_run.name}/{source.path.name}"


def _nested(dotted: str, value: Any) -> dict[str, Any]:
    key, _, rest = dotted.partition(".")
    return {key: _nested(rest, value) if rest else value}


def _identity(request: Request) -> str:
    """Other weights, options or code give another folder, so a stale cell is never reused."""
    if isinstance(request.source, Server):  # Its address says nothing of its weights.
        return f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"
    config, record = request.config, request.record()
    files = []
    if config.policy.statistics and record.path:
        files.append(Path(record.path).parent / config.policy.statistics)
    unrelated = {"ckpt", "episodes", "out", "policy", *HOW_NOT_WHAT}
    parts = [
        record.sha256,
        record.label,
        sorted(record.companions.values()),
        config.code_hashes(),
        [sha256_of(file) for file in files if file.is_file()],
        config.model_dump(mode="json", exclude_defaults=True, exclude=unrelated),
        config.policy.model_dump(mode="json", exclude_unset=True),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]
