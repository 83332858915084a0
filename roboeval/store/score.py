"""The success rate of a set of episodes, and how far it can be trusted."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from statistics import NormalDist, harmonic_mean, mean

from roboeval.errors import listed
from roboeval.store.episode import UNSETTLED, Episode
from roboeval.store.files import Record

_Z95 = NormalDist().inv_cdf(0.975)


class Score(Record):
    """The successes and statuses of a set of episodes."""

    episodes: int
    successes: int | None
    """Null, like the rate, where the environment gives no signal."""
    success_rate: float | None
    """The mean of the tasks' rates."""
    success_ci95: tuple[float, float] | None
    """Wilson's interval. Identical episodes count once toward its width."""
    statuses: dict[str, int]

    @property
    def not_ok(self) -> int:
        """The number of episodes whose status isn't `ok`."""
        return self.episodes - self.statuses.get("ok", 0)

    @property
    def unsettled(self) -> int:
        """The number of episodes that ended in a way that may not be the policy's fault."""
        return sum(self.statuses.get(status, 0) for status in UNSETTLED)

    @property
    def faults(self) -> str:
        """The statuses other than `ok` as text, such as `2 diverged, 1 error`."""
        return ", ".join(f"{n} {status}" for status, n in self.statuses.items() if status != "ok")

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Score:
        """Score episodes. Every one counts in its task's denominator, whatever its status."""
        successes = rate = interval = None
        tasks = list(by_task(episodes).values())
        if tasks and all(any(each.success is not None for each in own) for own in tasks):
            wins = [sum(bool(each.success) for each in own) for own in tasks]
            successes = sum(wins)
            rate = float(mean(Fraction(n, len(own)) for n, own in zip(wins, tasks, strict=True)))
            # As many episodes of one task would give a mean that varies as much.
            independent = len(tasks) * harmonic_mean([len(distinct(own)) for own in tasks])
            if independent > 1 or len(episodes) == 1:
                interval = wilson_interval(rate, independent)
        return cls(
            episodes=len(episodes),
            successes=successes,
            success_rate=rate,
            success_ci95=interval,
            statuses=Counter(episode.status for episode in episodes),
        )


def by_task(episodes: Sequence[Episode]) -> dict[str | None, list[Episode]]:
    """Each task's episodes, in order."""
    tasks: dict[str | None, list[Episode]] = {}
    for episode in episodes:
        tasks.setdefault(episode.task, []).append(episode)
    return tasks


def wilson_interval(rate: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval, (low, high), for a rate seen in `count` independent episodes.

    It is written out because importing scipy.stats would add a second to every rollout.
    """
    pull = _Z95**2 / count
    centre = (rate + pull / 2) / (1 + pull)
    half = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return 0.0 if rate == 0 else centre - half, 1.0 if rate == 1 else centre + half


def distinct(episodes: Sequence[Episode]) -> list[Episode]:
    """The first of each set of identical episodes: the copies are no further evidence."""
    firsts: dict[object, Episode] = {}
    for position, episode in enumerate(episodes):
        firsts.setdefault((episode.task, episode.trajectory_hash or position), episode)
    return list(firsts.values())


def score_warnings(episodes: Sequence[Episode]) -> list[str]:
    """Signs that the score measures something other than the policy."""
    found = []
    starts = [(episode.task, episode.start_hash) for episode in episodes if episode.start_hash]
    if len(set(starts)) < len(starts):
        found.append(
            f"Start states repeat: {len(starts)} seeds gave {len(set(starts))} different. Does "
            "the environment use its seed? Identical episodes count once in the interval."
        )
    tasks = by_task(episodes)
    silent = [name for name, own in tasks.items() if all(each.success is None for each in own)]
    if 0 < len(silent) < len(tasks):
        found.append(f"The suite has no score, as there is no success signal in {listed(silent)}.")
    if solved := sum(bool(episode.success_at_reset) for episode in episodes):
        found.append(f"The goal was already met at reset in {solved} of {len(episodes)} episodes.")
    return found


def describe_rule(rule: str) -> str:
    """A success rule in words."""
    return {"any": "goal met at any step", "final": "goal met at the final step"}.get(rule, rule)
