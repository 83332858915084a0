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


def suite_of(tasks, first_seed=0, same_starts=False, gap=None):
    """A task for each list of successes or rewards, named `t0`... unless they come by name."""
    named = tasks if isinstance(tasks, dict) else {f"t{at}": each for at, each in enumerate(tasks)}
    rows = [(name, *each) for name, own in named.items() for each in enumerate(np.asarray(own))]
    episodes = tuple(
        Episode(
            index=index,
            task=name,
            seed=first_seed + at,
            start_hash=f"{first_seed + at}" if same_starts else f"{name} {first_seed + at}",
            status="ok",
            num_steps=1,
            success=bool(value) if value.dtype == bool else None,
            reward=0 if value.dtype == bool else float(value),
        )
        for index, (name, at, value) in enumerate(rows)
    )
    return Run(Path("made"), episodes, files=RunFiles(gap=gap))
