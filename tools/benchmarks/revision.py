"""This checkout against an earlier commit: `python -m tools.benchmarks.revision COMMIT`.

It times the same commands on both, in turn, and checks that they give the same episodes.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from tabulate import tabulate

from tools.benchmarks.measure import ROLLOUT, ROOT, interleaved

README = ("--ckpt=step83124", "--episodes=5", "--camera=front")
NO_VIDEO = ("--ckpt=demo:step83124", "--episodes=40", "--no-video")


def episode_hashes(command: list[str]) -> list[str]:
    """For each episode, the hash of its start, its actions and its rewards."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        records = sorted(Path(folder).glob("run/ep*/episode.json"))
        return [json.loads(record.read_text())["trajectory_hash"] for record in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--hopper", type=Path, help="An ONNX policy for Hopper-v5.")
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    jobs = {"the README's command": README, "the demo, 40 episodes, no video": NO_VIDEO}
    if given.hopper:
        policy = f"--ckpt={given.hopper.absolute()}"
        jobs["Hopper, 60 episodes"] = (policy, "--env=Hopper-v5", "--episodes=60", "--no-video")
    with tempfile.TemporaryDirectory() as earlier:
        source = subprocess.check_output(["git", "archive", given.commit, "roboeval"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=source, check=True)
        rows = []
        for title, flags in jobs.items():
            trees = {"before": earlier, "now": ROOT}
            commands = {k: ["env", f"PYTHONPATH={v}", *ROLLOUT, *flags] for k, v in trees.items()}
            then, today = map(episode_hashes, commands.values())
            before, now = (each.whole_s for each in interleaved(commands, given.repeats).values())
            rows.append([title, before, now, now / before, bool(then) and then == today])
    headers = ["", "before s", "now s", "ratio", "same episodes"]
    print(tabulate(rows, headers, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
