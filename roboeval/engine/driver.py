"""Serving the model calls of the episodes that are under way."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import numpy as np

from roboeval.engine.episode import Calls, Reply
from roboeval.policy.protocol import Arrays, Backend


def drive(policy: Backend, episodes: Iterable[Calls], batch_size: int) -> None:
    """Run each episode to its end. One that ends makes room for the next before the next call."""
    unstarted = iter(episodes)
    waiting: dict[Calls, Arrays] = {}

    def advance(episode: Calls, reply: Reply | Exception | None) -> None:
        try:
            failed = isinstance(reply, Exception)
            waiting[episode] = episode.throw(reply) if failed else episode.send(reply)  # type: ignore[arg-type]
        except StopIteration:
            waiting.pop(episode, None)

    try:
        while True:
            while len(waiting) < batch_size and (episode := next(unstarted, None)):
                advance(episode, None)
            if not waiting:
                return
            replies = _serve(policy, [*waiting.values()])
            for row, episode in enumerate([*waiting]):
                advance(episode, replies[row])
    finally:
        with ExitStack() as closing:
            for episode in waiting:
                closing.callback(episode.close)


def _serve(policy: Backend, requests: Sequence[Arrays]) -> Sequence[Reply | Exception]:
    """What the model raises goes to the episode that caused it, and to no other."""
    try:
        return call_model(policy, requests)
    except Exception as error:
        if len(requests) == 1:
            return [error]
    return [_serve(policy, [inputs])[0] for inputs in requests]


def call_model(policy: Backend, requests: Sequence[Arrays]) -> list[Reply]:
    """One call. Each episode is charged an equal share of it."""
    count = len(requests)
    started = time.perf_counter()
    inputs = requests[0]
    if count > 1:
        inputs = {name: np.concatenate([each[name] for each in requests]) for name in inputs}
    on_device = policy.to_device(inputs)
    copied = time.perf_counter()
    outputs = policy.predict(on_device)
    copy_s, model_s = (copied - started) / count, (time.perf_counter() - copied) / count
    return [(outputs, row, copy_s, model_s) for row in range(count)]
