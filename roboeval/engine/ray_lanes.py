"""Workers on a Ray cluster. The checkpoint goes out once, and episode folders come back."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from roboeval.config.rollout import RolloutConfig
from roboeval.engine import shipping, threads
from roboeval.engine.allocator import keep_freed_memory
from roboeval.engine.jobs import Job, Kind, Plan
from roboeval.engine.lanes import LostWorkerError
from roboeval.engine.worker import Worker
from roboeval.errors import ConfigError, first_line
from roboeval.store import layout
from roboeval.store.files import atomic

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
try:
    import ray
except ImportError:
    raise ConfigError('--ray needs roboeval\'s "ray" extra, here and on every node.') from None

Folders = dict[int, dict[str, bytes]]
"""The files of some episodes, by index and name."""


def connect(config: RolloutConfig, held: ExitStack) -> int:
    """Join the cluster, unless the caller already has, and return how many cores can be used."""
    if config.ray == "local":
        raise ConfigError("--ray joins an existing cluster. For this machine, use --workers.")
    if not ray.is_initialized():
        try:
            ray.init(config.ray, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise ConfigError(
                f"Can't join the Ray cluster {config.ray}: {first_line(error)}"
            ) from None
        held.callback(ray.shutdown)
    cpus, gpus = config.threads or 1, config.gpus_per_worker
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(
        min(n.get("CPU", 0) // cpus, n.get("GPU", 0) // gpus if gpus else 1e9) for n in nodes
    )
    if not room:
        raise ConfigError(
            f"No node of {config.ray} has {cpus} CPUs and {gpus:g} GPUs for a worker."
        )
    return int(room * cpus)


class _Remote:
    """Runs on a node, in a folder of its own."""

    def __init__(self, caps: dict[str, str]) -> None:
        os.environ.update(caps)
        keep_freed_memory()
        logging.getLogger("roboeval").setLevel(logging.ERROR)
        self._worker, self._scratch = Worker(), tempfile.TemporaryDirectory(prefix="roboeval-")
        self._sent: Plan | None = None

    def load(self, plan: Plan, kind: Kind, parcel: shipping.Parcel) -> Any:
        if plan != self._sent:
            self.tidy()
            self._scratch = tempfile.TemporaryDirectory(prefix="roboeval-")
            self._sent, self._here = plan, shipping.unpack(plan, parcel, Path(self._scratch.name))
        return self._worker.load(self._here, kind), {}

    def do(self, job: Job, given: Folders) -> Any:
        folders = {index: self._here.folder / layout.episode_name(index) for index in job.indices}
        for index, files in given.items():
            _write(folders[index], files)
        episodes, made = self._worker.do(self._here, job), {}
        for index, folder in folders.items():
            new = (file for file in folder.iterdir() if file.name not in given.get(index, ()))
            made[index] = {file.name: file.read_bytes() for file in new}
            shutil.rmtree(folder)
        return episodes, made

    def tidy(self) -> None:
        self._worker.close()
        self._scratch.cleanup()


def _write(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(exist_ok=True)
    for name in sorted(files, key=lambda name: name == layout.EPISODE):  # It vouches for the rest.
        with atomic(folder / Path(name).name) as file:
            file.write(files[name])


class RayLane:
    attempts = 3

    def __init__(self, sibling: Any) -> None:
        self._actor: Any = None
        self._parcels: list[tuple[Plan, Any]] = sibling._parcels if sibling else []

    def load(self, plan: Plan, kind: Kind) -> Future[Any]:
        config = plan.config
        if not self._parcels or self._parcels[0][0] != plan:
            self._parcels[:] = [(plan, ray.put(shipping.pack(plan)))]
        if self._actor is None:
            requests = {"num_cpus": config.threads, "num_gpus": config.gpus_per_worker}
            caps = threads.thread_caps(config.threads or 1)
            self._actor = ray.remote(**requests)(_Remote).remote(caps)
        return self._actor.load.remote(plan, kind, self._parcels[0][1]).future()  # type: ignore[no-any-return]

    def do(self, plan: Plan, job: Job) -> Future[Any]:
        given = {}
        for index in job.indices if job.kind == "video" else ():
            states = plan.folder / layout.episode_name(index) / layout.TRAJECTORY
            given[index] = {layout.TRAJECTORY: states.read_bytes()}
        return self._actor.do.remote(job, given).future()  # type: ignore[no-any-return]

    def result(self, plan: Plan, future: Future[Any]) -> Any:
        try:
            answer, folders = future.result()
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise LostWorkerError(type(error).__name__) from None
        for index, files in folders.items():
            _write(plan.folder / layout.episode_name(index), files)
        return answer

    def kill(self) -> None:
        if self._actor is not None:
            ray.wait([self._actor.tidy.remote()], timeout=0.5)
            ray.kill(self._actor)
            self._actor = None
