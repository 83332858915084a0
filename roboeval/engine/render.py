"""Recording more videos of a finished run, without its policy."""

from __future__ import annotations

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from roboeval.config.base import validated
from roboeval.config.rollout import RolloutConfig
from roboeval.engine.plan import trial_at
from roboeval.engine.preflight import check_cameras
from roboeval.engine.progress import Progress
from roboeval.engine.request import stored_config
from roboeval.engine.videos import Replayer
from roboeval.engine.workers.resources import usable_cores
from roboeval.errors import ConfigError, EnvError, RunFolderError
from roboeval.sim.env import Env, Replayable
from roboeval.sim.mujoco.simulation import simulation_of
from roboeval.sim.suite import tasks_of
from roboeval.store import layout
from roboeval.store.layout import writing
from roboeval.store.manifest import Manifest
from roboeval.store.run import load_run
from roboeval.user_code import file_in, names_a_file

log = logging.getLogger(__name__)


def render_run(
    path: Path, options: dict[str, Any], indices: list[int] | None, overwrite: bool
) -> list[Path]:
    """Record `options["camera"]` for these episodes, or all, and return the new files."""
    run = load_run(path)
    if run.manifest is None or not (run.path / layout.MANIFEST).is_file():
        raise RunFolderError(
            f"{path} can't be rendered. Give a run folder that roboeval wrote, outside any archive."
        )
    stored = stored_config(run.manifest, run.path)
    config = validated(RolloutConfig, stored | options | {"no_video": False}, "Bad option")
    [task] = tasks = tasks_of(config)
    if names_a_file(task.env) and not (file := file_in(task.env)).is_file():
        raise EnvError(f"There is no file {file}. Say where the task is with --env file.py:Class.")
    if unknown := set(indices or ()) - {episode.index for episode in run.episodes}:
        raise ConfigError(f"{run.path} has no episode {min(unknown)}.")
    chosen = [each.index for each in run.episodes if not indices or each.index in indices]
    log.info("loading the environment %s", task.env)
    with (
        writing(run.path),
        closing(Replayer(config, usable_cores())) as replayer,
        closing(Progress(0, len(chosen))) as progress,
    ):
        env = replayer.env_for(task)
        _check_replayable(env, run.manifest)
        check_cameras(config.camera, env.spec)
        written = []
        for index in chosen:
            folder, trial = (
                run.path / layout.episode_name(index),
                trial_at(index, tasks, config.seed),
            )
            files = {camera: folder / layout.video_name(camera) for camera in config.camera}
            cameras = [camera for camera, file in files.items() if overwrite or not file.exists()]
            if cameras:
                replayer.record(task, trial, run.path, cameras, run.manifest.control_hz)
                written += [files[camera] for camera in cameras if files[camera].exists()]
                progress.videos_done([trial])
    if not written:
        raise RunFolderError("Those videos are already there. Pass --overwrite to replace them.")
    return written


def _check_replayable(env: Env, manifest: Manifest) -> None:
    if not isinstance(env, Replayable):
        raise EnvError(
            "This environment has no snapshots, so its videos can only be recorded as it runs. "
            "Run the rollout again with --camera."
        )
    simulation = simulation_of(env)
    if simulation and simulation.model_hash() != manifest.provenance.model_hash:
        log.warning(
            "The MuJoCo model, or MuJoCo's version, has changed since this run. "
            "The videos show the recorded motion in today's model."
        )
