"""The main job against the usual loop and the floor: `python -m tools.benchmarks.demo`."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile

import numpy as np

import roboeval
from roboeval.demo.task import DemoTransfer
from tools.benchmarks.measure import ROBOEVAL, ROLLOUT, interleaved, table

STEPS = 700
LOOPS = (sys.executable, "-m", "tools.benchmarks.demo_loops")
CONTENDERS = {
    "usual loop": (*LOOPS, "usual"),
    "floor": (*LOOPS, "floor"),
    "roboeval": (*ROLLOUT, "--ckpt=demo:step83124", "--threads=1"),
}


class Frozen(DemoTransfer):
    """The demo with no physics, so that a step costs only what the harness adds."""

    def step(self, action: np.ndarray) -> roboeval.StepResult:
        return roboeval.StepResult(0.0, False)


class OneCall:
    spec = roboeval.PolicySpec()

    def reset(self, seed: int) -> None:
        pass

    def predict(self, inputs: dict) -> np.ndarray:
        return np.zeros((1, STEPS, 14))


def overhead_us() -> float:
    """The loop, the timers, the snapshots, the resets and writing every file, per step."""
    with tempfile.TemporaryDirectory() as folder:
        env = f"{__file__}:Frozen"
        run = roboeval.rollout(OneCall(), env=env, episodes=30, seed=0, no_video=True, out=folder)
    return 1e6 * run.manifest.wall_time_s["episodes"] / (30 * STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["no video", "video"])
    given = parser.parse_args()
    for title, episodes, flags in (("no video", 20, ["--no-video"]), ("video", 2, [])):
        if given.only not in (None, title):
            continue
        size = [*flags, f"--episodes={episodes}", f"--max-steps={STEPS}"]
        found = interleaved(
            {name: [*start, *size] for name, start in CONTENDERS.items()}, given.repeats
        )
        usual, floor, ours = found.values()
        print(f"\n{title}, {episodes} episodes\n{table(found, episodes * STEPS)}")
        print(f"speed against the usual loop: {usual.wall_s / ours.wall_s:.2f}x")
        print(f"CPU time against the floor: {ours.cpu_s / floor.cpu_s:.2f}x")
    overhead = statistics.median(overhead_us() for _ in range(given.repeats))
    print(f"\nharness overhead on a step with no model call: {overhead:.1f} µs")
    print(f"--help: {interleaved({'': [*ROBOEVAL, '--help']}, 5)[''].whole_s:.2f} s")


if __name__ == "__main__":
    main()
