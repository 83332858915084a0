"""Answering episodes' model calls: from a model in this process, or from one that is shared."""

from __future__ import annotations

import faulthandler
import queue
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

import numpy as np

from roboeval.config.policy import PolicySpec
from roboeval.engine.episode import Reply
from roboeval.errors import Relayed, is_out_of_memory
from roboeval.policy.base import Arrays, Call, Model, ModelInfo

_GAP, _LINGER = 0.1, 0.25
"""The longest that a batch waits for its next row, and for all, as shares of the last call."""


class OwnModel:
    """A model in this process, which answers several episodes in one call.

    Attributes:
        batch_size: The most rows in a call. It falls when a batch runs out of memory.
    """

    def __init__(self, model: Model, spec: PolicySpec, batch_size: int) -> None:
        self._model, self._call = model, Call.of(spec)
        self.batch_size = batch_size

    def reset(self, seed: int) -> None:
        self._model.reset(seed)

    def answer(self, requests: Sequence[Arrays]) -> list[Reply | BaseException]:
        """A reply for each episode's inputs, charged an equal share of the call's time.

        A batch that fails is halved, so that an error goes to the episode that caused it.
        """
        count = len(requests)
        half = (count + 1) // 2
        if count <= self.batch_size:
            try:
                return self._in_one_call(requests)
            except (Exception, SystemExit) as error:
                if count == 1:
                    return [error]
                if is_out_of_memory(error):
                    self.batch_size = half
        # Only now, since the error's traceback held on to the failed call's memory.
        first = [_own_row(r) if isinstance(r, Reply) else r for r in self.answer(requests[:half])]
        return first + self.answer(requests[half:])

    def _in_one_call(self, requests: Sequence[Arrays]) -> list[Reply | BaseException]:
        count, inputs, started = len(requests), requests[0], time.perf_counter()
        if count > 1:
            inputs = {name: np.concatenate([each[name] for each in requests]) for name in inputs}
        on_device = self._model.to_device(inputs)
        moved = time.perf_counter()
        outputs = self._model.predict(on_device, self._call)
        transfer_s, inference_s = (moved - started) / count, (time.perf_counter() - moved) / count
        return [Reply(outputs, at, transfer_s, inference_s) for at in range(count)]


def _own_row(reply: Reply) -> Reply:
    """One episode's row in arrays of its own, since the model's next call may reuse the others."""
    at = reply.batch_index
    outputs = {name: np.array(value[at : at + 1]) for name, value in reply.outputs.items()}
    return reply._replace(outputs=outputs, batch_index=0)


class Line(Protocol):
    """The way to a shared model's `Batcher`. It can be sent to another process."""

    info: ModelInfo

    def ask(self, inputs: Arrays) -> Reply | Relayed:
        """Wait for the answer to one call. It is a ModelLostError if the model's process died."""

    def stop(self) -> None:
        """End the batcher's `serve`."""

    def close(self) -> None:
        """Hang up, in a process that has asked."""


class SharedModel:
    """A simulator's side of a model that another process holds. It runs one episode at a time."""

    batch_size = 1

    def __init__(self, line: Line) -> None:
        self._line, self.info = line, line.info

    def reset(self, seed: int) -> None:
        """The model has no state. An environment's torch is seeded as its reset would seed it."""
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)

    def answer(self, requests: Sequence[Arrays]) -> list[Reply | BaseException]:
        answers = map(self._line.ask, requests)
        return [each.error() if isinstance(each, Relayed) else each for each in answers]


class Served(NamedTuple):
    """What one copy of a model did for its simulators.

    Args:
        waited_s: Summed over the rows, from a row's arrival to the start of its call.
    """

    calls: int
    rows: int
    busy_s: float
    waited_s: float
    serving_s: float


class _Waiting(NamedTuple):
    inputs: Arrays
    answer: Future[Reply | Relayed]
    since: float


class Batcher:
    """The queue in front of a shared model. Any thread may `ask`, and one thread runs `serve`."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[_Waiting | None] = queue.SimpleQueue()

    def ask(self, inputs: Arrays) -> Reply | Relayed:
        """Wait for the answer to one episode's inputs, each [1, ...]."""
        waiting = _Waiting(inputs, Future(), time.perf_counter())
        self._queue.put(waiting)
        return waiting.answer.result()

    def stop(self) -> None:
        self._queue.put(None)

    def serve(self, model: OwnModel, timeout_s: float | None) -> Served:
        """Answer whatever is waiting, in batches, until it is stopped.

        Args:
            timeout_s: A call that takes longer ends the process, as no episode could go on.
        """
        calls, rows, busy_s, waited_s, begun = 0, 0, 0.0, 0.0, None
        expected, call_s = 1, 0.0
        while batch := self._next_batch(model.batch_size, expected, call_s):
            started = time.perf_counter()
            with _exiting_after(timeout_s):
                replies = model.answer([each.inputs for each in batch])
            call_s, expected = time.perf_counter() - started, len(batch) + self._queue.qsize()
            for each, reply in zip(batch, replies, strict=True):
                each.answer.set_result(_to_send(reply, alone=len(batch) == 1))
            calls, rows, busy_s, begun = (
                calls + 1,
                rows + len(batch),
                busy_s + call_s,
                begun or started,
            )
            waited_s += sum(started - each.since for each in batch)
        return Served(calls, rows, busy_s, waited_s, time.perf_counter() - begun if begun else 0)

    def _next_batch(self, most: int, expected: int, call_s: float) -> list[_Waiting]:
        """Empty once it is stopped.

        Simulators that were just answered are often back within moments. Going ahead without them
        would split the simulators into two groups that take turns, and nearly halve a GPU's rate.
        So it waits for them while they keep coming, but never for a slow one.
        """
        batch, deadline = [self._queue.get()], time.perf_counter() + _LINGER * call_s
        with suppress(queue.Empty):
            while batch[-1] is not None and len(batch) < most:
                wait_s = min(_GAP * call_s, deadline - time.perf_counter())
                batch.append(self._queue.get(len(batch) < expected, max(wait_s, 0)))
        return [] if batch[-1] is None else [each for each in batch if each]


def _to_send(reply: Reply | BaseException, alone: bool) -> Reply | Relayed:
    if isinstance(reply, BaseException):
        return Relayed.of(reply)
    if alone:  # A model that never gets a batch may have outputs without that axis.
        return reply._replace(outputs={k: np.array(v) for k, v in reply.outputs.items()})
    return _own_row(reply)


@contextmanager
def _exiting_after(seconds: float | None) -> Iterator[None]:
    """It prints where the process hung, and works even if a library holds the interpreter."""
    if seconds:
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        if seconds:
            faulthandler.cancel_dump_traceback_later()
