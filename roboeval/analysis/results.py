"""What a comparison finds. `compare --json` prints exactly this."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from roboeval.store.files import Record
from roboeval.store.score import Score
from roboeval.store.summary import TimingSummary

Metric = Literal["success", "reward", "max_reward"]
Verdict = Literal["a_better", "b_better", "undecided"]


class _Origin(Record):
    """Which run a result is of. It is a base class so that these keys come first."""

    label: str
    path: str
    step: int | None


class PartScore(Score):
    """The score of one task, or the mean of several."""

    avg_reward: float | None


class RunResult(Score, _Origin):
    """One run's column of a comparison: its score, rewards, smoothness and timing."""

    success_rule: str | None
    avg_reward: float | None
    avg_max_reward: float | None
    stages: dict[int, float]
    """Where rewards are stages: the share of episodes whose best step reached each."""
    jerk: float | None
    boundary_jump: float | None
    inner_jump: float | None
    starved_steps: float | None
    """These four are means over episodes."""
    timing: TimingSummary | None
    timing_method: str | None
    incomplete: str | None = None
    """Why its episodes may not be all that were planned."""
    tasks: dict[str, PartScore] = Field(default_factory=dict)
    """Empty unless a run of the comparison names its tasks."""
    groups: dict[str, PartScore] = Field(default_factory=dict)
    suites: dict[str, PartScore] = Field(default_factory=dict)
    """Both count only the tasks that every run has."""
    shared: PartScore | None = None
    """The score on those, where the runs' tasks differ."""


class Difference(Record):
    """The test of one metric: b's mean minus a's, with its interval and p-value."""

    metric: Metric
    test: str
    difference: float
    difference_ci95: tuple[float, float] | None
    p_value: float | None


class TaskPair(Difference):
    """The verdict on a later run, b, against the first, a, in one task."""

    paired: bool
    episodes_compared: tuple[int, int]
    p_adjusted: float | None
    verdict: Verdict
    withheld: str | None
    """Why there can be no verdict, whatever the p-value."""
    only_a_succeeds: list[int]
    only_b_succeeds: list[int]
    """Seeds. For several tasks, each one has its own."""


class _Labels(Record):
    """Which runs a pair is of. It is a base class so that these keys come first."""

    a: str
    b: str


class Pair(TaskPair, _Labels):
    """The verdict on a later run, b, against the first, a, over the tasks that they share."""

    episodes_needed: int | None
    """If undecided: roughly how many of each run and task would show the difference seen."""
    reward: Difference
    """The test of reward, whether or not the verdict rests on it."""
    within_margin: bool | None = None
    """Whether b is at most the margin worse than a. Null if inconclusive, or without a margin."""
    margin_episodes_needed: int | None = None
    """If inconclusive: roughly how many of each would settle it, at the difference seen."""
    margin_withheld: str | None = None
    """Why the margin can't be tested on these runs."""
    shared_tasks: list[str] | None = None
    """Null where no run names its tasks."""
    tasks: dict[str, TaskPair] = Field(default_factory=dict)
    """The verdict on each of those, the worst regressions first."""
    suites: dict[str, TaskPair] = Field(default_factory=dict)
    """The verdict on each suite, where the runs have several."""


class Comparison(Record):
    """The result of `compare`: the runs, the verdicts, and what else differs between them."""

    runs: list[RunResult]
    pairs: list[Pair]
    """The first run against each of the others."""
    differences: dict[str, list[Any]]
    """Each key of config or provenance that isn't the same everywhere, with its value by run."""
    warnings: list[str]
    margin: float | None = None
    """In points of success, or in percent of the first run's mean reward."""

    @property
    def within_margin(self) -> bool:
        """Whether every later run is shown to be within the margin."""
        return all(pair.within_margin for pair in self.pairs)

    @property
    def regressed(self) -> bool:
        """Whether a later run is worse or faultier than the first, or that can't be known."""
        first, *later = (run.not_ok / run.episodes for run in self.runs)
        faultier = any(share > first for share in later)
        unknown = any(run.unsettled or run.incomplete for run in self.runs)
        disjoint = any(pair.shared_tasks == [] for pair in self.pairs)
        # A false "worse" is one tail of 5%, so the whole and the tasks add up to 5% between them.
        verdicts = [each.verdict for pair in self.pairs for each in (pair, *pair.tasks.values())]
        return faultier or unknown or disjoint or "a_better" in verdicts
