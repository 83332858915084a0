"""The verdict between two runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from roboeval.analysis import statistics
from roboeval.analysis.matching import any_raced, match
from roboeval.analysis.results import Difference, Metric, Pair, Verdict
from roboeval.analysis.sequential import anytime_p_value
from roboeval.analysis.statistics import ALPHA, Evidence
from roboeval.store.run import Run


def judge(runs: Sequence[Run], labels: Sequence[str]) -> tuple[list[Pair], list[str]]:
    """The first run against each of the others, and what limits those verdicts."""
    contests = [_Contest(runs[0], later) for later in runs[1:]]
    p_values = [contest.evidence.p_value for contest in contests]
    adjusted = statistics.holm([1.0 if p_value is None else p_value for p_value in p_values])
    pairs, warnings = [], []
    for contest, p_adjusted, label in zip(contests, adjusted, labels[1:], strict=True):
        pairs.append(contest.outcome(labels[0], label, p_adjusted, ALPHA / len(contests)))
        warnings += [f"{labels[0]} and {label}: {note}." for note in contest.match.notes]
    return pairs, warnings


class _Contest:
    """The evidence about one pair, before it is corrected for the number of pairs."""

    def __init__(self, a: Run, b: Run) -> None:
        self._runs, self._raced, self.match = (a, b), any_raced(a, b), match(a, b)
        cut_short = _success_ends_episodes(a) or _success_ends_episodes(b)
        self._reward_metric: Metric = "max_reward" if cut_short else "reward"
        knows_success = a.success_rate is not None and b.success_rate is not None
        self._metric: Metric = "success" if knows_success else self._reward_metric
        self.evidence = self._test(self._metric)
        self._withheld = self._reason_to_withhold()
        if self.match.has_repeats:
            difference = self.match.difference(self._metric)
            self.evidence = dataclasses.replace(self.evidence, difference=difference, interval=None)

    def outcome(self, a: str, b: str, p_adjusted: float, alpha: float) -> Pair:
        verdict, by_success = self._verdict(p_adjusted), self._metric == "success"
        reward = self._test(self._reward_metric) if by_success else self.evidence
        only_a, only_b = self.match.sole_successes() if by_success else ([], [])
        return Pair(
            **dict(_difference(self._metric, self.evidence)),
            a=a,
            b=b,
            paired=self.match.paired,
            episodes_compared=(len(self.match.a), len(self.match.b)),
            p_adjusted=None if self.evidence.p_value is None else p_adjusted,
            verdict=verdict,
            withheld=self._withheld,
            episodes_needed=self._episodes_needed(alpha) if verdict == "undecided" else None,
            reward=_difference(self._reward_metric, reward),
            only_a_succeeds=only_a,
            only_b_succeeds=only_b,
        )

    def _verdict(self, p_adjusted: float) -> Verdict:
        if self._withheld or not p_adjusted < ALPHA:
            return "undecided"
        return "b_better" if self.evidence.difference > 0 else "a_better"

    def _episodes_needed(self, alpha: float) -> int | None:
        needed = None if self._withheld or self._raced else self.evidence.episodes_needed(alpha)
        return needed and max(needed, 2 * min(len(self.match.a), len(self.match.b)))

    def _test(self, metric: Metric) -> Evidence:
        if self._raced:
            return self._test_at_any_stop(metric)
        a, b = (
            np.array([getattr(episode, metric) or 0 for episode in side], float)
            for side in (self.match.a, self.match.b)
        )
        if metric == "success":
            test = statistics.paired_success if self.match.paired else statistics.unpaired_success
            return test(a.astype(bool), b.astype(bool))
        test = statistics.paired_reward if self.match.paired else statistics.unpaired_reward
        return test(a, b)

    def _test_at_any_stop(self, metric: Metric) -> Evidence:
        difference = self.match.difference(metric)
        if metric != "success" or not self.match.paired:
            return statistics.untested(difference)
        only_a, only_b = self.match.sole_successes()
        p_value = anytime_p_value(len(only_a), len(only_b))
        return Evidence("anytime-valid", difference, None, p_value, 0)

    def _reason_to_withhold(self) -> str | None:
        found, matched = self.evidence, self.match
        if matched.has_repeats and found.difference * matched.difference(self._metric) < 0:
            return "episodes repeat, and the distinct ones point the other way"
        if any(run.score.unsettled for run in self._runs):
            return (
                "some episodes ended in an error or a timeout, which may not be the policy's fault"
            )
        if self._raced and found.p_value is None:
            return "a race stopped these runs, and only paired successes can be tested after that"
        ahead = self._runs[1] if found.difference > 0 else self._runs[0]
        if self._metric != "success" and ahead.score.not_ok:
            return (
                "the run with more reward has episodes that were cut short, which spares them costs"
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
