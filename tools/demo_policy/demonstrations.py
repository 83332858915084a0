"""Records the expert, as (frame, qpos, next actions) samples."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from tqdm import trange

from roboeval.demo.network import HORIZON, IMAGE_SIZE
from roboeval.demo.task import DemoTransfer
from tools.demo_policy.expert import plan

FIRST_SEED = 1_000_000
CAMERA = "top"
STEPS = 330
SAMPLE_EVERY = 6
NOISE = np.array([0.015, 0.015, 0.015, 0.02, 0.025, 0.03, 0.001] * 2)
NOISE_MEMORY = 0.92


@dataclass(frozen=True)
class Demonstrations:
    frames: np.ndarray
    qpos: np.ndarray
    chunks: np.ndarray


def record(episodes: int) -> Demonstrations:
    """The arms run noisy actions but the labels are clean, which teaches the policy to recover."""
    task = DemoTransfer()
    samples = []
    for seed in trange(FIRST_SEED, FIRST_SEED + episodes, desc="demonstrations", mininterval=5):
        samples += _episode(task, seed)
    task.close()
    return Demonstrations(*(np.stack(column) for column in zip(*samples, strict=True)))


def _episode(task: DemoTransfer, seed: int) -> list[tuple[np.ndarray, ...]]:
    task.reset(seed)
    actions = plan(task, STEPS + HORIZON)
    rng = np.random.default_rng([seed, 1])
    strength, noise, samples = rng.uniform(0, 1.3), np.zeros_like(NOISE), []
    for step in range(STEPS):
        if step == 0 or (step + seed) % SAMPLE_EVERY == 0:
            frame = task.render(CAMERA, (IMAGE_SIZE, IMAGE_SIZE))
            samples.append((frame, task.read(["qpos"])["qpos"], actions[step : step + HORIZON]))
        noise = NOISE_MEMORY * noise + np.sqrt(1 - NOISE_MEMORY**2) * rng.normal(0, NOISE)
        result = task.step(actions[step] + strength * noise)
    return samples if result.success else []
