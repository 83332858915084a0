"""Workers, a tiny policy's overhead, and memory: `python -m tools.benchmarks.scaling POLICY`."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime

import roboeval
from tools.benchmarks.measure import ROLLOUT, interleaved, measure, table

DEMO = (*ROLLOUT, "--ckpt=demo:step83124", "--threads=1")
HOPPER_EPISODES = 5


def plain_hopper_s(policy: Path) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(policy, options, ["CPUExecutionProvider"])
    env = gymnasium.make("Hopper-v5")
    started = time.perf_counter()
    for seed in range(HOPPER_EPISODES):
        observation, done = env.reset(seed=seed)[0], False
        while not done:
            action = session.run(None, {"obs": observation[None].astype(np.float32)})[0][0]
            observation, _, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
    return time.perf_counter() - started


def our_hopper_s(policy: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = {"episodes": HOPPER_EPISODES, "no_video": True, "threads": 1, "out": folder}
        return roboeval.rollout(policy, env="Hopper-v5", **options).manifest.wall_time_s["episodes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", type=Path, help="an ONNX policy for Hopper-v5")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()

    ratios = [
        plain_hopper_s(given.policy) / our_hopper_s(given.policy) for _ in range(3 * given.repeats)
    ]
    print(f"Hopper against a plain loop: {statistics.median(ratios):.2f}x")

    forty = [*DEMO, "--no-video", "--episodes=40"]
    found = interleaved({f"{n} workers": [*forty, f"--workers={n}"] for n in (1, 2)}, given.repeats)
    one, two = found.values()
    print(f"{table(found, 40 * 700)}\n2 workers against 1: {one.wall_s / two.wall_s:.2f}x")

    small = ["--video-size=160x120", "--video-fps=5"]
    sizes = {"base": (3, 700), "10x the episodes": (30, 700), "10x the steps": (3, 7000)}
    for name, (episodes, steps) in sizes.items():
        flags = [f"--episodes={episodes}", f"--max-steps={steps}", "--workers=2", *small]
        print(f"peak memory, {name}: {measure([*DEMO, *flags]).peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
