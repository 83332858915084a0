"""What a worker process does: load once, then run jobs."""

from __future__ import annotations

import ctypes
import logging
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, chdir, closing

import psutil

from roboeval.engine import threads
from roboeval.engine.allocator import keep_freed_memory
from roboeval.engine.filming import Replayer
from roboeval.engine.jobs import Job, Kind, Plan
from roboeval.engine.provenance import provenance_of
from roboeval.engine.repeatability import check_repeatable
from roboeval.engine.rig import Rig
from roboeval.engine.streams import survive_closed_streams
from roboeval.errors import CheckpointError, ConfigError
from roboeval.policy.checkpoint import Checkpoint
from roboeval.store import layout
from roboeval.store.episode import Episode
from roboeval.store.manifest import Provenance
from roboeval.user_code import hash_of

_PR_SET_PDEATHSIG = 1


class Worker:
    """Keeps the policy and the environments of one plan, until it is given another."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._loaded = ExitStack()
        self._rig: Rig | None = None
        self._replayer: Replayer | None = None

    def load(self, plan: Plan, kind: Kind) -> Provenance | None:
        if plan != self._plan:
            self.close()
            self._plan = plan
            self._loaded.enter_context(chdir(plan.home))
        if kind == "video" and self._replayer is None:
            self._loaded.enter_context(threads.capped(plan.config.threads or 1))
            self._replayer = self._loaded.enter_context(closing(Replayer(plan.config)))
        if kind != "video" and self._rig is None:
            self._rig = self._loaded.enter_context(closing(Rig(plan.source, plan.config)))
            if isinstance(plan.source, Checkpoint) and plan.source.sha256() != plan.sha256:
                raise CheckpointError(f"{plan.source.path} has changed since the run began.")
            if edited := [file for file, sha256 in plan.code.items() if hash_of(file) != sha256]:
                raise ConfigError(f"{edited[0]} has changed since the run began.")
            return provenance_of(self._rig, plan.home)
        return None

    def do(self, plan: Plan, job: Job) -> list[Episode] | list[str]:
        self.load(plan, job.kind)
        if job.kind == "check" and self._rig:
            return check_repeatable(self._rig.env, job.openings)
        episodes: list[Episode] = []
        if job.kind == "episodes" and self._rig:
            self._rig.run(plan.folder, job.indices, episodes.append)
        elif self._replayer:
            for index in job.indices:
                folder = plan.folder / layout.episode_name(index)
                self._replayer.film(folder, plan.config.seed + index, plan.config.filmed)
        return episodes

    def close(self) -> None:
        self._loaded.close()
        self._plan = self._rig = self._replayer = None


_this_process = Worker()


def load(plan: Plan, kind: Kind) -> Provenance | None:
    return _this_process.load(plan, kind)


def do(plan: Plan, job: Job) -> list[Episode] | list[str]:
    return _this_process.do(plan, job)


def start(parent: int) -> None:
    """Leave Ctrl-C and warnings to the parent, and never outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("roboeval").setLevel(logging.ERROR)
    keep_freed_memory()
    survive_closed_streams()
    if sys.platform == "linux":  # This works even if a hung library holds the interpreter.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_exit_without, args=(parent,), daemon=True).start()


def _exit_without(parent: int) -> None:
    while psutil.pid_exists(parent):
        time.sleep(1)
    os._exit(1)
