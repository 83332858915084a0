"""Recording more videos of a finished run, without its policy."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from roboeval.config.base import validated
from roboeval.config.rollout import RolloutConfig
from roboeval.config.suite import Task
from roboeval.engine.plan import trial_at
from roboeval.engine.preflight import check_cameras
from roboeval.engine.progress import Progress
from roboeval.engine.request import stored_config, stored_tasks
from roboeval.engine.videos import Replayer
from roboeval.engine.workers.resources import usable_cores
from roboeval.errors import ConfigError, EnvError, RunFolderError
from roboeval.sim.env import Env, Replayable
from roboeval.sim.mujoco.simulation import simulation_of
from roboeval.sim.suite import check_benchmarks, plain_task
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
    manifest = run.manifest
    stored = stored_config(manifest, run.path)
    config = validated(RolloutConfig, stored | options | {"no_video": False}, "Bad option")
    tasks = tasks_of_run(manifest, run.path, config, options.get("env"))
    if unknown := set(indices or ()) - {episode.index for episode in run.episodes}:
        raise ConfigError(f"{run.path} has no episode {min(unknown)}.")
    chosen = [each.index for each in run.episodes if not indices or each.index in indices]
    trials = sorted((trial_at(each, tasks, config.seed) for each in chosen), key=lambda t: t.task)
    written = []
    with (
        writing(run.path),
        closing(Replayer(config, usable_cores())) as replayer,
        closing(Progress(0, len(trials))) as progress,
    ):
        for position, own in itertools.groupby(trials, key=lambda trial: trial.task):
            task = tasks[position]
            record = manifest.tasks[task.name] if manifest.is_suite else None
            log.info("loading the environment %s", task.name if record else task.env)
            env = replayer.env_for(task)
            _check_replayable(env, task, (record or manifest.provenance).model_hash)
            check_cameras(config.camera, env.spec)
            for trial in own:
                folder = run.path / layout.episode_name(trial.number)
                files = {camera: folder / layout.video_name(camera) for camera in config.camera}
                cameras = [name for name, file in files.items() if overwrite or not file.exists()]
                if cameras:
                    replayer.record(task, trial, run.path, cameras, (record or manifest).control_hz)
                    written += [files[camera] for camera in cameras if files[camera].exists()]
                    progress.videos_done([trial])
    if not written:
        raise RunFolderError("Those videos are already there. Pass --overwrite to replace them.")
    return written


def tasks_of_run(
    manifest: Manifest, folder: Path, config: RolloutConfig, moved_to: str | None
) -> Sequence[Task]:
    """The run's tasks. `moved_to` stands for the file of each that is gone."""
    tasks = list(stored_tasks(manifest, folder)) if manifest.is_suite else [plain_task(config)]
    for at, task in enumerate(tasks):
        if names_a_file(task.env) and not (file := file_in(task.env)).is_file():
            if not (moved_to and names_a_file(moved_to) and file_in(moved_to).is_file()):
                raise EnvError(
                    f"There is no file {file}. Say where the task is with --env file.py:Class."
                )
            env = task.env.replace(str(file), str(file_in(moved_to).absolute()), 1)
            tasks[at] = task.model_copy(update={"env": env})
    check_benchmarks(tasks, max_steps=None)
    return tasks


def _check_replayable(env: Env, task: Task, model_hash: str | None) -> None:
    if not isinstance(env, Replayable):
        raise EnvError(
            "This environment has no snapshots, so its videos can only be recorded as it runs. "
            "Run the rollout again with --camera."
        )
    simulation = simulation_of(env)
    if simulation and not task.source_hash and simulation.model_hash() != model_hash:
        log.warning(
            "The MuJoCo model, or MuJoCo's version, has changed since this run. "
            "The videos show the recorded motion in today's model."
        )
