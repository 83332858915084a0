"""This checkout against an earlier commit: `python -m tools.benchmarks.revision COMMIT`.

It runs each command on both at once, pinned to one core, so that a noisy machine slows the two
alike. It compares their CPU times, and checks that they give the same episodes.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from tools.benchmarks.measure import ROLLOUT, ROOT

README = ("--ckpt=step83124", "--episodes=5", "--camera=front")
NO_VIDEO = ("--ckpt=demo:step83124", "--episodes=40", "--no-video")


def side_by_side(trees: Sequence[Path], flags: Sequence[str]) -> tuple[list[float], bool]:
    """Each tree's CPU seconds for one command, and whether all gave the same episodes."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in trees]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        commands = (["env", f"PYTHONPATH={tree}", *ROLLOUT, *flags] for tree in trees)
        started = [
            subprocess.Popen(command, cwd=folder, **quiet)
            for command, folder in zip(commands, folders, strict=True)
        ]
        usages = [os.wait4(process.pid, 0)[2] for process in started]
        first, *others = (episode_hashes(folder) for folder in folders)
    same = bool(first) and all(each == first for each in others)
    return [usage.ru_utime + usage.ru_stime for usage in usages], same


def episode_hashes(folder: Path) -> list[str]:
    """For each episode, the hash of its start, its actions and its rewards."""
    records = sorted(folder.glob("run/ep*/episode.json"))
    return [json.loads(record.read_text())["trajectory_hash"] for record in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--hopper", type=Path, help="An ONNX policy for Hopper-v5.")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    jobs = {"the README's command": README, "the demo, 40 episodes, no video": NO_VIDEO}
    if given.hopper:
        policy = f"--ckpt={given.hopper.absolute()}"
        jobs["Hopper, 60 episodes"] = (policy, "--env=Hopper-v5", "--episodes=60", "--no-video")
    with tempfile.TemporaryDirectory() as earlier:
        source = subprocess.check_output(["git", "archive", given.commit, "roboeval"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=source, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", earlier, ROOT / "roboeval"])
        rows = []
        for title, flags in jobs.items():
            rounds = [side_by_side([Path(earlier), ROOT], flags) for _ in range(given.repeats)]
            before, now = map(statistics.median, zip(*(each for each, _ in rounds), strict=True))
            rows.append([title, before, now, now / before, all(same for _, same in rounds)])
    headers = ["", "before, CPU s", "now, CPU s", "ratio", "same episodes"]
    print(tabulate(rows, headers, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
