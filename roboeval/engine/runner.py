"""One whole run, from the request to the finished folder."""

from __future__ import annotations

import logging
import shlex
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

from roboeval.config.layers import ConfigSource
from roboeval.config.rollout import RolloutConfig
from roboeval.engine import resume, threads
from roboeval.engine.crew import Crew, needs_workers
from roboeval.engine.execution import Execution
from roboeval.engine.jobs import Plan
from roboeval.engine.progress import collected_warnings
from roboeval.engine.request import Request, make_request
from roboeval.engine.rig import Rig
from roboeval.engine.run_folder import RunFolder, new_manifest, open_run_folder
from roboeval.errors import ConfigError, RoboevalError, RunFailedError
from roboeval.policy.cuda import release_cached_memory
from roboeval.sim.env import Replayable
from roboeval.store import layout
from roboeval.store.manifest import RunStatus
from roboeval.store.reading import read_episodes
from roboeval.store.run import Run
from roboeval.store.score import doubts
from roboeval.user_code import source_hashes

log = logging.getLogger(__name__)


def rollout(ckpt: object = None, *, config: ConfigSource = None, **options: Any) -> Run:
    """Evaluate a policy, write a run folder and return the results.

    Args:
        ckpt: a checkpoint's name or path, a live `nn.Module`, or a `Policy`.
        config: a YAML file, a mapping or a `RolloutConfig`.
        options: keys of `RolloutConfig`, such as `episodes=20`. They win over `config`.

    An episode that fails is part of the results. Bad input raises a `RoboevalError` before any
    folder is made.
    """
    with collected_warnings() as warnings:
        request = make_request(ckpt, config, options)
    with Crew() as crew:
        return run_request(request, crew, warnings)


def run_request(request: Request, crew: Crew, earlier_warnings: Sequence[str] = ()) -> Run:
    with ExitStack() as held:
        started = time.perf_counter()
        with collected_warnings() as warnings:
            rig, config = _prepare(request, crew, held)
        manifest = new_manifest(request, rig, config, [*earlier_warnings, *warnings])
        folder = held.enter_context(open_run_folder(request, manifest))
        warm_up = rig.warm_up.seconds
        folder.add_times({"setup": time.perf_counter() - started - warm_up, "warm_up": warm_up})
        try:
            run = _carry_out(_plan(request, rig, config, folder), rig, crew, folder)
        except RoboevalError as error:
            raise RunFailedError(f"{error}\n{_what_is_left(request, folder)}") from error
        except KeyboardInterrupt:
            log.warning("Interrupted. %s", _what_is_left(request, folder))
            raise
    for doubt in doubts(run.episodes):
        log.warning("%s", doubt)
    return run


def check_request(request: Request, crew: Crew) -> None:
    """Raise what `run_request` would before it starts, and run nothing."""
    with ExitStack() as held:
        _prepare(request, crew, held)


def _prepare(request: Request, crew: Crew, held: ExitStack) -> tuple[Rig, RolloutConfig]:
    """Check the policy against the environment here, before any worker starts."""
    asked = request.config
    if request.is_live and (asked.workers not in (None, 1) or asked.ray or asked.episode_timeout):
        raise ConfigError("A live policy runs in this process: no workers, Ray or timeout.")
    if asked.out and not asked.resume:
        layout.check_unused(asked.out)
    asked = threads.with_counts(asked, crew.cores(asked))
    here = asked.model_copy(update={"device": "cpu"}) if asked.ray else asked
    rig = held.enter_context(closing(Rig(request.source, here)))
    return rig, rig.config.model_copy(update={"device": asked.device})


def _plan(request: Request, rig: Rig, config: RolloutConfig, folder: RunFolder) -> Plan:
    if config.device == "auto" and not config.ray:  # Workers must choose as this process did.
        on_gpu = rig.policy.info.device.startswith("cuda")
        config = config.model_copy(update={"device": "cuda" if on_gpu else "cpu"})
    return Plan(
        source=request.source,
        sha256=folder.manifest.checkpoint.sha256,
        code=source_hashes(config.ckpt, config.env, config.policy.factory),
        config=config,
        folder=folder.path,
        home=request.home,
        env=rig.env_spec,
        gives_success=rig.warm_up.gives_success,
        replayable=isinstance(rig.env, Replayable),
    )


def _carry_out(plan: Plan, rig: Rig, crew: Crew, folder: RunFolder) -> Run:
    config, pooled = plan.config, needs_workers(plan.config)
    indices, unfilmed = resume.remaining(plan, read_episodes(plan.folder))
    if pooled:
        rig.close()
        release_cached_memory()
    video_workers = folder.manifest.provenance.beside_loop["video_workers"]
    lanes = crew.lanes(config, int(config.workers or 1) if pooled else video_workers)
    execution = Execution(plan, lanes)
    status: RunStatus = "failed"
    try:
        execution.run(None if pooled else rig, indices, unfilmed)
        status = "finished"
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        if status != "finished":
            crew.dismiss()  # Nothing may write to the folder while it is summarised.
        folder.add_times(execution.wall_time)
        for warning in execution.warnings:
            folder.warn(warning)
        if config.ray and execution.workers_provenance:
            folder.ran_elsewhere(execution.workers_provenance)
        run = folder.conclude(status)
    return run


def _what_is_left(request: Request, folder: RunFolder) -> str:
    kept = f"The finished episodes are in {folder.path}."
    if request.is_live:
        return kept
    return f"{kept} Finish the run with: roboeval rollout --resume {shlex.quote(str(folder.path))}"
