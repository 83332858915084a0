"""ACT on ALOHA beside lerobot-eval: `.venv-suites/bin/python -m tools.benchmarks.aloha`."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from tools.benchmarks.measure import ROBOEVAL, ROLLOUT, interleaved, measure, table
from tools.lerobot_checkpoint import save_checkpoint

ENV = "--env=gym_aloha/AlohaTransferCube-v0"
EPISODES = 2


def peer(checkpoint: Path, episodes: int, steps: int, processes: int) -> list[str]:
    return [
        *(sys.executable, "-m", "tools.benchmarks.lerobot_peer", f"--policy.path={checkpoint}"),
        *("--policy.device=cpu", "--env.type=aloha", "--env.task=AlohaTransferCube-v0", "--seed=0"),
        f"--env.episode_length={steps}",
        f"--eval.n_episodes={episodes}",
        f"--eval.batch_size={processes}",
        f"--eval.use_async_envs={str(processes > 1).lower()}",
    ]


def pilot(checkpoint: Path, scratch: Path) -> int:
    """Check that the two tools take the same actions, and find the peer's faster setting."""
    saved = scratch / "actions.npy"
    alone = measure(peer(checkpoint, EPISODES, 16, 1), SAVE_ACTIONS=str(saved))
    together = measure(peer(checkpoint, EPISODES, 16, EPISODES))
    flags = [f"--ckpt={checkpoint}", ENV, "--episodes=1", "--max-steps=16", "--no-video"]
    measure([*ROBOEVAL, "rollout", *flags, "-o", scratch / "run"])
    with np.load(scratch / "run/ep00/trajectory.npz") as trajectory:
        gap = np.abs(trajectory["action"] - np.load(saved)[:16]).max()
    print(f"largest difference between the two tools' actions: {gap:.1e}")
    print(
        f"lerobot-eval's pilot: {alone.wall_s:.1f} s alone, {together.wall_s:.1f} s in 2 processes"
    )
    return 1 if alone.wall_s < together.wall_s else EPISODES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=160, help="of each of the two episodes")
    given = parser.parse_args()
    os.environ["MUJOCO_GL"] = "egl"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        act = save_checkpoint(scratch / "act", "act", (640, 480), chunk_size=16, n_action_steps=8)
        export = scratch / "act.onnx"
        flags = [f"--ckpt={act}", ENV, "--max-steps=8", "--episodes=0"]
        exporting = measure([*ROBOEVAL, "export", *flags, "-o", export])
        print(f"export, with its open-loop check: {exporting.whole_s:.0f} s")
        size = f"--episodes={EPISODES}", f"--max-steps={given.steps}"
        ours = (*ROLLOUT, ENV, "--workers=2", *size)
        floor = (sys.executable, "-m", "tools.benchmarks.aloha_floor", *size)
        commands = {
            "lerobot-eval": peer(act, EPISODES, given.steps, pilot(act, scratch)),
            "torch, no video": [*ours, f"--ckpt={act}", "--no-video"],
            "torch, video": [*ours, f"--ckpt={act}"],
            "ONNX, no video": [*ours, f"--ckpt={export}", "--no-video"],
            "floor, torch": [*floor, f"--ckpt={act}"],
            "floor, ONNX": [*floor, f"--ckpt={export}"],
        }
        found = interleaved(commands, given.repeats)
    print(table(found, EPISODES * given.steps))
    for name in ("torch, no video", "torch, video", "ONNX, no video"):
        print(f"{name}: {found['lerobot-eval'].wall_s / found[name].wall_s:.1f}x lerobot-eval")
    for backend in ("torch", "ONNX"):
        ratio = found[f"{backend}, no video"].cpu_s / found[f"floor, {backend}"].cpu_s
        print(f"{backend}: {ratio:.2f}x the CPU time of the floor")


if __name__ == "__main__":
    main()
