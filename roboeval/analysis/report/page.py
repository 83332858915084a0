"""Writing the report: one HTML file that needs no network, with its grid of episodes."""

from __future__ import annotations

import base64
import logging
import os
from collections import Counter
from collections.abc import Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import jinja2
from plotly.offline import get_plotlyjs

from roboeval.analysis.report.charts import COLOURS, charts, colour, sweep_charts
from roboeval.analysis.results import Comparison
from roboeval.analysis.tables import tables, verdicts
from roboeval.analysis.tasks import aligned
from roboeval.errors import ConfigError, RunFolderError
from roboeval.store import layout
from roboeval.store.episode import Episode
from roboeval.store.files import DAMAGE, atomic
from roboeval.store.run import Run, episode_folders
from roboeval.store.score import describe_rule

log = logging.getLogger(__name__)

MAX_EMBEDDED_BYTES = 200_000_000


def write_report(
    runs: Sequence[Run], comparison: Comparison, page: Path, *, embed_videos: bool = False
) -> Path:
    """Write the HTML report of a comparison to `page`, and return its absolute path."""
    page = Path(os.path.abspath(page))
    if page.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"A report's name must end in .html, unlike {page}.")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    figures = [*sweep_charts(runs, comparison.runs), *charts(runs, comparison.runs)]
    content = environment.get_template("page.html").render(
        tasks=list(dict.fromkeys(run.manifest.task for run in runs if run.manifest)),
        comparison=comparison,
        verdicts=verdicts(comparison),
        tables=tables(comparison),
        charts=figures,
        crowded=len(runs) > len(COLOURS),
        colour=colour,
        describe_rule=describe_rule,
        plotly=get_plotlyjs(),
        data={
            "charts": [{"traces": chart.traces, "layout": chart.layout} for chart in figures],
            "runs": [
                {"label": run.label, "colour": colour(at)} for at, run in enumerate(comparison.runs)
            ],
            "rows": grid_rows(runs, page, embed_videos),
        },
    )
    page.parent.mkdir(parents=True, exist_ok=True)
    with atomic(page) as file:
        file.write(content.encode())
    return page


def default_page(source: Path, first_run: Run) -> Path:
    """The report's path: inside the folder that was named, or beside the file or archive."""
    place = source if source.exists() else first_run.path
    place = next(each for each in (place, *place.parents) if each.exists())
    return place / "report.html" if place.is_dir() else place.with_suffix(".html")


def grid_rows(runs: Sequence[Run], page: Path, embed: bool) -> list[dict[str, Any]]:
    """The grid of episodes: a row for each task and seed, those with the most failures first."""
    rows: dict[str, list[Episode | None]] = {}
    for at, run in enumerate(aligned(runs)):
        uses = Counter((episode.task, episode.seed) for episode in run.episodes)
        for episode in run.episodes:
            by_seed = episode.seed is not None and uses[episode.task, episode.seed] == 1
            name = f"seed {episode.seed}" if by_seed else f"episode {episode.index}"
            name = f"{episode.task} {name}" if episode.task else name
            rows.setdefault(name, [None] * len(runs))[at] = episode
    videos = _Videos(runs, page, embed)
    ordered = sorted(
        rows.items(), key=lambda row: -sum(_outcome(e) in ("failure", "fault") for e in row[1])
    )
    return [
        {"name": name, "cells": [e and _cell(e, videos.of(at, e)) for at, e in enumerate(episodes)]}
        for name, episodes in ordered
    ]


def _outcome(episode: Episode | None) -> str:
    if episode is None:
        return "absent"
    if episode.status != "ok":
        return "fault"
    return {True: "success", False: "failure", None: "unknown"}[episode.success]


def _cell(episode: Episode, videos: dict[str, str]) -> dict[str, Any]:
    return {
        "outcome": _outcome(episode),
        "status": episode.status,
        "reward": float(f"{episode.reward:.5g}"),
        "successStep": episode.success_step if episode.success else None,
        "error": episode.error,
        "videos": videos,
    }


class _Videos:
    """The URL of each episode's videos.

    Links are relative to the page. What can't be linked, in an archive, is embedded.
    """

    def __init__(self, runs: Sequence[Run], page: Path, embed: bool) -> None:
        self._page, self._embed, self._room = page, embed, MAX_EMBEDDED_BYTES
        self._folders = [self._by_index(run) for run in runs]

    @staticmethod
    def _by_index(run: Run) -> dict[int, Traversable]:
        if (holder := run.files.folder) is None:
            return {}
        folders = episode_folders(holder)
        if run.manifest:
            return folders
        summarised = [each for each in folders.values() if (each / layout.SUMMARY).is_file()]
        if len(summarised) != len(run.episodes):
            return {0: holder} if len(run.episodes) == 1 else {}
        return {each.index: folder for each, folder in zip(run.episodes, summarised, strict=True)}

    def of(self, run: int, episode: Episode) -> dict[str, str]:
        folder = self._folders[run].get(episode.index)
        files = [file for file in folder.iterdir() if file.name.endswith(".mp4")] if folder else []
        sources = {unquote(f.name[:-4].removeprefix("rollout_")): self._source(f) for f in files}
        return {camera: source for camera, source in sorted(sources.items()) if source}

    def _source(self, file: Traversable) -> str | None:
        if (self._embed or not isinstance(file, Path)) and self._room > 0:
            try:
                content = file.read_bytes()
            except DAMAGE as error:
                raise RunFolderError(f"{file} is damaged: {error}.") from None
            self._room -= len(content)
            if self._room > 0:
                return f"data:video/mp4;base64,{base64.b64encode(content).decode()}"
            log.warning("Only the first %d MB of video are embedded.", MAX_EMBEDDED_BYTES // 10**6)
        return _link(file, self._page) if isinstance(file, Path) else None


def _link(file: Path, page: Path) -> str:
    if file.drive != page.drive:  # Windows has no relative path between two drives.
        return file.as_uri()
    return "./" + quote(Path(os.path.relpath(file, page.parent)).as_posix())
