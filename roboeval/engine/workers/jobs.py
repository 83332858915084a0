"""The jobs that a worker is given, and what it does with them."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, chdir, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from roboeval.engine.evaluator import Evaluator
from roboeval.engine.plan import Plan, Trial
from roboeval.engine.preflight import load_planned
from roboeval.engine.provenance import provenance_of
from roboeval.engine.repeatability import Opening
from roboeval.engine.videos import Replayer
from roboeval.store.episode import Episode
from roboeval.store.manifest import Provenance

Kind = Literal["episodes", "check", "video"]


@dataclass(frozen=True)
class Job:
    """One unit of a worker's work.

    Args:
        trials: Several where their episodes share a batch, else one.
        folder: The run's.
        openings: What a check steps through again.
    """

    kind: Kind
    trials: tuple[Trial, ...]
    folder: Path = Path()
    attempt: int = 1
    openings: Sequence[Opening] = ()

    @property
    def task(self) -> int:
        """The task whose environment it needs first."""
        return self.trials[0].task


class LostWorkerError(Exception):
    """The worker's process died, or its machine did."""


class Worker(Protocol):
    """A process with a `JobRunner`, which can be replaced without disturbing the others."""

    attempts: int
    """How often to run an episode whose worker is lost."""

    def load(self, plan: Plan, kind: Kind, task: int) -> Future[Any]:
        """Begin `JobRunner.load`, and the process if there is none."""

    def do(self, job: Job) -> Future[Any]:
        """Begin `JobRunner.do`."""

    def result(self, future: Future[Any]) -> Any:
        """The answer of a call that is done. Raises LostWorkerError, or what the worker raised."""

    def kill(self) -> None:
        """End the process. The next `load` starts a new one."""


class JobRunner:
    """The worker's side: it keeps one plan's model and environments until it is given another."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._loaded = ExitStack()
        self._evaluator: Evaluator | None = None
        self._replayer: Replayer | None = None

    def load(self, plan: Plan, kind: Kind, task: int) -> Provenance | None:
        """Get ready for jobs of one kind and task. Having loaded a model, it describes itself."""
        if self._plan is None or self._plan.token != plan.token:
            self.close()
            self._plan = plan
            self._loaded.enter_context(chdir(plan.request.home))
        if kind == "video":
            if self._replayer is None:
                replayer = Replayer(plan.config, plan.threads)
                self._replayer = self._loaded.enter_context(closing(replayer))
            self._replayer.env_for(plan.tasks[task].task)
            return None
        if self._evaluator is None:
            self._evaluator = self._loaded.enter_context(closing(load_planned(plan, task)))
            return provenance_of(self._evaluator)
        with self._evaluator.envs.borrowed(plan.tasks[task]):
            return None

    def do(self, job: Job) -> list[Episode] | list[str]:
        """Do a job that it has loaded for, and return its episodes, or a check's warnings."""
        if job.kind == "video":
            assert self._plan is not None
            assert self._replayer is not None
            self._replayer.record_planned(self._plan, job.trials[0], job.folder)
            return []
        assert self._evaluator is not None
        if job.kind == "check":
            return self._evaluator.check_repeatable(job.openings)
        return list(self._evaluator.run(job.trials, job.folder))

    def close(self) -> None:
        self._loaded.close()
        self._plan = self._evaluator = self._replayer = None
