"""ACT on ALOHA beside lerobot-eval: `.venv-lerobot/bin/python -m tools.benchmarks.lerobot`."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from tools.benchmarks.measure import ROBOEVAL, cost_table, costs, measure
from tools.lerobot_checkpoint import save_checkpoint

ENV = "--env=gym_aloha/AlohaTransferCube-v0"
EPISODES, SHORT = 2, 8


def peer_flags(checkpoint: Path, episodes: int, steps: int, processes: int) -> list[str]:
    return [
        f"--policy.path={checkpoint}",
        *("--policy.device=cpu", "--env.type=aloha", "--env.task=AlohaTransferCube-v0", "--seed=0"),
        f"--env.episode_length={steps}",
        f"--eval.n_episodes={episodes}",
        f"--eval.batch_size={processes}",
        f"--eval.use_async_envs={str(processes > 1).lower()}",
    ]


def peer(checkpoint: Path, steps: int, processes: int, long: bool) -> list[object]:
    flags = peer_flags(checkpoint, EPISODES, steps if long else SHORT, processes)
    return [Path(sys.executable).with_name("lerobot-eval"), *flags]


def ours(start: tuple[object, ...], checkpoint: Path, steps: int, long: bool) -> list[object]:
    return [
        *start,
        f"--ckpt={checkpoint}",
        f"--episodes={EPISODES}",
        f"--max-steps={steps if long else SHORT}",
    ]


def largest_action_gap(checkpoint: Path, scratch: Path) -> float:
    measure(
        [
            sys.executable,
            "-m",
            "tools.benchmarks.lerobot_actions",
            scratch,
            *peer_flags(checkpoint, 1, 16, 1),
        ]
    )
    flags = [f"--ckpt={checkpoint}", ENV, "--episodes=1", "--max-steps=16", "--no-video"]
    measure([*ROBOEVAL, "rollout", *flags, "-o", scratch / "run"])
    with np.load(scratch / "run/ep00/trajectory.npz") as trajectory:
        return float(np.abs(trajectory["action"] - np.load(scratch / "actions.npy")).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=104, help="of each of the two episodes")
    parser.add_argument("--peer-processes", type=int, nargs="+", default=[1, 2])
    given = parser.parse_args()
    os.environ["MUJOCO_GL"] = "egl"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        act = save_checkpoint(scratch / "act", "act", (640, 480), chunk_size=16, n_action_steps=8)
        export = scratch / "act.onnx"
        measure(
            [
                *ROBOEVAL,
                "export",
                f"--ckpt={act}",
                "-o",
                export,
                ENV,
                "--max-steps=8",
                "--no-parity",
            ]
        )
        print(
            f"largest difference between the two tools' actions: {largest_action_gap(act, scratch):.1e}"
        )
        filmed = (*ROBOEVAL, "rollout", ENV, "--workers=2")
        floor = (sys.executable, "-m", "tools.benchmarks.aloha_floor")
        peers = {
            f"lerobot-eval, {n} at a time": partial(peer, act, given.steps, n)
            for n in given.peer_processes
        }
        others = {
            "torch, no video": ((*filmed, "--no-video"), act),
            "torch, video": (filmed, act),
            "ONNX, no video": ((*filmed, "--no-video"), export),
            "floor, torch": (floor, act),
            "floor, ONNX": (floor, export),
        }
        contenders = peers | {
            name: partial(ours, *parts, given.steps) for name, parts in others.items()
        }
        found = costs(contenders, EPISODES * (given.steps - SHORT), given.repeats)
    print(cost_table(found))
    best = min(found[name].wall_ms for name in peers)
    for name in ("torch, no video", "torch, video", "ONNX, no video"):
        print(f"{name}: {best / found[name].wall_ms:.1f}x the steps a second of lerobot-eval")
    for backend in ("torch", "ONNX"):
        ratio = found[f"{backend}, no video"].cpu_ms / found[f"floor, {backend}"].cpu_ms
        print(f"{backend}: {ratio:.2f}x the CPU time of the floor")


if __name__ == "__main__":
    main()
