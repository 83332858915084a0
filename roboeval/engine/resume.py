"""Taking a run up again: the same checkpoint, the same config, the episodes that it lacks."""

from __future__ import annotations

import logging
import shutil
from pathlib import Path

from roboeval.engine.plan import Plan, Trial
from roboeval.engine.videos import gets_videos
from roboeval.errors import ConfigError, RunFolderError, listed
from roboeval.store import layout
from roboeval.store.episode import UNSETTLED, Episode
from roboeval.store.files import read_record
from roboeval.store.fingerprint import Fingerprint
from roboeval.store.manifest import Manifest

log = logging.getLogger(__name__)

_SET_ASIDE = ".aside-"


def check_same_run(before: Manifest, now: Manifest) -> list[str]:
    """Refuse what would change results, and return warnings about what might."""
    old, new = Fingerprint.of(before), Fingerprint.of(now)
    if changed := dict.fromkeys(map(old.describe, old.differences(new))):
        raise ConfigError(
            f"This would no longer be the same run. What differs: {'; '.join(changed)}. "
            "Undo that, or start a new run."
        )
    if now.config["episodes"] < (planned := before.config["episodes"]):
        raise ConfigError(f"The run has {planned} episodes, and can only be extended.")
    if now.shard != before.shard:
        was = f"the shard {before.shard}" if before.shard else "a whole run"
        raise ConfigError(f"The folder holds {was}, and can't become another. Drop --shard.")
    warnings = [
        f"The earlier episodes have no full hash of {old.describe(key)}, so a change since then "
        "can't be ruled out."
        for key in old.unverified(new)
    ]
    if moved := now.provenance.unlike(before.provenance):
        warnings.append(f"It was resumed with another {', '.join(moved)}.")
    return warnings


def remaining(plan: Plan, folder: Path) -> tuple[list[Trial], list[Trial]]:
    """The trials to run, and the others that lack a video. What is unfinished is cleared away."""
    put_back(folder)  # The last go may have been killed.
    to_run: list[Trial] = []
    to_record: list[Trial] = []
    for trial in plan.trials():
        task, inside = plan.tasks[trial.task], folder / layout.episode_name(trial.number)
        episode = _settled_episode(inside / layout.EPISODE)
        if episode is None:
            to_run.append(trial)
        elif gets_videos(episode, plan.config) and not all(
            (inside / layout.video_name(camera)).is_file() for camera in task.cameras
        ):
            if task.replayable:
                to_record.append(trial)
            else:  # Without snapshots, the only way to a video is to run its episode again.
                inside.rename(folder / f"{_SET_ASIDE}{inside.name}")
                to_run.append(trial)
    for partial in [*folder.glob(".*.partial"), *folder.glob("ep*/.*.partial")]:
        partial.unlink(missing_ok=True)
    for trial in to_run:
        layout.remove_episode(folder, trial.number)
    return to_run, to_record


def put_back(folder: Path) -> list[str]:
    """Restore the episodes that were set aside to be run again for videos, and return warnings.

    The first result always stands: were only failures given a second try, the score would rise.
    Each takes the videos of its second run, if that went the same way.
    """
    unlike = []
    for first in sorted(folder.glob(f"{_SET_ASIDE}ep*")):
        second = folder / first.name.removeprefix(_SET_ASIDE)
        before, now = (_settled_episode(each / layout.EPISODE) for each in (first, second))
        if before and now and _course(before) == _course(now):
            for file in list(second.iterdir()):
                if file.suffix in (".mp4", ".png"):
                    file.replace(first / file.name)
        elif (second / layout.EPISODE).is_file():
            unlike.append(second.name)
        shutil.rmtree(second, ignore_errors=True)
        first.rename(second)
    if not unlike:
        return []
    return [
        f"Run again for videos, {listed(unlike)} went differently. The first results are kept, "
        "without those videos."
    ]


def _course(episode: Episode) -> tuple[object, ...]:
    return episode.trajectory_hash, episode.status, episode.success


def _settled_episode(file: Path) -> Episode | None:
    if not file.is_file():
        return None
    try:
        episode = read_record(Episode, file)
    except RunFolderError as error:  # A power cut can empty a file that was just renamed.
        log.warning("%s That episode is run again.", error)
        return None
    return None if episode.status in UNSETTLED else episode
