"""A comparison in words and cells, ready for any format."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from roboeval.analysis.pairs import listed
from roboeval.analysis.results import Comparison, Difference, Pair, RunResult
from roboeval.store.score import describe_rule
from roboeval.store.timing import PHASES

STEP_GROUPS = {"all_steps_ms": "All steps", "model_forward_steps_ms": "Forward steps"}
_ABSENT = "-"


class Table(NamedTuple):
    title: str
    rows: list[list[str]]
    """A name, then a cell for each run."""


def tables(comparison: Comparison) -> list[Table]:
    runs = comparison.runs
    changes = [[key, *map(_setting, values)] for key, values in comparison.differences.items()]
    found = [
        Table("Results", _result_rows(runs)),
        *(
            Table(f"{title}, mean ms", _timing_rows(runs, key))
            for key, title in STEP_GROUPS.items()
        ),
        Table("Also different", changes),
    ]
    return [table for table in found if table.rows]


def _result_rows(runs: list[RunResult]) -> list[list[str]]:
    def row(name: str, value: Callable[[RunResult], float | None], share: bool) -> list[str]:
        first, cells = value(runs[0]), []
        for at, number in enumerate(map(value, runs)):
            text = _ABSENT if number is None else f"{number:.1%}" if share else f"{number:.5g}"
            if at and number is not None and first is not None:
                text += f" ({_signed(number - first, share)})"
            cells.append(text)
        return [name, *cells]

    def text_row(name: str, text: Callable[[RunResult], object]) -> list[str]:
        return [name, *(str(text(run) or _ABSENT) for run in runs)]

    rows = [
        text_row("episodes", lambda run: run.episodes),
        text_row("successes", lambda run: run.successes is not None and str(run.successes)),
        row("success rate", lambda run: run.success_rate, share=True),
        text_row(
            "95% interval", lambda r: r.success_ci95 and "{:.1%} to {:.1%}".format(*r.success_ci95)
        ),
        text_row("success rule", lambda run: run.success_rule and describe_rule(run.success_rule)),
        text_row("not ok", lambda run: run.episodes - run.statuses.get("ok", 0)),
        row("reward", lambda run: run.avg_reward, share=False),
        row("max reward", lambda run: run.avg_max_reward, share=False),
    ]
    for stage in runs[0].stages:
        rows.append(row(f"reached stage {stage}", lambda r, s=stage: r.stages[s], share=True))  # type: ignore[misc]
    rows += [
        row("jerk", lambda run: run.jerk, share=False),
        row("jump between chunks", lambda run: run.boundary_jump, share=False),
        row("jump within chunks", lambda run: run.inner_jump, share=False),
    ]
    if any(run.starved_steps for run in runs):
        rows.append(row("starved steps", lambda run: run.starved_steps, share=False))
    return [each for each in rows if set(each[1:]) != {_ABSENT}]


def mean_ms(run: RunResult, group: str, phase: str) -> float | None:
    return getattr(getattr(run.timing, group), phase).mean if run.timing else None


def _timing_rows(runs: list[RunResult], group: str) -> list[list[str]]:
    rows = []
    for phase in PHASES if any(run.timing for run in runs) else ():
        first, cells = mean_ms(runs[0], group, phase), []
        for at, run in enumerate(runs):
            mean = mean_ms(run, group, phase)
            text = _ABSENT if mean is None else f"{mean:.3f}"
            if at and mean is not None and first and run.timing_method == runs[0].timing_method:
                text += f" ({mean / first - 1:+.0%})"
            cells.append(text)
        rows.append([phase, *cells])
    return rows


def _setting(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if isinstance(value, list) and len(text) > 44:
        return f"{len(value)} values (#{hashlib.sha256(text.encode()).hexdigest()[:6]})"
    is_hash = len(text) >= 40 and set(text[:40]) <= set("0123456789abcdef")
    return text[:12] + "-dirty" * text.endswith("-dirty") if is_hash else text


def _signed(change: float, share: bool) -> str:
    return f"{100 * change:+.1f}" if share else f"{change:+.4g}"


class Verdict(NamedTuple):
    kind: str
    headline: str
    details: list[str]


def verdicts(comparison: Comparison) -> list[Verdict]:
    return [_verdict(pair, adjusted=len(comparison.pairs) > 1) for pair in comparison.pairs]


def _verdict(pair: Pair, adjusted: bool) -> Verdict:
    headline = {
        "b_better": f"{pair.b} is better than {pair.a}",
        "a_better": f"{pair.b} is worse than {pair.a}",
        "undecided": f"{pair.b} against {pair.a} is undecided",
    }[pair.verdict]
    a, b = pair.episodes_compared
    basis = f"{a} paired episodes" if pair.paired else f"{a} and {b} episodes, unpaired"
    holm = f", {pair.p_adjusted:.2g} after Holm's correction" if adjusted and pair.p_value else ""
    details = [f"{_evidence(pair)}{holm}; {basis}"]
    if pair.reward.metric != pair.metric:
        details.append(_evidence(pair.reward))
    if pair.withheld:
        details.append(f"no verdict: {pair.withheld}")
    elif pair.episodes_needed:
        details.append(
            f"about {pair.episodes_needed} episodes each would show a difference of this size"
        )
    elif pair.verdict == "undecided" and pair.difference_ci95:
        details.append("no difference was seen; the interval says how large one could still be")
    for label, seeds in ((pair.a, pair.only_a_succeeds), (pair.b, pair.only_b_succeeds)):
        if seeds:
            details.append(f"only {label} succeeds on seed{'s' * (len(seeds) > 1)} {listed(seeds)}")
    return Verdict(pair.verdict, headline, details)


def _evidence(found: Difference) -> str:
    share = found.metric == "success"
    text = f"{found.metric.replace('_', ' ')} {_signed(found.difference, share)}{' points' * share}"
    if found.difference_ci95:
        low, high = (_signed(bound, share) for bound in found.difference_ci95)
        text += f" (95% interval {low} to {high})"
    return text if found.test == "none" else f"{text}, {found.test} p = {found.p_value:.2g}"
