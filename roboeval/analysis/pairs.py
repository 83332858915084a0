"""The verdict between two runs, and whether it could have been another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from roboeval.analysis import margin as margin_tests
from roboeval.analysis import statistics
from roboeval.analysis.differences import same_environment
from roboeval.analysis.matching import any_raced, match
from roboeval.analysis.results import Comparison, Difference, Metric, Pair, Verdict
from roboeval.analysis.sequential import ANYTIME_TEST, anytime_p_value
from roboeval.analysis.statistics import ALPHA, Evidence
from roboeval.store.run import Run


def judge(
    runs: Sequence[Run], labels: Sequence[str], margin: float | None = None
) -> tuple[list[Pair], list[str]]:
    """The first run against each of the others, and what limits those verdicts.

    Args:
        margin: in points of success, or in percent of the first run's mean reward.
    """
    contests = [_Contest(runs[0], later, ALPHA / (len(runs) - 1)) for later in runs[1:]]
    p_values = [contest.evidence.p_value for contest in contests]
    adjusted = statistics.holm([1.0 if p_value is None else p_value for p_value in p_values])
    pairs, warnings = [], []
    for contest, p_adjusted, label in zip(contests, adjusted, labels[1:], strict=True):
        pairs.append(contest.outcome(labels[0], label, p_adjusted, margin))
        warnings += [f"{labels[0]} and {label}: {note}." for note in contest.match.notes]
    return pairs, warnings


class _MarginAnswer(NamedTuple):
    within: bool | None = None
    episodes_needed: int | None = None
    withheld: str | None = None


class _Contest:
    """The evidence about one pair. `alpha` is the lowest level that Holm's method holds it to."""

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
    limit = run.manifest.config["max_steps"]
    return run.manifest.config["stop_on_success"] or any(
        each.success_at_end and (each.num_steps or limit) < limit for each in run.episodes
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
    """For each later run that would have passed however badly it had done."""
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
