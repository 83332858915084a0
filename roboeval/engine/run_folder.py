"""The folder of a run that is under way, and its `run.json`."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from roboeval.config.rollout import RolloutConfig
from roboeval.engine import resume
from roboeval.engine.crew import video_workers
from roboeval.engine.provenance import provenance_of
from roboeval.engine.request import Request, results_folder
from roboeval.engine.rig import Rig
from roboeval.sim.env import Replayable
from roboeval.store import layout, writer
from roboeval.store.files import write_record
from roboeval.store.lock import writing
from roboeval.store.manifest import Manifest, Provenance, RunStatus, read_manifest
from roboeval.store.run import Run
from roboeval.store.score import Score

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest

    def add_times(self, seconds: Mapping[str, float]) -> None:
        totals = Counter(self.manifest.wall_time_s)
        totals.update(seconds)
        self._update(wall_time_s=dict(totals))

    def ran_elsewhere(self, theirs: Provenance) -> None:
        """Record the machine that ran the episodes, in place of this one."""
        ours = self.manifest.provenance
        if theirs.model_hash != ours.model_hash:
            self.warn("The nodes' MuJoCo model or version isn't this machine's.")
        own = ours.model_dump(include={"command", "git_commit", "code_sha256", "beside_loop"})
        self._update(provenance=theirs.model_copy(update=own))

    def continue_from(self, before: Manifest) -> None:
        notes = resume.check_same_run(before, self.manifest)
        name = before.checkpoint.model_dump(include={"label", "step"})  # Its folder may have moved.
        self._update(
            checkpoint=self.manifest.checkpoint.model_copy(update=name),
            started_at=before.started_at,
            wall_time_s=before.wall_time_s,
            raced=before.raced or self.manifest.raced,
            warnings=before.warnings,
        )
        for note in notes:
            self.warn(note)

    def conclude(self, status: RunStatus) -> Run:
        self._update(status=status)
        first_camera = next(iter(self.manifest.config["camera"]), None)
        return writer.conclude(self.path, self.manifest, first_camera)

    def warn(self, warning: str) -> None:
        log.warning("%s", warning)
        self._update(warnings=[*self.manifest.warnings, warning])

    def _update(self, **fields: Any) -> None:
        self.manifest = self.manifest.model_copy(update=fields)


@contextmanager
def open_run_folder(request: Request, manifest: Manifest) -> Iterator[RunFolder]:
    """A new folder, or the one to resume. No other process can write to it meanwhile."""
    resumed = request.config.resume
    path = Path(os.path.abspath(request.home / resumed)) if resumed else _create(request, manifest)
    with writing(path):
        folder = RunFolder(path, manifest)
        if resumed:
            folder.continue_from(read_manifest(path))
        write_record(path / layout.MANIFEST, folder.manifest)
        yield folder


def _create(request: Request, manifest: Manifest) -> Path:
    if out := request.config.out:
        return layout.create_folder(request.home / out, exact=True)
    label, config = manifest.checkpoint.label.removeprefix("demo:"), manifest.config
    name = layout.run_name(label, config["camera"], config["episodes"], manifest.started_at)
    return layout.create_folder(
        request.home / results_folder(request.source, request.home) / name, exact=False
    )


def new_manifest(
    request: Request, rig: Rig, config: RolloutConfig, warnings: list[str]
) -> Manifest:
    filmed_beside = isinstance(rig.env, Replayable) and not request.is_live
    beside_loop = {
        "other_workers": int(config.workers or 1) - 1,
        "video_workers": video_workers(config) if filmed_beside else 0,
    }
    return Manifest(
        status="running",
        started_at=datetime.now().astimezone(),
        checkpoint=request.record(),
        config=config.model_dump(mode="json", exclude={"out", "resume"}),
        control_hz=rig.env_spec.control_hz,
        provenance=provenance_of(rig, request.home).model_copy(update={"beside_loop": beside_loop}),
        timing_method="batched" if config.batch_size > 1 else "on-demand",
        raced=request.raced,
        score=Score.of([]),
        warnings=warnings,
    )
