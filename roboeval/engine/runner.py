"""One whole run, from the request to the finished folder."""

from __future__ import annotations

import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import Any

from roboeval.config.layers import ConfigSource
from roboeval.config.rollout import RolloutConfig
from roboeval.engine import resume, threads
from roboeval.engine.execution import Crew, Execution, needs_workers, video_workers
from roboeval.engine.jobs import Plan
from roboeval.engine.progress import collected_warnings
from roboeval.engine.provenance import provenance_of
from roboeval.engine.request import Request, make_request, results_folder
from roboeval.engine.rig import Rig
from roboeval.errors import ConfigError, RoboevalError, RunFailedError
from roboeval.sim.env import Replayable
from roboeval.store import layout
from roboeval.store.files import write_record
from roboeval.store.lock import writing
from roboeval.store.manifest import Manifest, Provenance, read_manifest
from roboeval.store.reading import read_episodes
from roboeval.store.run import Run
from roboeval.store.score import Score, doubts
from roboeval.store.writer import conclude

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
        manifest = _new_manifest(request, rig, config, [*earlier_warnings, *warnings])
        folder, manifest = _open_folder(request, manifest, held)
        warm_up = rig.warm_up.seconds
        wall_time = {"setup": time.perf_counter() - started - warm_up, "warm_up": warm_up}
        try:
            run = _carry_out(request, rig, config, crew, folder, manifest, wall_time)
        except RoboevalError as error:
            raise RunFailedError(f"{error}\n{_what_is_left(request, folder)}") from error
        except KeyboardInterrupt:
            log.warning("Interrupted. %s", _what_is_left(request, folder))
            raise
    for doubt in doubts(run.episodes):
        log.warning("%s", doubt)
    return run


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


def _new_manifest(
    request: Request, rig: Rig, config: RolloutConfig, warnings: list[str]
) -> Manifest:
    filming = isinstance(rig.env, Replayable) and video_workers(
        config, config.episodes, request.is_live
    )
    beside = {"other_workers": int(config.workers or 1) - 1, "video_workers": int(filming)}
    return Manifest(
        status="running",
        started_at=datetime.now().astimezone(),
        checkpoint=request.record(),
        config=config.model_dump(mode="json", exclude={"out", "resume"}),
        control_hz=rig.env.spec.control_hz,
        provenance=provenance_of(rig).model_copy(update={"beside_loop": beside}),
        timing_method="batched" if config.batch_size > 1 else "on-demand",
        raced=request.raced,
        score=Score.of([]),
        warnings=warnings,
    )


def _open_folder(request: Request, manifest: Manifest, held: ExitStack) -> tuple[Path, Manifest]:
    asked = request.config
    if asked.resume:
        folder = Path(os.path.abspath(asked.resume))
        held.enter_context(writing(folder))
        before = read_manifest(folder)
        notes = resume.check_same_run(before, manifest)
        for note in notes:
            log.warning("%s", note)
        kept = before.model_dump(include={"started_at", "wall_time_s"})
        manifest = manifest.model_copy(
            update=kept
            | {"raced": before.raced or manifest.raced, "warnings": [*before.warnings, *notes]}
        )
    else:
        cameras, label = manifest.config["camera"], manifest.checkpoint.label.removeprefix("demo:")
        name = layout.run_name(label, cameras, asked.episodes, manifest.started_at)
        folder = layout.create_folder(
            asked.out or results_folder(request.source) / name, exact=bool(asked.out)
        )
        held.enter_context(writing(folder))
    write_record(folder / layout.MANIFEST, manifest)
    return folder, manifest


def _carry_out(
    request: Request,
    rig: Rig,
    config: RolloutConfig,
    crew: Crew,
    folder: Path,
    manifest: Manifest,
    wall_time: dict[str, float],
) -> Run:
    replayed, pooled = isinstance(rig.env, Replayable), needs_workers(config)
    indices, unfilmed = resume.remaining(folder, config, read_episodes(folder), replayed)
    plan = _plan(request, rig, config, folder, manifest)
    if pooled:
        rig.close()
    count = int(config.workers or 1) if pooled else manifest.provenance.beside_loop["video_workers"]
    execution, status = Execution(plan, crew.lanes(config, count), replayed), "failed"
    try:
        execution.run(None if pooled else rig, indices, unfilmed)
        status = "finished"
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        if status != "finished":
            crew.dismiss()  # Nothing may write to the folder while it is summarised.
        times = Counter(manifest.wall_time_s)
        times.update(wall_time | execution.wall_time)
        ended: dict[str, Any] = {"status": status, "wall_time_s": dict(times)}
        if config.ray and execution.workers_provenance:
            ended |= _as_on_the_nodes(manifest, execution.workers_provenance)
        run = conclude(folder, manifest.model_copy(update=ended), next(iter(config.filmed), None))
    return run


def _plan(
    request: Request, rig: Rig, config: RolloutConfig, folder: Path, manifest: Manifest
) -> Plan:
    if config.device == "auto" and not config.ray:  # Workers must choose as this process did.
        on_gpu = rig.policy.info.device.startswith("cuda")
        config = config.model_copy(update={"device": "cuda" if on_gpu else "cpu"})
    return Plan(
        request.source,
        manifest.checkpoint.sha256,
        config,
        folder,
        rig.env.spec,
        rig.warm_up.gives_success,
    )


def _as_on_the_nodes(manifest: Manifest, theirs: Provenance) -> dict[str, Any]:
    ours, warnings = manifest.provenance, manifest.warnings
    if theirs.model_hash != ours.model_hash:
        warnings = [*warnings, "The nodes' MuJoCo model or version isn't this machine's."]
        log.warning("%s", warnings[-1])
    own = ours.model_dump(include={"command", "git_commit", "beside_loop"})
    return {"provenance": theirs.model_copy(update=own), "warnings": warnings}


def _what_is_left(request: Request, folder: Path) -> str:
    advice = (
        ""
        if request.is_live
        else " Finish the run with `roboeval rollout --resume` and that folder."
    )
    return f"The finished episodes are in {folder}.{advice}"
