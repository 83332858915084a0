"""Arrays of outcomes, and runs made from them in memory for tests that need thousands."""

from pathlib import Path

import numpy as np

from roboeval.store.episode import Episode
from roboeval.store.run import Run, RunFiles


def outcomes(successes, count):
    return np.arange(count) < successes


def paired(both, only_a, only_b, neither):
    counts = [both, only_a, only_b, neither]
    return np.repeat([True, True, False, False], counts), np.repeat(
        [True, False, True, False], counts
    )


def run_of(values, metric="success", first_seed=0, copies=None, gap=None):
    """An episode for each value. Those with equal entries in `copies` are identical."""
    episodes = tuple(
        Episode(
            index=index,
            seed=first_seed + index,
            status="ok",
            num_steps=1,
            success=bool(value) if metric == "success" else None,
            reward=0 if metric == "success" else float(value),
            trajectory_hash=None if copies is None else f"#{copies[index]}",
        )
        for index, value in enumerate(values)
    )
    return Run(Path("made"), episodes, files=RunFiles(gap=gap))
