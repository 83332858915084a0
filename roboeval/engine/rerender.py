"""Filming a finished run again, without its policy."""

from __future__ import annotations

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from roboeval.config.base import validated
from roboeval.config.rollout import RolloutConfig
from roboeval.engine import threads
from roboeval.engine.filming import Replayer
from roboeval.engine.preflight import check_cameras
from roboeval.engine.progress import Progress
from roboeval.engine.relocation import stored_config
from roboeval.errors import ConfigError, EnvError, RunFolderError
from roboeval.sim.env import Env, Replayable
from roboeval.sim.mujoco.simulation import simulation_of
from roboeval.store import layout
from roboeval.store.lock import writing
from roboeval.store.manifest import Manifest
from roboeval.store.reading import load_run

log = logging.getLogger(__name__)


def render_run(
    path: Path, options: dict[str, Any], indices: list[int] | None, overwrite: bool
) -> list[Path]:
    """Film `options["camera"]` for these episodes, or all, and return the new files."""
    run = load_run(path)
    if run.manifest is None or not (run.path / layout.MANIFEST).is_file():
        raise RunFolderError(
            f"{path} can't be filmed. Give a run folder that roboeval wrote, outside any archive."
        )
    changes = options | {"no_video": False, "control_hz": run.manifest.control_hz}
    config = validated(RolloutConfig, stored_config(run.manifest, run.path) | changes, "Bad option")
    if (task := config.code_files.get("env")) and not task.is_file():
        raise EnvError(f"There is no file {task}. Say where the task is with --env file.py:Class.")
    if unknown := set(indices or ()) - {episode.index for episode in run.episodes}:
        raise ConfigError(f"{run.path} has no episode {min(unknown)}.")
    episodes = [each for each in run.episodes if not indices or each.index in indices]
    log.info("loading the environment %s", config.env)
    with (
        writing(run.path),
        threads.capped(threads.usable_cores()),
        closing(Replayer(config)) as replayer,
        closing(Progress(0, len(episodes))) as progress,
    ):
        _check_replayable(replayer.env, run.manifest)
        check_cameras(config.camera, replayer.env.spec)
        written = []
        for episode in episodes:
            folder = run.path / layout.episode_name(episode.index)
            files = {camera: folder / layout.video_name(camera) for camera in config.camera}
            cameras = [camera for camera, file in files.items() if overwrite or not file.exists()]
            if cameras:
                replayer.film(folder, config.seed + episode.index, cameras)
                written += [files[camera] for camera in cameras if files[camera].exists()]
                progress.video_done(episode.index)
    if not written:
        raise RunFolderError("Those videos are already there. Pass --overwrite to replace them.")
    return written


def _check_replayable(env: Env, manifest: Manifest) -> None:
    if not isinstance(env, Replayable):
        raise EnvError(
            "This environment has no snapshots, so it can only be filmed as it runs. "
            "Run the rollout again with --camera."
        )
    simulation = simulation_of(env)
    if simulation and simulation.model_hash() != manifest.provenance.model_hash:
        log.warning(
            "The MuJoCo model, or MuJoCo's version, has changed since this run. "
            "The videos show the recorded motion in today's model."
        )
