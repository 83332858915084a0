"""Serving the model calls of the episodes that are under way."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress

import numpy as np

from roboeval.engine.episode import Calls, Reply
from roboeval.policy.base import Arrays, Model


def drive(policy: Model, episodes: Iterable[Calls], batch_size: int) -> None:
    """Run each episode to its end. What the model raises goes to the episode that caused it."""
    if batch_size > 1:
        _drive_batched(policy, iter(episodes), batch_size)
        return
    for episode in episodes:
        with closing(episode), suppress(StopIteration):
            inputs = next(episode)
            while True:
                try:
                    reply = call_model(policy, inputs)
                except (Exception, SystemExit) as error:
                    inputs = episode.throw(error)
                else:
                    inputs = episode.send(reply)


def call_model(policy: Model, inputs: Arrays) -> Reply:
    started = time.perf_counter()
    on_device = policy.to_device(inputs)
    copied = time.perf_counter()
    outputs = policy.predict(on_device)
    return outputs, 0, copied - started, time.perf_counter() - copied


def _drive_batched(policy: Model, unstarted: Iterator[Calls], batch_size: int) -> None:
    """An episode that ends makes room for the next before the next call."""
    waiting: dict[Calls, Arrays] = {}

    def advance(episode: Calls, reply: Reply | BaseException | None) -> None:
        try:
            if isinstance(reply, BaseException):
                waiting[episode] = episode.throw(reply)
            else:
                waiting[episode] = next(episode) if reply is None else episode.send(reply)
        except StopIteration:
            waiting.pop(episode, None)

    try:
        while True:
            while len(waiting) < batch_size and (episode := next(unstarted, None)):
                advance(episode, None)
            if not waiting:
                return
            replies = _serve_batch(policy, [*waiting.values()])
            for episode, reply in zip([*waiting], replies, strict=True):
                advance(episode, reply)
    finally:
        with ExitStack() as closing_all:
            for episode in waiting:
                closing_all.callback(episode.close)


def _serve_batch(policy: Model, requests: Sequence[Arrays]) -> list[Reply | BaseException]:
    """Each episode is charged an equal share. If the call fails, each is tried alone."""
    count, started = len(requests), time.perf_counter()
    try:
        inputs = {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}
        join_s = time.perf_counter() - started
        outputs, _, copy_s, model_s = call_model(policy, inputs)
    except (Exception, SystemExit) as error:
        if count == 1:
            return [error]
        return [_serve_batch(policy, [alone])[0] for alone in requests]
    return [(outputs, row, (join_s + copy_s) / count, model_s / count) for row in range(count)]
