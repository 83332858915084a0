"""Comparing many episodes, and archiving much video: `python -m tools.benchmarks.storage`."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import roboeval
from roboeval.store import layout
from roboeval.store.files import write_record
from roboeval.store.run import conclude
from tools.benchmarks.measure import ROBOEVAL, interleaved, measure

RUNS, EPISODES, VIDEO_GB = 10, 1000, 2


def multiply(seed_run: roboeval.Run, folder: Path, step: int) -> None:
    """A run of 1,000 episodes: copies of a real one's files, with outcomes drawn at random."""
    rng = np.random.default_rng(step)
    for index in range(EPISODES):
        copy = shutil.copytree(seed_run.path / "ep00", folder / layout.episode_name(index))
        outcome = {"success": rng.random() < 0.7, "reward": rng.normal(100, 20)}
        names = {"index": index, "seed": index, "start_hash": str(index), "trajectory_hash": None}
        write_record(copy / layout.EPISODE, seed_run.episodes[0].model_copy(update=outcome | names))
    manifest = seed_run.manifest
    changes = {
        "config": manifest.config | {"episodes": EPISODES},
        "checkpoint": manifest.checkpoint.model_copy(update={"label": f"step{step}", "step": step}),
    }
    conclude(folder, manifest.model_copy(update=changes))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        options = {"episodes": 1, "max_steps": 16, "no_video": True}
        seed_run = roboeval.rollout("demo:step83124", out=root / "seed", **options)
        for step in range(RUNS):
            multiply(seed_run, root / "runs" / str(step), step)
        usage = interleaved({"": [*ROBOEVAL, "compare", root / "runs"]}, repeats=5)[""]
        print(f"compare, {RUNS} runs of {EPISODES}: {usage.whole_s:.1f} s, {usage.peak_mb:.0f} MB")

        with (seed_run.path / "ep00" / layout.video_name("front")).open("wb") as video:
            for _ in range(VIDEO_GB * 100):
                video.write(os.urandom(10**7))
        usage = measure([*ROBOEVAL, "archive", seed_run.path, "-o", root / "a.zip", "--remove"])
        print(f"archive --remove, {VIDEO_GB} GB: {usage.whole_s:.1f} s, {usage.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
