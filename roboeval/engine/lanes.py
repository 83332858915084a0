"""A lane is one worker process, which can be replaced without disturbing the others."""

from __future__ import annotations

import dataclasses
import os
import signal
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from typing import Any, Protocol

from loky import ProcessPoolExecutor

from roboeval.engine import threads, worker
from roboeval.engine.jobs import Job, Kind, Plan
from roboeval.policy.cuda import gpu_count


class LostWorkerError(Exception):
    """The process died, or its machine did."""


class Lane(Protocol):
    attempts: int
    """How often to run an episode whose worker is lost."""

    def load(self, plan: Plan, kind: Kind) -> Future[Any]: ...

    def do(self, plan: Plan, job: Job) -> Future[Any]: ...

    def result(self, plan: Plan, future: Future[Any]) -> Any:
        """Of a future that is done. Raises LostWorkerError, or what the worker raised."""

    def kill(self) -> None:
        """The next call starts a new worker."""


class LocalLane:
    """loky's pool of one. Unlike `multiprocessing`, it doesn't import the user's script again."""

    attempts = 1  # A crash here would only repeat, since an episode is a function of its seed.

    def __init__(self, number: int) -> None:
        self._number = number
        self._executor: ProcessPoolExecutor | None = None

    def load(self, plan: Plan, kind: Kind) -> Future[Any]:
        return self._submit(worker.load, plan, kind)

    def do(self, plan: Plan, job: Job) -> Future[Any]:
        return self._submit(worker.do, plan, job)

    def result(self, plan: Plan, future: Future[Any]) -> Any:
        try:
            return future.result()
        except BrokenExecutor as error:
            codes = str(error).rpartition("workers are ")[2].partition("\n")[0].strip("{}. ")
            raise LostWorkerError(codes if len(codes) < 40 else "cause unknown") from None

    def kill(self) -> None:
        if self._executor:
            with _undisturbed():
                self._executor.shutdown(kill_workers=True)
                self._executor = None

    def _submit(self, function: Any, plan: Plan, argument: Any) -> Future[Any]:
        with _undisturbed():
            self._executor = self._executor or ProcessPoolExecutor(
                max_workers=1,
                initializer=worker.start,
                initargs=(os.getpid(),),
                env=threads.thread_caps(plan.config.threads or 1),
            )
            try:
                return self._executor.submit(function, self._on_its_gpu(plan), argument)  # type: ignore[no-any-return]
            except BrokenExecutor as error:  # It died while it was idle.
                broken: Future[Any] = Future()
                broken.set_exception(error)
                return broken

    def _on_its_gpu(self, plan: Plan) -> Plan:
        if plan.config.device != "cuda" or gpu_count() < 2:
            return plan
        device = f"cuda:{self._number % gpu_count()}"
        return dataclasses.replace(plan, config=plan.config.model_copy(update={"device": device}))


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Put off Ctrl-C. A process that is started meanwhile never sees it, even while importing."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
