"""Serving the model calls of the episodes that are under way."""

from __future__ import annotations

import time
from collections.abc import Iterable

from roboeval.engine.episode import Calls, Reply
from roboeval.policy.protocol import Arrays, Backend


def drive(policy: Backend, episodes: Iterable[Calls]) -> None:
    """Run each episode to its end. What the model raises is thrown into the episode."""
    for episode in episodes:
        try:
            inputs = next(episode)
            while True:
                try:
                    reply = _call(policy, inputs)
                except Exception as error:
                    inputs = episode.throw(error)
                else:
                    inputs = episode.send(reply)
        except StopIteration:
            continue
        finally:
            episode.close()


def _call(policy: Backend, inputs: Arrays) -> Reply:
    started = time.perf_counter()
    on_device = policy.to_device(inputs)
    copied = time.perf_counter()
    outputs = {name: batch[0] for name, batch in policy.predict(on_device).items()}
    return Reply(outputs, copied - started, time.perf_counter() - copied)
