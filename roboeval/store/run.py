"""A run, read back from its folder."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from roboeval.errors import RunFolderError
from roboeval.store import layout
from roboeval.store.episode import Episode
from roboeval.store.files import read_record
from roboeval.store.manifest import Manifest, read_manifest
from roboeval.store.score import Score
from roboeval.store.summary import Artifacts, RolloutSummary, mean_of


@dataclass(frozen=True)
class Run:
    """The results of one rollout."""

    path: Path
    episodes: tuple[Episode, ...] = field(repr=False)
    manifest: Manifest = field(repr=False)

    @cached_property
    def score(self) -> Score:
        return Score.of(self.episodes)

    @property
    def success_rate(self) -> float | None:
        """From 0 to 1, or None where the environment gives no signal."""
        return self.score.success_rate

    @property
    def success_ci95(self) -> tuple[float, float] | None:
        return self.score.success_ci95

    @property
    def avg_reward(self) -> float | None:
        return mean_of(episode.reward for episode in self.episodes)

    @cached_property
    def summary(self) -> RolloutSummary:
        folders = (self.path / layout.episode_name(episode.index) for episode in self.episodes)
        parts = [read_record(RolloutSummary, folder / layout.SUMMARY) for folder in folders]
        return RolloutSummary.of([part.episodes[0] for part in parts], Artifacts())


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read a run folder."""
    folder = Path(os.path.abspath(path))
    if not (folder / layout.MANIFEST).is_file():
        raise RunFolderError(f"{folder} isn't a run folder: it has no {layout.MANIFEST}.")
    return Run(folder, read_episodes(folder), read_manifest(folder))


def read_episodes(folder: Path) -> tuple[Episode, ...]:
    files = folder.glob(f"ep*/{layout.EPISODE}")
    return tuple(sorted((read_record(Episode, file) for file in files), key=lambda e: e.index))
