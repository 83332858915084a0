"""Building a model's inputs over the course of one episode."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from roboeval.config.policy_spec import InputSpec, PolicySpec
from roboeval.policy.protocol import Arrays
from roboeval.policy.transforms import input_transform

View = tuple[str, tuple[int, int]]
"""A camera and the size it is drawn at."""
Frames = Mapping[View, np.ndarray]


class Needs(NamedTuple):
    """What has to be read from the environment at one step."""

    keys: tuple[str, ...]
    views: tuple[View, ...]


class _Input:
    def __init__(self, spec: InputSpec) -> None:
        self._spec = spec
        self._transform = input_transform(spec)
        self.depth = spec.history or 1
        self.keys = spec.state or ()
        self.views = tuple((camera, spec.size) for camera in spec.cameras if spec.size)
        self._recent: deque[np.ndarray] = deque(maxlen=self.depth)

    def push(self, state: Arrays, frames: Frames) -> None:
        if len(self.keys) == 1:
            value = self._transform(state[self.keys[0]])
        elif self.keys:
            value = self._transform(np.concatenate([np.ravel(state[key]) for key in self.keys]))
        elif isinstance(self._spec.camera, str):
            value = self._transform(frames[self.views[0]])
        else:
            value = np.stack([self._transform(frames[view]) for view in self.views])
        self._recent.append(value)

    def value(self) -> np.ndarray:
        """With a batch axis of one."""
        value = self._recent[0]
        if self._spec.history is not None:
            filler = value if self._spec.padding == "repeat" else np.zeros_like(value)
            value = np.array([filler] * (self.depth - len(self._recent)) + list(self._recent))
        return value.reshape(1, -1) if self._spec.flatten else value[None]


class Feeder:
    """Takes only what a model call will consume: an input with a history of h is wanted on the
    step of a call and the h - 1 steps before it."""

    def __init__(self, spec: PolicySpec) -> None:
        self._inputs = {name: _Input(each) for name, each in spec.inputs.items()}
        self._due: dict[int, tuple[list[_Input], Needs]] = {}

    def needs(self, steps_to_call: int) -> Needs:
        if steps_to_call not in self._due:
            due = [each for each in self._inputs.values() if steps_to_call < each.depth]
            keys = dict.fromkeys(key for each in due for key in each.keys)
            views = dict.fromkeys(view for each in due for view in each.views)
            self._due[steps_to_call] = due, Needs(tuple(keys), tuple(views))
        return self._due[steps_to_call][1]

    def push(self, steps_to_call: int, state: Arrays, frames: Frames) -> None:
        """Take what `needs` asked for."""
        for each in self._due[steps_to_call][0]:
            each.push(state, frames)

    def inputs(self) -> Arrays:
        return {name: each.value() for name, each in self._inputs.items()}
