"""Which episodes of two runs are compared, and whether they pair up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roboeval.analysis.results import Metric
from roboeval.messages import listed
from roboeval.store.episode import Episode
from roboeval.store.run import Run
from roboeval.store.score import distinct

Sides = tuple[Sequence[Episode], Sequence[Episode]]
_Partners = list[tuple[Episode, Episode]]


@dataclass(frozen=True)
class Match:
    """The distinct episodes of two runs: partners in order, if `paired`."""

    a: Sequence[Episode]
    b: Sequence[Episode]
    with_repeats: Sides
    """Identical episodes are no further evidence, but they do weigh in the rates."""
    paired: bool
    notes: list[str]

    @property
    def has_repeats(self) -> bool:
        return (len(self.a), len(self.b)) != tuple(map(len, self.with_repeats))

    def difference(self, metric: Metric) -> float:
        a, b = (np.mean([getattr(e, metric) or 0 for e in side]) for side in self.with_repeats)
        return float(b - a)

    def sole_successes(self) -> tuple[list[int], list[int]]:
        """The seeds on which only a succeeds, and those on which only b does."""
        partners = list(zip(self.a, self.b, strict=True)) if self.paired else []
        return (
            [a.seed or 0 for a, b in partners if a.success and not b.success],
            [b.seed or 0 for a, b in partners if b.success and not a.success],
        )


def any_raced(*runs: Run) -> bool:
    return any(run.manifest and run.manifest.raced for run in runs)


def seed_of(episode: Episode) -> tuple[str, int | None]:
    """With its task, since the tasks of a benchmark use the same seeds."""
    return getattr(episode, "task", ""), episode.seed


def match(a: Run, b: Run) -> Match:
    """Pair episodes with the same seed and start, if that keeps at least half of each run."""
    same_seed = _same_seed(a, b)
    partners = [(x, y) for x, y in same_seed if x.start_hash == y.start_hash]
    notes = _moved_starts(same_seed)
    longest = max(len(a.episodes), len(b.episodes))
    if not partners or (2 * len(partners) < longest and not any_raced(a, b)):
        everything = a.episodes, b.episodes
        return Match(distinct(a.episodes), distinct(b.episodes), everything, False, notes)
    if len(partners) < longest:
        notes.append(
            f"the test uses only the {len(partners)} episodes with the same seed and start"
        )
    if not any(x.start_hash for x, _ in partners):
        notes.append("episodes are paired by seed alone, as their starts weren't recorded")
    return Match(*_sides(_distinct(partners)), _sides(partners), paired=True, notes=notes)


def _same_seed(a: Run, b: Run) -> _Partners:
    others = {seed_of(episode): episode for episode in b.episodes if episode.seed is not None}
    return [(each, others[seed_of(each)]) for each in a.episodes if seed_of(each) in others]


def _moved_starts(same_seed: _Partners) -> list[str]:
    recorded = [(x, y) for x, y in same_seed if x.start_hash and y.start_hash]
    if seeds := [x.seed for x, y in recorded if x.start_hash != y.start_hash]:
        return [f"the start states differ on {len(seeds)} shared seeds ({listed(seeds)})"]
    return []


def _distinct(partners: _Partners) -> _Partners:
    firsts: dict[object, tuple[Episode, Episode]] = {}
    for position, (x, y) in enumerate(partners):
        firsts.setdefault((x.trajectory_hash or position, y.trajectory_hash), (x, y))
    return list(firsts.values())


def _sides(partners: _Partners) -> Sides:
    return [x for x, _ in partners], [y for _, y in partners]
