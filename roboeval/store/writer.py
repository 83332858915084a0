"""Keeping a run folder's own two files in step with its episodes."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from roboeval.store import layout
from roboeval.store.episode import read_step_times, write_episode_summary
from roboeval.store.files import read_record, write_record
from roboeval.store.manifest import Latency, Manifest
from roboeval.store.reading import read_episodes
from roboeval.store.run import Run, RunFiles
from roboeval.store.score import Score, score_warnings
from roboeval.store.summary import Artifacts, RolloutSummary


def conclude(folder: Path, manifest: Manifest, camera: str | None) -> Run:
    """Summarise the episodes that are on disk, however the run ended."""
    episodes = read_episodes(folder)
    folders = [folder / layout.episode_name(episode.index) for episode in episodes]
    write_summaries(folder, folders, camera)
    results = {
        "score": Score.of(episodes),
        "forward_step_ms": _latency(folders, 1000 / manifest.control_hz),
        "warnings": list(dict.fromkeys([*manifest.warnings, *score_warnings(episodes)])),
    }
    manifest = manifest.model_copy(update=results)
    write_record(folder / layout.MANIFEST, manifest)
    return Run(folder, episodes, manifest, RunFiles(folder, (folder / layout.SUMMARY,)))


def write_summaries(folder: Path, episode_folders: list[Path], camera: str | None) -> None:
    """Pool the episodes' summaries, first pointing each at the files that it has by now."""
    summaries = []
    for each in episode_folders:
        stored = read_record(RolloutSummary, each / layout.SUMMARY)
        summary = stored.episodes[0]
        if stored.artifacts != Artifacts.found_in(each, camera):
            summary = write_episode_summary(each, summary, camera)
        summaries.append(summary)
    artifacts = Artifacts.found_in(folder, camera)
    write_record(folder / layout.SUMMARY, RolloutSummary.of(summaries, artifacts))


def _latency(episode_folders: list[Path], period_ms: float) -> Latency | None:
    forward_ms, steps, late = [np.empty(0)], 0, 0
    for folder in episode_folders:
        times, forward = read_step_times(folder)
        forward_ms.append(times[forward])
        steps, late = steps + len(times), late + int((times > period_ms).sum())
    if not steps:
        return None
    p50, p95, p99 = np.percentile(np.concatenate(forward_ms), [50, 95, 99])
    return Latency(p50=p50, p95=p95, p99=p99, share_over_control_period=late / steps)
