"""Two runs against each other: which episodes pair up, and the verdict on them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roboeval.analysis import margin as margin_tests
from roboeval.analysis import statistics
from roboeval.analysis.differences import same_environment
from roboeval.analysis.results import Comparison, Difference, Metric, Pair, Verdict
from roboeval.analysis.statistics import (
    ALPHA,
    ANYTIME_TEST,
    Evidence,
    anytime_p_value,
    representatives,
)
from roboeval.errors import listed
from roboeval.store.episode import Episode
from roboeval.store.run import Run
from roboeval.store.score import distinct

_Partners = list[tuple[Episode, Episode]]


class Sides(NamedTuple):
    """The episodes of run a, and those of run b."""

    a: Sequence[Episode]
    b: Sequence[Episode]


class SoleSuccesses(NamedTuple):
    """The seeds on which only run a succeeds, and those on which only run b does."""

    a: list[int]
    b: list[int]


class TaskSeed(NamedTuple):
    """What partners have in common. The task is empty where the runs have only one."""

    task: str
    seed: int | None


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
        """Whether any identical episodes were thinned out."""
        return (len(self.a), len(self.b)) != tuple(map(len, self.with_repeats))

    def values(self, metric: Metric, thinned: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The metric of each episode of a, and of b. Both have shape [episodes]."""
        sides = self.with_repeats
        if thinned:
            sides = _thinned(sides, metric, (len(self.a), len(self.b)), self.paired)
        return _values(sides.a, metric), _values(sides.b, metric)

    def difference(self, metric: Metric) -> float:
        """The mean of b minus the mean of a, over all their episodes."""
        a, b = self.values(metric)
        return float(b.mean() - a.mean())

    def sole_successes(self, with_repeats: bool = False) -> SoleSuccesses:
        """The seeds on which only a succeeds, and those on which only b does."""
        if not self.paired:
            return SoleSuccesses([], [])
        sides = self.with_repeats if with_repeats else Sides(self.a, self.b)
        partners = list(zip(*sides, strict=True))
        return SoleSuccesses(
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
    return Sides([sides.a[at] for at in from_a], [sides.b[at] for at in from_b])


def any_raced(*runs: Run) -> bool:
    """Whether a race decided when any of these runs stopped."""
    return any(run.manifest and run.manifest.raced for run in runs)


def several_tasks(*runs: Run) -> bool:
    """Whether these runs name more than one task between them."""
    return len({task for run in runs for task in run.tasks}) > 1


def seed_of(episode: Episode, by_task: bool) -> TaskSeed:
    """An episode's seed, with its task if `by_task`: a benchmark's tasks use the same seeds."""
    return TaskSeed((episode.task or "") if by_task else "", episode.seed)


def match(a: Run, b: Run) -> Match:
    """Pair episodes with the same seed and start, if that keeps at least half of each run."""
    same_seed = same_seeds(a, b)
    partners = [(x, y) for x, y in same_seed if x.start_hash == y.start_hash]
    notes = _moved_starts(same_seed)
    longest = max(len(a.episodes), len(b.episodes))
    if not partners or (2 * len(partners) < longest and not any_raced(a, b)):
        sides = Sides(a.episodes, b.episodes)
        counts = len(distinct(a.episodes)), len(distinct(b.episodes))
        return Match(*_thinned(sides, "success", counts, False), sides, False, notes)
    if len(partners) < longest:
        notes.append(
            f"the test uses only the {len(partners)} episodes with the same seed and start"
        )
    if not any(x.start_hash for x, _ in partners):
        notes.append("episodes are paired by seed alone, as their starts weren't recorded")
    sides = Sides([x for x, _ in partners], [y for _, y in partners])
    count = _count_distinct(partners)
    return Match(*_thinned(sides, "success", (count, count), True), sides, True, notes)


def same_seeds(a: Run, b: Run) -> _Partners:
    """The (episode of a, episode of b) pairs that share a task and a seed."""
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


def judge(
    runs: Sequence[Run], labels: Sequence[str], margin: float | None = None
) -> tuple[list[Pair], list[str]]:
    """The first run against each of the others, and what limits those verdicts.

    Args:
        margin: in points of success, or in percent of the first run's mean reward.
    """
    tests = [_PairTest(runs[0], later, ALPHA / (len(runs) - 1)) for later in runs[1:]]
    p_values = [test.evidence.p_value for test in tests]
    adjusted = statistics.holm([1.0 if p_value is None else p_value for p_value in p_values])
    pairs, warnings = [], []
    for test, p_adjusted, label in zip(tests, adjusted, labels[1:], strict=True):
        pairs.append(test.outcome(labels[0], label, p_adjusted, margin))
        warnings += [f"{labels[0]} and {label}: {note}." for note in test.match.notes]
    return pairs, warnings


class _MarginAnswer(NamedTuple):
    """Whether b is within the margin, or else what would settle it or why nothing can."""

    within: bool | None = None
    episodes_needed: int | None = None
    withheld: str | None = None


class _PairTest:
    """The test of one pair of runs. `alpha` is the lowest level that Holm's method holds it to."""

    def __init__(self, a: Run, b: Run, alpha: float) -> None:
        self._runs, self._raced, self.match = (a, b), any_raced(a, b), match(a, b)
        self._alpha = alpha
        cut_short = _success_ends_episodes(a) or _success_ends_episodes(b)
        self._reward_metric: Metric = "max_reward" if cut_short else "reward"
        knows_success = a.success_rate is not None and b.success_rate is not None
        self._metric: Metric = "success" if knows_success else self._reward_metric
        self.evidence = self._test(self._metric, alpha)
        self._withheld = self._reason_to_withhold(favoured=b if self.evidence.difference > 0 else a)

    def outcome(self, a: str, b: str, p_adjusted: float, margin: float | None) -> Pair:
        verdict = self._verdict(p_adjusted)
        if self._metric == "success":
            reward = self._test(self._reward_metric, ALPHA)
            only_a, only_b = self.match.sole_successes(with_repeats=True)
        else:
            reward, only_a, only_b = self.evidence, [], []
        answer = _MarginAnswer() if margin is None else self._test_margin(margin / 100)
        return Pair(
            **dict(_difference(self._metric, self.evidence)),
            a=a,
            b=b,
            paired=self.match.paired,
            episodes_compared=(len(self.match.a), len(self.match.b)),
            p_adjusted=None if self.evidence.p_value is None else p_adjusted,
            verdict=verdict,
            withheld=self._withheld,
            episodes_needed=self._episodes_needed() if verdict == "undecided" else None,
            reward=_difference(self._reward_metric, reward),
            only_a_succeeds=only_a,
            only_b_succeeds=only_b,
            within_margin=answer.within,
            margin_episodes_needed=answer.episodes_needed,
            margin_withheld=answer.withheld,
        )

    def _verdict(self, p_adjusted: float) -> Verdict:
        if self._withheld or not p_adjusted < ALPHA:
            return "undecided"
        return "b_better" if self.evidence.difference > 0 else "a_better"

    def _episodes_needed(self) -> int | None:
        if self._withheld or self._raced:
            return None
        needed = self.evidence.episodes_needed(self._alpha)
        return needed and max(needed, 2 * min(len(self.match.a), len(self.match.b)))

    def _test(self, metric: Metric, alpha: float) -> Evidence:
        if self._raced:
            return self._test_at_any_stop(metric)
        paired = self.match.paired

        def test(a: np.ndarray, b: np.ndarray) -> Evidence:
            if metric == "success":
                return (statistics.paired_success if paired else statistics.unpaired_success)(a, b)
            return (statistics.paired_reward if paired else statistics.unpaired_reward)(a, b, alpha)

        whole = test(*self.match.values(metric))
        if not self.match.has_repeats:
            return whole
        return statistics.discounted(whole, test(*self.match.values(metric, thinned=True)))

    def _test_at_any_stop(self, metric: Metric) -> Evidence:
        difference = self.match.difference(metric)
        if metric != "success" or not self.match.paired:
            return statistics.untested(difference)
        p_value = max(
            anytime_p_value(*map(len, self.match.sole_successes(with_repeats)))
            for with_repeats in (False, True)
        )
        return Evidence(ANYTIME_TEST, difference, None, p_value, 0)

    def _test_margin(self, margin: float) -> _MarginAnswer:
        if self._raced:
            return _MarginAnswer(withheld="a race stopped these runs, so run fresh seeds")
        paired = self.match.paired
        if self._metric == "success":
            test = margin_tests.paired_success if paired else margin_tests.unpaired_success
        else:
            test = margin_tests.paired_reward if paired else margin_tests.unpaired_reward
        found = test(*self.match.values(self._metric), margin)
        a, b = self._runs
        if reason := self._reason_to_withhold(favoured=b if found.slack > 0 else a):
            return _MarginAnswer(withheld=reason)
        within = found.within
        if within is not None and self.match.has_repeats:
            thinned = test(*self.match.values(self._metric, thinned=True), margin)
            within = within if thinned.within is within else None
        if within is not None:
            return _MarginAnswer(within)
        needed = found.episodes_needed()
        more_than_now = math.ceil(1.25 * min(len(self.match.a), len(self.match.b)))
        return _MarginAnswer(episodes_needed=needed and max(needed, more_than_now))

    def _reason_to_withhold(self, favoured: Run) -> str | None:
        if any(run.score.unsettled for run in self._runs):
            return (
                "some episodes ended in an error or a timeout, which may not be the policy's fault"
            )
        if any(run.incomplete for run in self._runs):
            return "a run is incomplete, and the episodes that finish first are no fair sample"
        if self._raced and self.evidence.p_value is None:
            return "a race stopped these runs, and only paired successes can be tested after that"
        knows_success = {run.success_rate is not None for run in self._runs}
        if len(knows_success) > 1 and same_environment(*self._runs):
            return "only one of these runs of the same task knows success, and reward can mislead"
        if self._metric != "success" and favoured.score.not_ok:
            return (
                "the run that reward favours has episodes that were cut short, which spares them "
                "costs"
            )
        return None


def _success_ends_episodes(run: Run) -> bool:
    """Then a policy that succeeds sooner collects less reward."""
    if run.manifest is None:
        # LeRobot's environments end at success, and its files don't give an episode's length.
        return any(each.success and each.num_steps is None for each in run.episodes)
    config, tasks = run.manifest.config, run.manifest.tasks

    def ended_early(episode: Episode) -> bool:
        limit = config["max_steps"] or tasks[str(episode.task)].max_steps
        return bool((episode.num_steps or limit) < limit)

    return config["stop_on_success"] or any(
        each.success_at_end and ended_early(each) for each in run.episodes
    )


def _difference(metric: Metric, found: Evidence) -> Difference:
    return Difference(
        metric=metric,
        test=found.test,
        difference=found.difference,
        difference_ci95=found.interval,
        p_value=found.p_value,
    )


def gate_warnings(comparison: Comparison) -> Iterator[str]:
    """A warning for each later run that would have passed the gate however badly it had done."""
    for pair in comparison.pairs:
        if pair.verdict != "undecided":
            continue
        lowest = _lowest_p_value(pair, comparison.runs[0].success_rate or 0)
        if pair.withheld or lowest * len(comparison.pairs) >= statistics.ALPHA:
            why = "without a verdict" if pair.withheld else "with so few episodes to lose"
            yield (
                f"--fail-on-regression can't fail {pair.b} {why}, however badly it does. Run more "
                "episodes, or use --margin POINTS, which passes only a run that is shown to be "
                "nearly as good."
            )


def _lowest_p_value(pair: Pair, first_rate: float) -> float:
    """If b had lost every episode that it could."""
    a, b = pair.episodes_compared
    if pair.metric != "success":
        if min(a, b) < 2:
            return 1.0
        return 2 / (1 << a if pair.paired else math.comb(a + b, a))
    first, later = np.arange(a) < round(first_rate * a), np.zeros(b, bool)
    if pair.test == ANYTIME_TEST:
        return anytime_p_value(int(first.sum()), 0)
    test = statistics.paired_success if pair.paired else statistics.unpaired_success
    return test(first, later).p_value or 0.0
