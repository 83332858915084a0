"""One whole run, from the request to the finished folder."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from roboeval.config.layers import ConfigSource
from roboeval.engine.filming import Replayer
from roboeval.engine.progress import Progress, collected_warnings
from roboeval.engine.provenance import provenance_of
from roboeval.engine.request import Request, make_request
from roboeval.engine.rig import Rig
from roboeval.errors import RoboevalError, RunFailedError
from roboeval.sim.env import Replayable
from roboeval.store import layout
from roboeval.store.files import write_record
from roboeval.store.lock import writing
from roboeval.store.manifest import Manifest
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
    return run_request(request, warnings)


def run_request(request: Request, earlier_warnings: Sequence[str] = ()) -> Run:
    wall_time: dict[str, float] = {}
    with collected_warnings() as warnings, _stage(wall_time, "setup"):
        if request.config.out:
            layout.check_unused(request.config.out)
        rig = Rig(request.source, request.config)
    with closing(rig), ExitStack() as held:
        wall_time["warm_up"] = rig.warm_up.seconds
        wall_time["setup"] -= rig.warm_up.seconds
        manifest = _new_manifest(request, rig, [*earlier_warnings, *warnings])
        folder = _new_folder(request, rig, manifest)
        held.enter_context(writing(folder))
        write_record(folder / layout.MANIFEST, manifest)
        status = "failed"
        try:
            try:
                _execute(rig, folder, wall_time)
                status = "finished"
            except KeyboardInterrupt:
                status = "interrupted"
                log.warning("Interrupted. The finished episodes are in %s", folder)
                raise
            finally:
                ended = manifest.model_copy(update={"status": status, "wall_time_s": wall_time})
                run = conclude(folder, ended, next(iter(rig.config.filmed), None))
        except RoboevalError as error:
            raise RunFailedError(f"{error}\nThe finished episodes are in {folder}") from error
    for doubt in doubts(run.episodes):
        log.warning("%s", doubt)
    return run


def _new_manifest(request: Request, rig: Rig, warnings: list[str]) -> Manifest:
    return Manifest(
        status="running",
        started_at=datetime.now().astimezone(),
        checkpoint=request.record(),
        config=rig.config.model_dump(mode="json", exclude={"out"}),
        control_hz=rig.env.spec.control_hz,
        provenance=provenance_of(rig),
        timing_method="on-demand",
        score=Score.of([]),
        warnings=warnings,
    )


def _new_folder(request: Request, rig: Rig, manifest: Manifest) -> Path:
    config, checkpoint = rig.config, manifest.checkpoint.label.removeprefix("demo:")
    name = layout.run_name(checkpoint, config.filmed, config.episodes, manifest.started_at)
    return layout.create_folder(config.out or request.results_folder / name, exact=bool(config.out))


def _execute(rig: Rig, folder: Path, wall_time: dict[str, float]) -> None:
    config = rig.config
    indices = range(config.episodes)
    replayed = indices if config.filmed and isinstance(rig.env, Replayable) else range(0)
    with closing(Progress(len(indices), len(replayed))) as progress:
        with _stage(wall_time, "episodes"):
            rig.run(folder, indices, progress.episode_done)
        if replayed:
            with _stage(wall_time, "video"), closing(Replayer(config)) as replayer:
                for index in replayed:
                    episode_folder = folder / layout.episode_name(index)
                    replayer.film(episode_folder, config.seed + index, config.filmed)
                    progress.video_done(index)


@contextmanager
def _stage(wall_time: dict[str, float], name: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        wall_time[name] = time.perf_counter() - started
