"""A comparison as a terminal's text, Markdown and CSV. Users' text stays text in each."""

from __future__ import annotations

import csv
import hashlib
import io
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tabulate import SEPARATING_LINE, tabulate

from roboeval.analysis.results import Comparison, Difference, Pair, RunResult
from roboeval.errors import listed, percent_range, printable
from roboeval.store.score import describe_rule
from roboeval.store.summary import PHASES

STEP_GROUPS = {"all_steps_ms": "All steps", "model_forward_steps_ms": "Forward steps"}
_ABSENT = "-"


class Table(NamedTuple):
    """One titled table of a comparison, with its cells as text."""

    title: str
    rows: list[list[str]]
    """A name, then a cell for each run."""


def tables(comparison: Comparison) -> list[Table]:
    """The tables of results, timings and other differences, leaving out any that is empty."""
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
    def column(key: str) -> list[Any]:
        return [getattr(run, key) for run in runs]

    rows = {
        "episodes": _texts(column("episodes")),
        "successes": _texts(column("successes")),
        "success rate": _with_changes(column("success_rate"), share=True),
        "95% interval": _texts(column("success_ci95"), percent_range),
        "success rule": _texts(column("success_rule"), describe_rule),
        "not ok": _texts([count or None for count in column("not_ok")]),
        "reward": _with_changes(column("avg_reward")),
        "max reward": _with_changes(column("avg_max_reward")),
    }
    for stage in runs[0].stages:
        shares = [run.stages[stage] for run in runs]
        rows[f"reached stage {stage}"] = _with_changes(shares, share=True)
    rows["jerk"] = _with_changes(column("jerk"))
    rows["jump between chunks"] = _with_changes(column("boundary_jump"))
    rows["jump within chunks"] = _with_changes(column("inner_jump"))
    if any(column("starved_steps")):
        rows["starved steps"] = _with_changes(column("starved_steps"))
    return [[name, *cells] for name, cells in rows.items() if set(cells) != {_ABSENT}]


def _texts(values: Sequence[Any], as_text: Callable[[Any], str] = str) -> list[str]:
    return [_ABSENT if value is None else as_text(value) for value in values]


def _with_changes(values: Sequence[float | None], share: bool = False) -> list[str]:
    """Each number, and after the first its change from that."""
    cells = _texts(values, "{:.1%}".format if share else "{:.5g}".format)
    for at, value in enumerate(values[1:], start=1):
        if value is not None and values[0] is not None:
            cells[at] += f" ({_signed(value - values[0], share)})"
    return cells


def mean_ms(run: RunResult, group: str, phase: str) -> float | None:
    """The mean time of one phase over one of `STEP_GROUPS`. None if the run has no timing."""
    return getattr(getattr(run.timing, group), phase).mean if run.timing else None


def _timing_rows(runs: list[RunResult], group: str) -> list[list[str]]:
    if not any(run.timing for run in runs):
        return []
    rows = []
    for phase in PHASES:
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
    return re.sub(r"^([0-9a-f]{12})[0-9a-f]{28,}", r"\1", text)  # A hash, or a commit.


def _signed(change: float, share: bool) -> str:
    return f"{100 * change:+.1f}" if share else f"{change:+.4g}"


class Statement(NamedTuple):
    """A verdict in words. `kind` is the pair's `verdict`."""

    kind: str
    headline: str
    details: list[str]


def verdicts(comparison: Comparison) -> list[Statement]:
    """A statement for each later run against the first."""
    first, *later = comparison.runs
    return [
        _verdict(
            pair,
            comparison.margin,
            adjusted=len(later) > 1,
            cut_short=bool(first.not_ok or run.not_ok),
        )
        for pair, run in zip(comparison.pairs, later, strict=True)
    ]


def _verdict(pair: Pair, margin: float | None, adjusted: bool, cut_short: bool) -> Statement:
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
        no_test = "rewards aren't comparable, as some episodes were cut short"
        details.append(no_test if cut_short else _evidence(pair.reward))
    if pair.withheld:
        details.append(f"no verdict: {pair.withheld}")
    elif pair.episodes_needed:
        details.append(
            f"about {pair.episodes_needed} episodes each would show a difference of this size"
        )
    elif pair.verdict == "undecided" and pair.difference_ci95:
        details.append(
            f"no difference in {pair.metric.replace('_', ' ')} was seen; "
            "its interval says how large one could still be"
        )
    for label, seeds in ((pair.a, pair.only_a_succeeds), (pair.b, pair.only_b_succeeds)):
        if seeds:
            noun = "seeds" if len(seeds) > 1 else "seed"
            details.append(f"only {label} succeeds on {noun} {listed(seeds)}")
    if margin is not None:
        details.append(margin_sentence(pair, margin))
    return Statement(pair.verdict, headline, details)


def margin_sentence(pair: Pair, margin: float) -> str:
    """The answer to "is b at most `margin` worse than a?"."""
    if pair.metric == "success":
        size = f"{margin:g} {'point' if margin == 1 else 'points'}"
    else:
        size = f"{margin:g}% of mean {pair.metric.replace('_', ' ')}"
    if pair.within_margin:
        answer = f"yes, {pair.b} is shown to be at most that much worse than {pair.a}"
    elif pair.within_margin is False:
        answer = f"no, {pair.b} is shown to be more than that much worse than {pair.a}"
    elif pair.margin_withheld:
        answer = f"inconclusive, as {pair.margin_withheld}"
    elif pair.margin_episodes_needed:
        answer = f"inconclusive; about {pair.margin_episodes_needed} episodes each would settle it"
    else:
        answer = "inconclusive; the difference seen lies on the margin itself"
    return f"within the margin of {size}: {answer}"


def _evidence(found: Difference) -> str:
    share = found.metric == "success"
    unit = " points" if share else ""
    text = f"{found.metric.replace('_', ' ')} {_signed(found.difference, share)}{unit}"
    if found.difference_ci95:
        low, high = (_signed(bound, share) for bound in found.difference_ci95)
        text += f" (95% interval {low} to {high})"
    return text if found.test == "none" else f"{text}, {found.test} p = {found.p_value:.2g}"


def as_text(comparison: Comparison) -> str:
    """The tables and verdicts for a terminal."""
    labels = [printable(run.label) for run in comparison.runs]
    rows: list[Any] = []
    changes = ""
    for table in tables(comparison):
        cells = [[printable(cell) for cell in row] for row in table.rows]
        if table.title == "Also different":  # Its long values would stretch the other tables.
            changes = "\n\n" + tabulate(cells, [table.title, *labels], disable_numparse=True)
        else:
            rows += [SEPARATING_LINE, [table.title], *cells] if rows else cells
    lines = [tabulate(rows, ["", *labels], disable_numparse=True) + changes]
    for verdict in verdicts(comparison):
        lines += ["", printable(verdict.headline), *(f"  {printable(d)}" for d in verdict.details)]
    return "\n".join(lines)


def as_markdown(comparison: Comparison) -> str:
    """The verdicts, tables and warnings as Markdown."""
    blocks = [
        "\n".join(
            [f"**{_markdown(each.headline)}**\n", *(f"- {_markdown(d)}" for d in each.details)]
        )
        for each in verdicts(comparison)
    ]
    for table in tables(comparison):
        header = [table.title, *(_markdown(run.label) for run in comparison.runs)]
        rows = [[_markdown(cell) for cell in row] for row in table.rows]
        blocks.append(tabulate(rows, header, "pipe", disable_numparse=True))
    blocks += [f"> {_markdown(warning)}" for warning in comparison.warnings]
    return "\n\n".join(blocks)


def _markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, and names are easier to read without the slash.
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def as_csv(comparison: Comparison) -> str:
    """CSV with a row of plain numbers for each run. Its verdict is against the first."""
    rows = []
    for run, pair in zip(comparison.runs, [None, *comparison.pairs], strict=True):
        row = run.model_dump(exclude={"success_ci95", "statuses", "stages", "timing", "incomplete"})
        row["success_ci95_low"], row["success_ci95_high"] = run.success_ci95 or (None, None)
        row |= {f"reached_stage_{stage}": share for stage, share in run.stages.items()}
        row |= {f"{g}.{phase}": mean_ms(run, g, phase) for g in STEP_GROUPS for phase in PHASES}
        for key in ("metric", "paired", "difference", "p_value", "p_adjusted", "verdict"):
            row[key] = getattr(pair, key, None)
        interval = pair and pair.difference_ci95
        row["difference_ci95_low"], row["difference_ci95_high"] = interval or (None, None)
        row["incomplete"] = run.incomplete
        if comparison.margin is not None:
            row["margin"] = pair and comparison.margin
            for key in ("within_margin", "margin_episodes_needed"):
                row[key] = getattr(pair, key, None)
        rows.append({key: _inert(value) for key, value in row.items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().removesuffix("\n")


def _inert(value: object) -> object:
    """A spreadsheet runs text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
