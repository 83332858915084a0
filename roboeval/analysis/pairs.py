"""The verdict between two runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roboeval.analysis import statistics
from roboeval.analysis.results import Difference, Metric, Pair
from roboeval.analysis.sequential import anytime_p_value
from roboeval.analysis.statistics import ALPHA, Evidence
from roboeval.store.episode import Episode
from roboeval.store.run import Run
from roboeval.store.score import distinct


@dataclass(frozen=True)
class Match:
    """The episodes of two runs that are compared: partners in order, if `paired`."""

    a: Sequence[Episode]
    b: Sequence[Episode]
    paired: bool
    notes: list[str]
    with_repeats: tuple[Sequence[Episode], Sequence[Episode]]
    """Identical episodes are no further evidence, but they do weigh in the rates."""

    @property
    def has_repeats(self) -> bool:
        return (len(self.a), len(self.b)) != tuple(map(len, self.with_repeats))

    def difference(self, metric: Metric) -> float:
        a, b = (np.mean([getattr(e, metric) or 0 for e in side]) for side in self.with_repeats)
        return float(b - a)

    def only_wins(self) -> tuple[int, int]:
        """On how many pairs only a succeeds, and only b."""
        outcomes = [(bool(x.success), bool(y.success)) for x, y in zip(self.a, self.b, strict=True)]
        return outcomes.count((True, False)), outcomes.count((False, True))


def _raced(*runs: Run) -> bool:
    return any(run.manifest and run.manifest.raced for run in runs)


def seed_of(episode: Episode) -> tuple[str, int | None]:
    return getattr(episode, "task", ""), episode.seed


def match(a: Run, b: Run) -> Match:
    """Pair episodes with the same seed and start, if that keeps at least half of each run."""
    others = {seed_of(episode): episode for episode in b.episodes if episode.seed is not None}
    same_seed = [(each, others[seed_of(each)]) for each in a.episodes if seed_of(each) in others]
    partners = [(x, y) for x, y in same_seed if x.start_hash == y.start_hash]
    notes = []
    moved = [
        x.seed for x, y in same_seed if x.start_hash and y.start_hash not in (None, x.start_hash)
    ]
    if moved:
        notes.append(f"the start states differ on {len(moved)} shared seeds ({listed(moved)})")
    longest = max(len(a.episodes), len(b.episodes))
    if not partners or (2 * len(partners) < longest and not _raced(a, b)):
        return Match(
            distinct(a.episodes), distinct(b.episodes), False, notes, (a.episodes, b.episodes)
        )
    if len(partners) < longest:
        notes.append(
            f"the test uses only the {len(partners)} episodes with the same seed and start"
        )
    if not any(x.start_hash for x, _ in partners):
        notes.append("episodes are paired by seed alone, as their starts weren't recorded")
    unique: dict[object, tuple[Episode, Episode]] = {}
    for position, (x, y) in enumerate(partners):
        unique.setdefault((x.trajectory_hash or position, y.trajectory_hash), (x, y))
    return Match(
        [x for x, _ in unique.values()],
        [y for _, y in unique.values()],
        True,
        notes,
        ([x for x, _ in partners], [y for _, y in partners]),
    )


def listed(seeds: Sequence[int | None], most: int = 12) -> str:
    return ", ".join(map(str, seeds[:most])) + (", ..." if len(seeds) > most else "")


def judge(runs: Sequence[Run], labels: Sequence[str]) -> tuple[list[Pair], list[str]]:
    """The first run against each of the others, and what limits those verdicts."""
    first, later = runs[0], runs[1:]
    matches = [match(first, run) for run in later]
    metrics = [_metrics(first, run) for run in later]
    raced = [_raced(first, run) for run in later]
    evidence = [_evidence(matches[at], metrics[at][0], raced[at]) for at in range(len(later))]
    adjusted = statistics.holm([1.0 if each.p_value is None else each.p_value for each in evidence])
    pairs, warnings = [], []
    for at, (run, label) in enumerate(zip(later, labels[1:], strict=True)):
        found, matched, (metric, reward_metric) = evidence[at], matches[at], metrics[at]
        withheld = _withheld((first, run), metric, found)
        if matched.has_repeats:
            if found.difference * matched.difference(metric) < 0:
                withheld = "episodes repeat, and the distinct ones point the other way"
            found = dataclasses.replace(found, difference=matched.difference(metric), interval=None)
        decided = adjusted[at] < ALPHA and not withheld
        needed = (
            None if decided or withheld or raced[at] else found.episodes_needed(ALPHA / len(later))
        )
        partners = list(zip(matched.a, matched.b, strict=True)) if matched.paired else []
        known = partners if metric == "success" else []
        reward = found if metric == reward_metric else _evidence(matched, reward_metric, raced[at])
        pairs.append(
            Pair(
                **dict(_difference(metric, found)),
                a=labels[0],
                b=label,
                paired=matched.paired,
                episodes_compared=(len(matched.a), len(matched.b)),
                p_adjusted=None if found.p_value is None else adjusted[at],
                verdict=("b_better" if found.difference > 0 else "a_better")
                if decided
                else "undecided",
                withheld=withheld,
                episodes_needed=needed and max(needed, 2 * min(len(matched.a), len(matched.b))),
                reward=_difference(reward_metric, reward),
                only_a_succeeds=[x.seed or 0 for x, y in known if x.success and not y.success],
                only_b_succeeds=[x.seed or 0 for x, y in known if y.success and not x.success],
            )
        )
        warnings += [f"{labels[0]} and {label}: {note}." for note in matched.notes]
    return pairs, warnings


def _metrics(*runs: Run) -> tuple[Metric, Metric]:
    """What the verdict rests on, and which reward is fair."""
    reward: Metric = "max_reward" if any(map(_success_ends_episodes, runs)) else "reward"
    return "success" if all(run.success_rate is not None for run in runs) else reward, reward


def _success_ends_episodes(run: Run) -> bool:
    """Then a policy that succeeds sooner collects less reward."""
    if run.manifest is None:
        # LeRobot's environments end at success, and its files don't give an episode's length.
        return any(each.success and each.num_steps is None for each in run.episodes)
    limit = run.manifest.config["max_steps"]
    return run.manifest.config["stop_on_success"] or any(
        each.success_at_end and (each.num_steps or limit) < limit for each in run.episodes
    )


def _evidence(matched: Match, metric: Metric, raced: bool) -> Evidence:
    if raced:  # Only a test that holds at any stopping time may be used.
        difference = matched.difference(metric)
        if metric == "success" and matched.paired:
            p_value = anytime_p_value(*matched.only_wins())
            return Evidence("anytime-valid", difference, None, p_value, 0)
        return statistics.untested(difference)
    if metric == "success":
        a, b = (np.array([bool(e.success) for e in side]) for side in (matched.a, matched.b))
        return (statistics.paired_success if matched.paired else statistics.unpaired_success)(a, b)
    a, b = (np.array([getattr(e, metric) or 0.0 for e in side]) for side in (matched.a, matched.b))
    return (statistics.paired_reward if matched.paired else statistics.unpaired_reward)(a, b)


def _withheld(runs: tuple[Run, Run], metric: Metric, found: Evidence) -> str | None:
    if any({"error", "timeout"} & run.score.statuses.keys() for run in runs):
        return "some episodes ended in an error or a timeout, which may not be the policy's fault"
    if found.p_value is None and _raced(*runs):
        return "a race stopped these runs, and only paired successes can be tested after that"
    ahead = runs[int(found.difference > 0)]
    if metric != "success" and ahead.score.statuses.keys() != {"ok"}:
        return "the run with more reward has episodes that were cut short, which spares them costs"
    return None


def _difference(metric: Metric, found: Evidence) -> Difference:
    return Difference(
        metric=metric,
        test=found.test,
        difference=found.difference,
        difference_ci95=found.interval,
        p_value=found.p_value,
    )
