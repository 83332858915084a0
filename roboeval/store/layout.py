"""The names of a run's folders and files."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

from roboeval.errors import RunFolderError
from roboeval.store.lock import LOCK

SUMMARY = "rollout_summary.json"
MANIFEST = "run.json"
EPISODE = "episode.json"
TRAJECTORY = "trajectory.npz"
TIMING = "timing.json"
EPISODE_FOLDER = re.compile(r"ep(\d+)")


def episode_name(index: int) -> str:
    return f"ep{index:02d}"


def remove_episode(run_folder: Path, index: int) -> None:
    folder = run_folder / episode_name(index)
    if folder.exists():
        (folder / EPISODE).unlink(missing_ok=True)  # First: it vouches for the rest.
        shutil.rmtree(folder)


def fresh_episode_folder(run_folder: Path, index: int) -> Path:
    """An empty folder for this episode, in place of any attempt that wasn't finished."""
    folder = run_folder / episode_name(index)
    try:
        remove_episode(run_folder, index)
        folder.mkdir()
    except OSError as error:
        raise RunFolderError(f"Can't make {folder}: {error.strerror}.") from error
    return folder


def checkpoint_folder(sha256: str) -> str:
    """Beside the runs, in an archive."""
    return f"checkpoint-{sha256[:12]}"


def video_name(camera: str) -> str:
    return f"rollout_{safe_name(camera)}.mp4"


def safe_name(name: str) -> str:
    """Percent-encode what can't be in a file name: attached MuJoCo cameras have slashes."""
    return re.sub(r'[\x00-\x1f/\\:*?"<>|%]', lambda match: quote(match[0], safe=""), name)


def run_name(checkpoint: str, cameras: Sequence[str], episodes: int, started: datetime) -> str:
    filmed = safe_name("+".join(cameras))[:80] or "novideo"
    return f"rollout-{safe_name(checkpoint)[:80]}-{filmed}-{episodes}x-{started:%Y%m%d-%H%M%S}"


def check_unused(folder: Path) -> None:
    """Refuse a folder that holds anything but what a run killed before its `run.json` leaves."""
    if not os.path.exists(folder):
        return
    if not folder.is_dir() or not all(map(_is_leftover, folder.iterdir())):
        or_resume = ", or finish it with --resume" if (folder / MANIFEST).is_file() else ""
        raise RunFolderError(
            f"{folder} already exists and isn't empty. Choose another --out{or_resume}."
        )


def _is_leftover(file: Path) -> bool:
    return file.name == LOCK or file.match(f".{MANIFEST}.*.partial")


def create_folder(wanted: Path, *, exact: bool) -> Path:
    """Make the run folder. Unless it must be `exact`, a name that is taken gets a number."""
    wanted = Path(os.path.abspath(wanted))
    try:
        if exact:
            check_unused(wanted)
            wanted.mkdir(parents=True, exist_ok=True)
            return wanted
        wanted.parent.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            folder = wanted.with_name(f"{wanted.name}-{attempt}") if attempt > 1 else wanted
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            break
    except OSError as error:
        raise RunFolderError(
            f"Can't make the run folder {wanted}: {error.strerror}. Choose another with --out."
        ) from None
    return folder
