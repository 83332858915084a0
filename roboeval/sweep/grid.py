"""The cells of a sweep: checkpoints crossed with config values, each with a folder of its own."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roboeval.config.layers import ConfigSource, merged
from roboeval.config.yaml_file import parse_yaml
from roboeval.engine.crew import Crew
from roboeval.engine.request import Request, make_request
from roboeval.engine.resume import HOW_NOT_WHAT
from roboeval.engine.runner import check_request, run_request
from roboeval.errors import ConfigError
from roboeval.policy.checkpoint import Checkpoint
from roboeval.store import layout
from roboeval.store.files import sha256_of
from roboeval.store.manifest import read_manifest
from roboeval.store.run import Run, RunFiles

log = logging.getLogger(__name__)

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
    request: Request
    label: str
    folder: Path

    @property
    def episodes(self) -> int:
        return self.request.config.episodes

    def run(self, crew: Crew, episodes: int, raced: bool = False) -> Run:
        """Do what its folder lacks, and return the first `episodes` of what it then holds."""
        log.info("%s: %d episodes", self.label, episodes)
        request, config = self.request, self.request.config
        if (self.folder / layout.MANIFEST).is_file():
            log.info("keeping those already in %s", self.folder)
            stored = read_manifest(self.folder).config["episodes"]
            how = config.model_dump(include=set(HOW_NOT_WHAT), exclude_unset=True)
            options = how | {"resume": self.folder, "episodes": max(stored, episodes)}
            request = make_request(config.ckpt, None, options, announce=False)
        else:
            request = request.changed(out=self.folder, episodes=episodes)
        run = run_request(dataclasses.replace(request, raced=raced), crew)
        return run if len(run.episodes) == episodes else _first_episodes(run, episodes)


def check_settings(cells: Sequence[Cell], crew: Crew) -> None:
    """Try each new setting on the first checkpoint, so that a bad one doesn't cost hours."""
    for cell in cells[1:]:
        is_new = not (cell.folder / layout.MANIFEST).is_file()
        if is_new and cell.request.source == cells[0].request.source:
            log.info("%s: checking", cell.label)
            check_request(cell.request.changed(out=None), crew)


def warn_of_edits(runs: Iterable[Run]) -> None:
    """Each cell loads the code as it is when its turn comes."""
    first_seen: dict[tuple[str, ...], dict[str, str]] = {}
    for run in runs:
        assert run.manifest is not None
        config, hashes = run.manifest.config, run.manifest.provenance.code_sha256
        shared = {key: value for key, value in hashes.items() if not key.startswith("ckpt")}
        if first_seen.setdefault((config["env"], config["policy"]["factory"]), shared) != shared:
            log.warning("Code was edited during the sweep, so its cells ran different versions.")
            return


def _first_episodes(run: Run, count: int) -> Run:
    summaries = (run.path / layout.episode_name(index) / layout.SUMMARY for index in range(count))
    return Run(run.path, run.episodes[:count], run.manifest, RunFiles(run.path, tuple(summaries)))


@dataclass(frozen=True)
class Grid:
    config: ConfigSource
    options: Mapping[str, Any]
    axes: Mapping[str, Sequence[Any]]
    out: Path

    def cells(self, checkpoints: Sequence[Checkpoint]) -> list[Cell]:
        if len(checkpoints) * math.prod(map(len, self.axes.values())) > MAX_CELLS:
            raise ConfigError(f"A sweep can have {MAX_CELLS:,} cells at most.")
        labels = Counter(each.label for each in checkpoints)
        combinations = itertools.product(*self.axes.values())
        settings = [dict(zip(self.axes, values, strict=True)) for values in combinations]
        return [
            self._cell(each, each.label if labels[each.label] == 1 else _long_name(each), setting)
            for each in checkpoints
            for setting in settings
        ]

    def _cell(self, checkpoint: Checkpoint, name: str, setting: dict[str, Any]) -> Cell:
        options = merged(self.options, *(_nested(key, value) for key, value in setting.items()))
        request = make_request(checkpoint.reference, self.config, options, announce=False)
        if not request.config.camera:  # Hundreds of videos are seldom wanted, and can be added.
            request = request.changed(no_video=True)
        values = [f"{key}={value}" for key, value in setting.items()]
        readable = layout.safe_name("-".join([checkpoint.name, *values]))[:120]
        folder = self.out / f"rollout-{readable}-{_identity(request)}"
        return Cell(request, f"{name} ({', '.join(values)})" if values else name, folder)


def _long_name(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.training_run.name}/{checkpoint.path.name}"


def _nested(dotted: str, value: Any) -> dict[str, Any]:
    key, _, rest = dotted.partition(".")
    return {key: _nested(rest, value) if rest else value}


def _identity(request: Request) -> str:
    """Other weights, options or code give another folder, so a stale cell is never reused."""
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
