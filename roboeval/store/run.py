"""The results of one rollout, wherever they were read from."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from importlib.resources.abc import Traversable
from pathlib import Path

from roboeval.store import foreign, layout
from roboeval.store.episode import Episode
from roboeval.store.files import read_record
from roboeval.store.lock import is_locked
from roboeval.store.manifest import Manifest
from roboeval.store.score import Score
from roboeval.store.summary import Artifacts, RolloutSummary, TimingSummary, mean_of


@dataclass(frozen=True)
class RunFiles:
    """Where the rest of a run is, on disk or in an archive. It is read only when asked for."""

    folder: Traversable | None = None
    """What holds the episodes' folders."""
    summaries: tuple[Traversable, ...] = ()
    """One for the whole run, or one for each episode."""
    timings: tuple[TimingSummary, ...] = ()
    """Theirs, if they have been read already."""
    gap: str | None = None
    """A sign that episodes are missing."""


@dataclass(frozen=True)
class Run:
    """The results of one rollout."""

    path: Path
    """Inside an archive, the archive's path followed by the run's name."""
    episodes: tuple[Episode, ...] = field(repr=False)
    manifest: Manifest | None = field(default=None, repr=False)
    """`run.json`. None for files that roboeval didn't write."""
    files: RunFiles = field(default=RunFiles(), repr=False, compare=False)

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
    def tasks(self) -> Counter[str]:
        """How many episodes each task has, where another tool's file names them."""
        named = (each for each in self.episodes if isinstance(each, foreign.TaskEpisode))
        return Counter(each.task for each in named if each.task)

    @property
    def label(self) -> str:
        if self.manifest:
            return self.manifest.checkpoint.label
        generic = self.path.name in (layout.SUMMARY, foreign.EVAL_INFO)
        name = self.path.parent.name if generic else self.path.name
        return name if self.step is None else f"step{self.step}"

    @property
    def step(self) -> int | None:
        """The checkpoint's training step."""
        if self.manifest:
            return self.manifest.checkpoint.step
        names = (self.path.name, self.path.parent.name, self.path.parent.parent.name)
        matches = (re.match(r"rollout-step(\d+)(-|$)", name) for name in names)
        return next((int(match[1]) for match in matches if match), None)

    @property
    def status(self) -> str:
        """As in `run.json`, but `interrupted` for a run whose process was killed."""
        if self.manifest is None:
            return "imported"
        killed = self.manifest.status == "running" and not is_locked(self.path)
        return "interrupted" if killed else self.manifest.status

    @property
    def incomplete(self) -> str | None:
        """Why its episodes may not be all that were planned, or None if they are."""
        if self.files.gap:
            return self.files.gap
        if self.status in ("finished", "imported"):
            return None
        return f"its status is '{self.status}'"

    @property
    def summary(self) -> RolloutSummary | None:
        """`rollout_summary.json`, read anew each time. None for LeRobot's results."""
        parts = [read_record(RolloutSummary, file) for file in self.files.summaries]
        if len(parts) <= 1:
            return next(iter(parts), None)
        return RolloutSummary.of([each for part in parts for each in part.episodes], Artifacts())

    @cached_property
    def timing(self) -> TimingSummary | None:
        """The five phases, pooled over all steps."""
        files = self.files
        parts = files.timings or [foreign.read_totals(f).timing_summary for f in files.summaries]
        return TimingSummary.pooled(parts) if parts else None

    @property
    def started_at(self) -> datetime:
        """For files that don't say: the time in the folder's name, or of its last change."""
        if self.manifest:
            return self.manifest.started_at
        with contextlib.suppress(ValueError):
            return datetime.strptime(self.path.name[-15:], "%Y%m%d-%H%M%S").astimezone()
        on_disk = next(path for path in (self.path, *self.path.parents) if path.exists())
        return datetime.fromtimestamp(on_disk.stat().st_mtime).astimezone()
