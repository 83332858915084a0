"""Workers on a Ray cluster. The checkpoint and code go out once, and episode folders come back."""

from __future__ import annotations

import dataclasses
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from roboeval.config.policy import PolicySpec, with_transforms
from roboeval.config.rollout import RolloutConfig
from roboeval.engine.plan import Plan
from roboeval.engine.preflight import check_code
from roboeval.engine.process import keep_freed_memory
from roboeval.engine.workers.jobs import Job, JobRunner, Kind, LostWorkerError
from roboeval.engine.workers.resources import thread_caps
from roboeval.errors import ConfigError, first_line
from roboeval.policy.checkpoint import Checkpoint
from roboeval.policy.named_weights import WithWeights
from roboeval.store import layout
from roboeval.store.files import atomic
from roboeval.user_code import file_in, names_a_file

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
try:
    import ray
except ImportError:
    raise ConfigError('--ray needs roboeval\'s "ray" extra, here and on every node.') from None

MAX_CODE_BYTES = 200_000_000
_CODE_AND_ASSETS = (
    *(".py", ".xml", ".mjcf", ".urdf", ".stl", ".obj", ".msh", ".skn", ".png", ".ktx"),
    *(".yaml", ".yml", ".json"),
)

Parcel = dict[str, bytes]
"""The files that a plan needs, by path relative to the root of the file system."""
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


class RayWorker:
    """An actor on a node that shares no files with this machine.

    Args:
        sibling: Another worker of the cluster, with which it shares the one copy of the files.
    """

    attempts = 3  # A node may be lost for reasons of its own.

    def __init__(self, sibling: Any) -> None:
        self._actor: Any = None
        self._parcels: dict[str, Any] = sibling._parcels if sibling else {}
        self._folder = Path()

    def load(self, plan: Plan, kind: Kind, task: int) -> Future[Any]:
        if plan.token not in self._parcels:
            self._parcels.clear()
            self._parcels[plan.token] = ray.put(pack(plan))
        if self._actor is None:
            requests = {"num_cpus": plan.threads, "num_gpus": plan.config.gpus_per_worker}
            self._actor = ray.remote(**requests)(_Node).remote(thread_caps(plan.threads))
        return self._actor.load.remote(plan, kind, task, self._parcels[plan.token]).future()  # type: ignore[no-any-return]

    def do(self, job: Job) -> Future[Any]:
        self._folder, given = job.folder, {}
        if job.kind == "video":
            index = job.trials[0].number
            states = job.folder / layout.episode_name(index) / layout.TRAJECTORY
            given[index] = {layout.TRAJECTORY: states.read_bytes()}
        return self._actor.do.remote(job, given).future()  # type: ignore[no-any-return]

    def result(self, future: Future[Any]) -> Any:
        try:
            answer, folders = future.result()
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise LostWorkerError(type(error).__name__) from None
        _write(self._folder, folders)
        return answer

    def kill(self) -> None:
        if self._actor is not None:
            ray.wait([self._actor.tidy.remote()], timeout=0.5)
            ray.kill(self._actor)
            self._actor = None


class _Node:
    """The actor's side. It works in a temporary folder of its own."""

    def __init__(self, caps: dict[str, str]) -> None:
        os.environ.update(caps)
        keep_freed_memory()
        logging.getLogger("roboeval").setLevel(logging.ERROR)
        self._runner, self._scratch = JobRunner(), tempfile.TemporaryDirectory(prefix="roboeval-")
        self._plan: Plan | None = None

    def load(self, plan: Plan, kind: Kind, task: int, parcel: Parcel) -> tuple[Any, Folders]:
        if self._plan is None or self._plan.token != plan.token:
            self.tidy()
            self._scratch = tempfile.TemporaryDirectory(prefix="roboeval-")
            self._plan = unpack(plan, parcel, Path(self._scratch.name))
        return self._runner.load(self._plan, kind, task), {}

    def do(self, job: Job, given: Folders) -> tuple[Any, Folders]:
        run_folder = Path(self._scratch.name, ".run")
        run_folder.mkdir(exist_ok=True)
        _write(run_folder, given)
        answer, made = self._runner.do(dataclasses.replace(job, folder=run_folder)), {}
        for trial in job.trials:
            folder = run_folder / layout.episode_name(trial.number)
            if folder.is_dir():
                sent = given.get(trial.number, ())
                new = (file for file in folder.iterdir() if file.name not in sent)
                made[trial.number] = {file.name: file.read_bytes() for file in new}
                shutil.rmtree(folder)
        return answer, made

    def tidy(self) -> None:
        self._runner.close()
        self._scratch.cleanup()


def _write(run_folder: Path, folders: Folders) -> None:
    for index, files in folders.items():
        folder = run_folder / layout.episode_name(index)
        folder.mkdir(exist_ok=True)
        # episode.json comes last, since it vouches for the rest.
        for name in sorted(files, key=lambda name: name == layout.EPISODE):
            with atomic(folder / Path(name).name) as file:
                file.write(files[name])


def pack(plan: Plan) -> Parcel:
    """The checkpoint's files, and the code and assets beside each Python file that a plan names."""
    source = plan.request.source
    if isinstance(source, Checkpoint) and source.built_in:
        source = None  # The node has its own.
    references = [plan.spec.factory, *(each.task.env for each in plan.tasks)]
    references += plan.spec.transforms.values()
    folders = {file_in(each).parent for each in references if each and names_a_file(each)}
    if isinstance(source, Checkpoint) and source.factory:
        folders.add(source.path.parent)
    code = {file for folder in folders for file in _code_in(folder)}
    weights = [source.path, *source.companions] if isinstance(source, Checkpoint) else []
    parcel = {_rootless(file): file.read_bytes() for file in {*code, *weights}}
    check_code(plan.code)  # The node checks the weights itself.
    return parcel


def _code_in(folder: Path) -> Iterator[Path]:
    size = 0
    for inner, subfolders, names in os.walk(folder):
        if {"pyvenv.cfg", "run.json"} & set(names) and Path(inner) != folder:
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files = [Path(inner, name) for name in names if name.lower().endswith(_CODE_AND_ASSETS)]
        for file in files:
            size += file.stat().st_size
            if size > MAX_CODE_BYTES:
                raise ConfigError(
                    f"The code and assets under {folder} are over {MAX_CODE_BYTES:,} bytes, too "
                    "much to send. Give them a folder of their own, or install them on the nodes."
                )
            yield file


def _rootless(path: Path) -> str:
    return path.relative_to(path.anchor).as_posix()


def unpack(plan: Plan, parcel: Parcel, root: Path) -> Plan:
    """Write the files under `root`, and return the plan with its paths moved there."""
    for name, content in parcel.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)

    def moved(reference: str) -> str:
        return str(root / _rootless(Path(reference))) if names_a_file(reference) else reference

    replace, source, factory = dataclasses.replace, plan.request.source, plan.spec.factory
    if isinstance(source, Checkpoint) and not source.built_in:
        source = replace(source, path=root / _rootless(source.path))
    if isinstance(source, WithWeights):
        source = replace(source, weights=root / _rootless(source.weights))
    # A node may compile a model differently. The run then records the node's hash, and warns.
    tasks = tuple(
        replace(
            each, task=each.task.model_copy(update={"env": moved(each.task.env)}), model_hash=None
        )
        for each in plan.tasks
    )
    spec = with_transforms(plan.spec.model_dump(), moved) | {"factory": factory and moved(factory)}
    return replace(
        plan,
        request=replace(plan.request, source=source, home=Path.cwd()),
        code={},
        spec=PolicySpec(**spec),
        tasks=tasks,
    )
