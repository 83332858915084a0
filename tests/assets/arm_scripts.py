"""Scripted picks for a Panda arm in robosuite, and a way to watch robosuite's own loop cheaply."""

from contextlib import contextmanager

import numpy as np

OPEN, CLOSED = -1, 1


def move(hand, target, gripper, most_steps=60, within=0.008):
    """Actions that take the hand to a point. `hand` gives where it is."""
    for _ in range(most_steps):
        if np.linalg.norm(target - hand()) < within:
            return
        yield np.array([*np.clip(15 * (target - hand()), -1, 1), 0, 0, 0, gripper], np.float32)


def stay(gripper, steps):
    for _ in range(steps):
        yield np.array([0, 0, 0, 0, 0, 0, gripper], np.float32)


def pick_and_place(hand, thing, place, clearance):
    """Actions that grip at `thing`, carry it `clearance` higher, and let go at `place`."""
    up = np.array([0, 0, clearance])
    yield from move(hand, thing + up / 2, OPEN)
    yield from move(hand, thing, OPEN)
    yield from stay(CLOSED, 10)
    yield from move(hand, thing + up, CLOSED, within=0.03)
    yield from move(hand, np.array([*place[:2], thing[2]]) + up, CLOSED)
    yield from move(hand, place, CLOSED)
    yield from stay(OPEN, 10)
    yield from move(hand, place + up, OPEN)


@contextmanager
def drawing(env, wanted):
    """Unless a frame is wanted, robosuite's cameras give a blank one, which saves 0.3 s a step."""
    if not wanted:
        env.sim.render = lambda width, height, **_: np.zeros((height, width, 3), np.uint8)
    yield
    vars(env.sim).pop("render", None)
