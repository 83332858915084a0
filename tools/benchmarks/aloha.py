"""ACT on ALOHA beside lerobot-eval: `.venv-suites/bin/python -m tools.benchmarks.aloha`."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tools.benchmarks.measure import ROBOEVAL, ROLLOUT, ROOT, interleaved, measure, table

ENV = "--env=gym_aloha/AlohaTransferCube-v0"
EPISODES = 2
PEER = "lerobot-eval"
ROWS = [PEER, "torch", "video", "ONNX", "int8", "parts"]
"""`parts` times a model call in ONNX and in int8, a frame and the physics, one by one."""
INSTRUCTIONS = {
    "avx2": "AVX2",
    "avx512bw": "AVX-512",
    "avx_vnni": "AVX-VNNI",
    "avx512_vnni": "AVX-512 VNNI",
    "amx_int8": "AMX",
    "asimd": "NEON",
    "asimddp": "NEON dot product",
    "i8mm": "I8MM",
}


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


def checkpoints_in(folder: Path) -> dict[str, Path]:
    """ACT for each runtime. Only those that the folder doesn't hold yet are made."""
    found = {"torch": folder / "act", "ONNX": folder / "act.onnx", "int8": folder / "act-int8.onnx"}
    if not found["torch"].exists():
        from tools.lerobot_checkpoint import save_checkpoint

        save_checkpoint(found["torch"], "act", (640, 480), chunk_size=16, n_action_steps=8)
    exports = {
        "ONNX": (f"--ckpt={found['torch']}", "--max-steps=8", "--episodes=0"),
        # Random weights never succeed, so there is nothing to prove.
        "int8": (f"--ckpt={found['ONNX']}", "--max-steps=16", "--precision=int8", "--no-parity"),
    }
    for name, flags in exports.items():
        if not found[name].exists():
            exporting = measure([*ROBOEVAL, "export", ENV, *flags, "-o", found[name]])
            print(f"export, {name}: {exporting.whole_s:.0f} s")
    return found


def commands_for(checkpoints: dict[str, Path], rows: list[str], steps: int) -> dict[str, list[str]]:
    """roboeval's command for each of its rows, with a floor for each runtime."""
    size = f"--episodes={EPISODES}", f"--max-steps={steps}"
    ours = (*ROLLOUT, ENV, "--workers=2", *size)
    floor = (sys.executable, "-m", "tools.benchmarks.aloha_floor", *size)
    commands = {}
    for name in (name for name in checkpoints if name in rows):
        commands[f"{name}, no video"] = [*ours, f"--ckpt={checkpoints[name]}", "--no-video"]
        commands[f"floor, {name}"] = [*floor, f"--ckpt={checkpoints[name]}"]
    if "video" in rows:
        commands["torch, video"] = [*ours, f"--ckpt={checkpoints['torch']}"]
    return commands


def vector_instructions() -> str:
    """Those of this CPU that decide how much faster int8 is than float32."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return ", ".join(name for flag, name in INSTRUCTIONS.items() if flag in flags) or "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=160, help="of each of the two episodes")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--checkpoints", type=Path, help="a folder to keep them in between runs")
    parser.add_argument("--no-pilot", action="store_true", help="give lerobot-eval 2 processes")
    given = parser.parse_args()
    os.environ["MUJOCO_GL"] = "egl"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        checkpoints = checkpoints_in((given.checkpoints or scratch).absolute())
        commands = commands_for(checkpoints, given.rows, given.steps)
        if PEER in given.rows:
            act = checkpoints["torch"]
            processes = EPISODES if given.no_pilot else pilot(act, scratch)
            commands = {PEER: peer(act, EPISODES, given.steps, processes)} | commands
        found = interleaved(commands, given.repeats)
        print(f"vector instructions: {vector_instructions()}", flush=True)
        if "parts" in given.rows:
            parts = [f"--ckpt={checkpoints[name]}" for name in ("ONNX", "int8")]
            command = [sys.executable, "-m", "tools.benchmarks.aloha_floor", "--parts", *parts]
            subprocess.run(command, cwd=ROOT, check=True)
    if found:
        print(table(found, EPISODES * given.steps))
    for name, usage in found.items():
        if PEER in found and name != PEER:
            print(f"{name}: {found[PEER].wall_s / usage.wall_s:.1f}x {PEER}")
    for name in (name for name in checkpoints if name in given.rows):
        ratio = found[f"{name}, no video"].cpu_s / found[f"floor, {name}"].cpu_s
        print(f"{name}: {ratio:.2f}x the CPU time of the floor")


if __name__ == "__main__":
    main()
