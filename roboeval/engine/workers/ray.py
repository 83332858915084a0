"""Workers on a Ray cluster. The checkpoint and code go out once, and episode folders come back."""

from __future__ import annotations

import dataclasses
import logging
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from roboeval.config.policy import PolicySpec, with_transforms
from roboeval.config.rollout import RolloutConfig
from roboeval.engine.calls import Line, Served
from roboeval.engine.episode import Reply
from roboeval.engine.plan import Plan
from roboeval.engine.preflight import check_code
from roboeval.engine.process import keep_freed_memory
from roboeval.engine.workers.jobs import Job, JobRunner, Kind, LostWorkerError
from roboeval.engine.workers.resources import thread_caps
from roboeval.errors import ConfigError, ModelLostError, Relayed, first_line
from roboeval.policy.base import Arrays, ModelInfo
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
_MOST_WAITING_CALLS = 256
"""Each takes a thread of the model's actor. More wait in Ray's own queue."""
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
    cpus, gpus = config.threads or 1, _gpus_for_a_copy(config)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(
        min(n.get("CPU", 0) // cpus, n.get("GPU", 0) // gpus if gpus else 1e9) for n in nodes
    )
    if not room:
        raise ConfigError(
            f"No node of {config.ray} has {cpus} CPUs and {gpus:g} GPUs for a worker."
        )
    if not config.model_copies:
        return int(room * cpus)
    cores = int(sum(node.get("CPU", 0) for node in nodes))
    if config.model_copies > (most := int(min(room, (cores - 1) // cpus))):
        raise ConfigError(
            f"Beside a simulator, {config.ray} has room for {most} copies of the model with {cpus} "
            f"CPUs and {gpus:g} GPUs each. Give fewer --model-copies."
        )
    return cores


def _gpus_for_a_copy(config: RolloutConfig) -> float:
    """A shared copy takes a whole GPU, if the cluster has any and no other share is asked for."""
    if config.gpus_per_worker or not config.model_copies or config.device == "cpu":
        return config.gpus_per_worker
    return 1 if ray.cluster_resources().get("GPU") else 0


class ActorLine:
    """The `Line` to a model that an actor holds."""

    def __init__(self, actor: Any, info: ModelInfo) -> None:
        self._actor, self.info = actor, info

    def ask(self, inputs: Arrays) -> Reply | Relayed:
        # As bytes, since the arrays that Ray delivers can't be written to.
        return pickle.loads(self._send(pickle.dumps(inputs)))  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._send(None)

    def close(self) -> None:
        """Ray keeps no connection for it."""

    def _send(self, message: bytes | None) -> Any:
        try:
            return ray.get(self._actor.ask.options(concurrency_group="calls").remote(message))
        except ray.exceptions.RayError as error:
            raise ModelLostError(f"The shared model was lost ({type(error).__name__}).") from None


class RayWorker:
    """An actor on a node that shares no files with this machine.

    Args:
        sibling: Another worker of the cluster, with which it shares the one copy of the files.
    """

    attempts = 3  # A node may be lost for reasons of its own.

    def __init__(self, sibling: Any) -> None:
        self._actor: Any = None
        self._parcels: dict[tuple[str, bool], Any] = sibling._parcels if sibling else {}
        self._folder = Path()

    def load(self, plan: Plan, kind: Kind, task: int, line: Line | None) -> Future[Any]:
        own_model = not plan.counts.copies
        gpus = plan.config.gpus_per_worker if own_model else 0
        self._start(plan.simulator_threads, num_gpus=gpus)
        parcel = self._parcel(plan, with_weights=own_model)
        return self._actor.load.remote(plan, parcel, kind, task, line).future()  # type: ignore[no-any-return]

    def share(self, plan: Plan) -> Future[Any]:
        groups = {"calls": _MOST_WAITING_CALLS}
        self._start(plan.threads, num_gpus=_gpus_for_a_copy(plan.config), concurrency_groups=groups)
        return self._actor.share.remote(plan, self._parcel(plan, with_weights=True)).future()  # type: ignore[no-any-return]

    def serve(self) -> Future[Any]:
        return self._actor.serve.remote().future()  # type: ignore[no-any-return]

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

    def _start(self, threads: int, **requests: Any) -> None:
        if self._actor is None:
            self._actor = ray.remote(num_cpus=threads, **requests)(_Node).remote(
                thread_caps(threads)
            )

    def _parcel(self, plan: Plan, with_weights: bool) -> Any:
        for stale in [key for key in self._parcels if key[0] != plan.token]:
            del self._parcels[stale]
        if (key := (plan.token, with_weights)) not in self._parcels:
            self._parcels[key] = ray.put(pack(plan, with_weights))
        return self._parcels[key]


class _Node:
    """The actor's side. It works in a temporary folder of its own."""

    def __init__(self, caps: dict[str, str]) -> None:
        os.environ.update(caps)
        if not ray.get_gpu_ids():  # Ray leaves the node's GPUs in view of one that reserved none.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        keep_freed_memory()
        logging.getLogger("roboeval").setLevel(logging.ERROR)
        self._runner, self._scratch = JobRunner(), tempfile.TemporaryDirectory(prefix="roboeval-")
        self._plan: Plan | None = None

    def load(
        self, plan: Plan, parcel: Parcel, kind: Kind, task: int, line: Line | None
    ) -> tuple[Any, Folders]:
        return self._runner.load(self._unpacked(plan, parcel), kind, task, line), {}

    def share(self, plan: Plan, parcel: Parcel) -> tuple[ActorLine, Folders]:
        info = self._runner.share(self._unpacked(plan, parcel))
        return ActorLine(ray.get_runtime_context().current_actor, info), {}

    def serve(self) -> tuple[Served, Folders]:
        return self._runner.serve(), {}

    def ask(self, inputs: bytes | None) -> bytes | None:
        """Answer a simulator, on a thread beside that of `serve`. None stops that."""
        if inputs is None:
            self._runner.batcher.stop()
            return None
        return pickle.dumps(self._runner.batcher.ask(pickle.loads(inputs)))

    def _unpacked(self, plan: Plan, parcel: Parcel) -> Plan:
        if self._plan is None or self._plan.token != plan.token:
            self.tidy()
            self._scratch = tempfile.TemporaryDirectory(prefix="roboeval-")
            self._plan = unpack(plan, parcel, Path(self._scratch.name))
        return self._plan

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


def pack(plan: Plan, with_weights: bool) -> Parcel:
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
    weights = weights if with_weights else []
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
