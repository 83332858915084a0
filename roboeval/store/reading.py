"""Finding and reading runs in folders, summary files and archives."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import Path

from roboeval.errors import RunFolderError
from roboeval.store import foreign, layout
from roboeval.store.episode import Episode
from roboeval.store.files import ArchivePath, open_archive, read_json, read_record
from roboeval.store.manifest import Manifest, read_manifest
from roboeval.store.run import Run, RunFiles
from roboeval.store.score import Score
from roboeval.store.summary import TimingSummary

log = logging.getLogger(__name__)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read a run folder, a summary file, LeRobot's `eval_info.json`, or an archive of one run."""
    runs = load_runs(Path(path))
    if len(runs) > 1:
        listing = "".join(f"\n  {run.path}" for run in runs[:20])
        raise RunFolderError(f"{path} holds {len(runs)} runs. Name one:{listing}")
    return runs[0]


def load_runs(path: Path) -> list[Run]:
    """Every run at or beneath `path`, in order of training step."""
    runs = [read_run(location) for location in locate_runs(path)]
    if not runs:
        raise RunFolderError(f"There is no run in {path}.")
    return sorted(runs, key=lambda run: (run.step is None, run.step or 0, run.path.name))


def readable_runs(path: Path) -> list[Run]:
    """For browsing: one damaged run mustn't hide all the others."""
    runs = []
    for location in locate_runs(path):
        try:
            runs.append(read_run(location))
        except RunFolderError as error:
            log.warning("%s", error)
    return runs


def size_of(run: Run) -> int:
    """In bytes, unpacked."""
    if isinstance(folder := run.files.folder, ArchivePath):
        return folder.size()
    files = run.path.rglob("*") if run.path.is_dir() else [run.path]
    return sum(file.stat().st_size for file in files if file.is_file())


def locate_runs(path: Path) -> Iterator[Traversable]:
    path = Path(os.path.abspath(path))
    for archive in (path, *path.parents):
        if archive.suffix.lower() == ".zip" and os.path.isfile(archive):
            inside = ArchivePath(open_archive(archive)).joinpath(*path.relative_to(archive).parts)
            return _runs_in(inside, set()) if archive == path or inside.exists() else iter(())
    if not os.path.exists(path):
        raise RunFolderError(f"There is no {path}.")
    ours = path.name in (layout.SUMMARY, layout.MANIFEST) and _has_record(path.parent)
    return _runs_in(path.parent if ours else path, set())


def _has_record(folder: Traversable) -> bool:
    return (folder / layout.MANIFEST).is_file() or (folder / layout.EPISODE).is_file()


def _runs_in(place: Traversable, visited: set[str]) -> Iterator[Traversable]:
    if not place.is_dir():
        yield place
        return
    real = os.path.realpath(str(place))
    if real in visited:  # A link can lead back up.
        return
    visited.add(real)
    children = sorted(place.iterdir(), key=lambda child: child.name)
    if _is_run_folder(place, children):
        yield place
    elif (place / foreign.EVAL_INFO).is_file():
        yield place / foreign.EVAL_INFO
    else:
        for child in children:
            if child.is_dir() and not child.name.startswith((".", "__MACOSX")):
                yield from _runs_in(child, visited)


def _is_run_folder(place: Traversable, children: list[Traversable]) -> bool:
    names = {child.name for child in children}
    unfinished = layout.MANIFEST in names and ("ep00" in names or place.name.startswith("rollout-"))
    numbered = (child for child in children if layout.EPISODE_FOLDER.fullmatch(child.name))
    summarised = (folder for folder in numbered if (folder / layout.SUMMARY).is_file())
    return layout.SUMMARY in names or unfinished or next(summarised, None) is not None


def read_run(place: Traversable) -> Run:
    path = Path(str(place))
    if not place.is_dir():
        data = read_json(place)
        if foreign.is_eval_info(data):
            return Run(path, foreign.eval_info_episodes(data, place))
        totals = foreign.totals_of(data, place)
        return Run(path, foreign.summary_episodes([totals]), files=RunFiles(summaries=(place,)))
    if (place / layout.EPISODE).is_file():
        return _one_episode(place)
    if (place / layout.MANIFEST).is_file():
        return _our_run(place, read_manifest(place))
    return _bare_summaries(place)


def _bare_summaries(place: Traversable) -> Run:
    folders = episode_folders(place)
    whole = [folder for folder in folders.values() if (folder / layout.SUMMARY).is_file()]
    files = tuple(folder / layout.SUMMARY for folder in whole or [place])
    totals = [foreign.read_totals(file) for file in files]
    if whole and all((folder / layout.EPISODE).is_file() for folder in whole):
        episodes = read_episodes(place)  # Ours, less its run.json: the statuses still count.
    else:
        episodes = foreign.summary_episodes(totals)
    expected = max(folders, default=0) + (0 in folders)
    gap = f"only {len(whole)} of {expected} episodes have a summary"
    timings = (TimingSummary.pooled([each.timing_summary for each in totals]),)
    found = RunFiles(place, files, timings, gap if 0 < len(whole) < expected else None)
    return Run(Path(str(place)), episodes, files=found)


def _our_run(folder: Traversable, manifest: Manifest) -> Run:
    episodes = read_episodes(folder)
    current = manifest.status != "running" and manifest.score == Score.of(episodes)
    if current and (folder / layout.SUMMARY).is_file():
        files: tuple[Traversable, ...] = (folder / layout.SUMMARY,)
    else:
        files = tuple(folder / layout.episode_name(e.index) / layout.SUMMARY for e in episodes)
    planned = manifest.config["episodes"]
    gap = f"only {len(episodes)} of its {planned} episodes are there"
    found = RunFiles(folder, files, gap=gap if len(episodes) < planned else None)
    return Run(Path(str(folder)), episodes, manifest, found)


def _one_episode(folder: Traversable) -> Run:
    episode = read_record(Episode, folder / layout.EPISODE)
    parent: Traversable = folder.parent  # type: ignore[attr-defined]
    manifest = read_manifest(parent) if (parent / layout.MANIFEST).is_file() else None
    return Run(
        Path(str(folder)), (episode,), manifest, RunFiles(parent, (folder / layout.SUMMARY,))
    )


def episode_folders(run_folder: Traversable) -> dict[int, Traversable]:
    matches = ((layout.EPISODE_FOLDER.fullmatch(each.name), each) for each in run_folder.iterdir())
    numbered = {int(match[1]): folder for match, folder in matches if match}
    return {index: numbered[index] for index in sorted(numbered)}


def read_episodes(run_folder: Traversable) -> tuple[Episode, ...]:
    files = (folder / layout.EPISODE for folder in episode_folders(run_folder).values())
    return tuple(read_record(Episode, file) for file in files if file.is_file())
