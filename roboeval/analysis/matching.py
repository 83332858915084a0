"""Which episodes of two runs are compared, and whether they pair up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roboeval.analysis.results import Metric
from roboeval.analysis.statistics import representatives
from roboeval.errors import listed
from roboeval.store.episode import Episode
from roboeval.store.run import Run
from roboeval.store.score import distinct

Sides = tuple[Sequence[Episode], Sequence[Episode]]
_Partners = list[tuple[Episode, Episode]]


@dataclass(frozen=True)
class Match:
    """The episodes of two runs that are compared: partners in order, if `paired`.

    Identical episodes weigh in the rates, but are no further evidence. Keeping one of each would
    bias a test wherever copies go with the outcome, as when only a policy's failures vary. So the
    sample is thinned to as many episodes as are distinct, in a way that keeps its rates.
    """

    a: Sequence[Episode]
    b: Sequence[Episode]
    """Thinned so as to keep the success rates."""
    with_repeats: Sides
    paired: bool
    notes: list[str]

    @property
    def has_repeats(self) -> bool:
        return (len(self.a), len(self.b)) != tuple(map(len, self.with_repeats))

    def values(self, metric: Metric, thinned: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The metric of each episode of a, and of b."""
        sides = self.with_repeats
        if thinned:
            sides = _thinned(sides, metric, (len(self.a), len(self.b)), self.paired)
        return _values(sides[0], metric), _values(sides[1], metric)

    def difference(self, metric: Metric) -> float:
        a, b = self.values(metric)
        return float(b.mean() - a.mean())

    def sole_successes(self, with_repeats: bool = False) -> tuple[list[int], list[int]]:
        """The seeds on which only a succeeds, and those on which only b does."""
        if not self.paired:
            return [], []
        sides = self.with_repeats if with_repeats else (self.a, self.b)
        partners = list(zip(*sides, strict=True))
        return (
            [a.seed or 0 for a, b in partners if a.success and not b.success],
            [b.seed or 0 for a, b in partners if b.success and not a.success],
        )


def _values(episodes: Sequence[Episode], metric: Metric) -> np.ndarray:
    kind = bool if metric == "success" else float
    return np.array([getattr(episode, metric) or 0 for episode in episodes], kind)


def _thinned(sides: Sides, metric: Metric, counts: tuple[int, int], paired: bool) -> Sides:
    a, b = (_values(side, metric).astype(float) for side in sides)
    if paired:
        ranks = np.argsort(np.lexsort((a, b - a)))
        from_a = from_b = representatives(ranks, counts[0])
    else:
        from_a, from_b = representatives(a, counts[0]), representatives(b, counts[1])
    return [sides[0][at] for at in from_a], [sides[1][at] for at in from_b]


def any_raced(*runs: Run) -> bool:
    return any(run.manifest and run.manifest.raced for run in runs)


def several_tasks(*runs: Run) -> bool:
    return len({task for run in runs for task in run.tasks}) > 1


def seed_of(episode: Episode, by_task: bool) -> tuple[str, int | None]:
    """With its task if `by_task`, since the tasks of a benchmark use the same seeds."""
    return getattr(episode, "task", "") if by_task else "", episode.seed


def match(a: Run, b: Run) -> Match:
    """Pair episodes with the same seed and start, if that keeps at least half of each run."""
    same_seed = same_seeds(a, b)
    partners = [(x, y) for x, y in same_seed if x.start_hash == y.start_hash]
    notes = _moved_starts(same_seed)
    longest = max(len(a.episodes), len(b.episodes))
    if not partners or (2 * len(partners) < longest and not any_raced(a, b)):
        sides: Sides = a.episodes, b.episodes
        counts = len(distinct(a.episodes)), len(distinct(b.episodes))
        return Match(*_thinned(sides, "success", counts, False), sides, False, notes)
    if len(partners) < longest:
        notes.append(
            f"the test uses only the {len(partners)} episodes with the same seed and start"
        )
    if not any(x.start_hash for x, _ in partners):
        notes.append("episodes are paired by seed alone, as their starts weren't recorded")
    sides, count = ([x for x, _ in partners], [y for _, y in partners]), _count_distinct(partners)
    return Match(*_thinned(sides, "success", (count, count), True), sides, True, notes)


def same_seeds(a: Run, b: Run) -> _Partners:
    by_task = several_tasks(a, b)
    others = {seed_of(each, by_task): each for each in b.episodes if each.seed is not None}
    return [(each, others[key]) for each in a.episodes if (key := seed_of(each, by_task)) in others]


def _moved_starts(same_seed: _Partners) -> list[str]:
    recorded = [(x, y) for x, y in same_seed if x.start_hash and y.start_hash]
    if seeds := [x.seed for x, y in recorded if x.start_hash != y.start_hash]:
        return [f"the start states differ on {len(seeds)} shared seeds ({listed(seeds)})"]
    return []


def _count_distinct(partners: _Partners) -> int:
    return len(
        {(x.trajectory_hash or at, y.trajectory_hash or at) for at, (x, y) in enumerate(partners)}
    )
