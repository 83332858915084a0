"""A scripted expert for `demo-transfer`. It reads the cube's pose, which the policy never does."""

from __future__ import annotations

import numpy as np

from roboeval.demo.task import HOME, DemoTransfer

BASE_X, SHOULDER_HEIGHT = 0.46, 0.14
UPPER_ARM, FOREARM, HAND = 0.25, 0.24, 0.138
OPEN, SHUT = 0.045, 0.008
DOWN, LEVEL = np.pi / 2, 0.0
HANDOVER_HEIGHT = 0.2


def arm_pose(target: tuple[float, float, float], pitch: float, roll: float, grip: float) -> list:
    """Joint positions that put the grasp point at `target`, in the frame of the arm's base."""
    x, y, z = target
    reach = np.hypot(x, y) - HAND * np.cos(pitch)
    rise = z + HAND * np.sin(pitch) - SHOULDER_HEIGHT
    cos_elbow = (reach**2 + rise**2 - UPPER_ARM**2 - FOREARM**2) / (2 * UPPER_ARM * FOREARM)
    elbow = np.arccos(cos_elbow)
    shoulder = -np.arctan2(rise, reach) - np.arctan2(
        FOREARM * np.sin(elbow), UPPER_ARM + FOREARM * cos_elbow
    )
    return [np.arctan2(y, x), shoulder, elbow, 0.0, pitch - shoulder - elbow, roll, grip]


def plan(task: DemoTransfer, steps: int) -> np.ndarray:
    """Every action of an episode that has just been reset, [steps, 14].

    The arms never pause before the end: a policy with no clock can't tell how long it has waited.
    """
    cube = task.data.joint("cube").qpos
    x, y = BASE_X - cube[0], -cube[1]
    roll = np.arctan2(y, x) - 2 * np.arctan2(cube[6], cube[3])

    def over_cube(height: float, grip: float) -> list:
        return arm_pose((x, y, height), DOWN, roll, grip)

    def giver(back: float, grip: float) -> list:
        return arm_pose((BASE_X - back, 0, HANDOVER_HEIGHT), LEVEL, 0, grip)

    def receiver(back: float, grip: float) -> list:
        return arm_pose((BASE_X - back, 0, HANDOVER_HEIGHT), LEVEL, np.pi / 2, grip)

    giving = {
        0: HOME[7:],
        50: over_cube(0.12, OPEN),
        68: over_cube(0.06, OPEN),
        86: over_cube(0.022, OPEN),
        104: over_cube(0.02, SHUT),
        130: over_cube(0.12, SHUT),
        190: giver(0, SHUT),
        244: giver(0, SHUT),
        260: giver(0, OPEN),
        300: giver(0.12, OPEN),
    }
    receiving = {
        0: HOME[:7],
        104: HOME[:7],
        190: receiver(0.1, OPEN),
        230: receiver(0.002, OPEN),
        248: receiver(0.002, SHUT),
        260: receiver(0.002, SHUT),
        300: receiver(0.05, SHUT),
    }
    return np.hstack([_interpolate(receiving, steps), _interpolate(giving, steps)])


def _interpolate(waypoints: dict, steps: int) -> np.ndarray:
    joints = np.array(list(waypoints.values())).T
    times = np.arange(1, steps + 1)
    return np.column_stack([np.interp(times, list(waypoints), joint) for joint in joints])
