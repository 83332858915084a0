"""A comparison as a terminal's text, Markdown, CSV and LaTeX. Users' text stays text in each."""

from __future__ import annotations

import csv
import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tabulate import SEPARATING_LINE, tabulate

from roboeval.analysis.leader import leader_statement
from roboeval.analysis.results import (
    Comparison,
    Difference,
    Pair,
    PartScore,
    RunResult,
    Statement,
    TaskPair,
)
from roboeval.errors import counted, listed, percent_range, printable, readable
from roboeval.store.score import describe_rule
from roboeval.store.summary import PHASES

STEP_GROUPS = {"all_steps_ms": "All steps", "model_forward_steps_ms": "Forward steps"}
_ABSENT = "-"
_BY_TASK, _ALSO_DIFFERENT = "By task", "Also different"
_MARKS = {"a_better": "worse", "b_better": "better"}
_LARGEST_DROPS = 3
_SMALL_P = 0.0001


class Table(NamedTuple):
    """One titled table of a comparison, with its cells as text."""

    title: str
    rows: list[list[str]]
    """A name, then a cell for each run."""


class ScoreRow(NamedTuple):
    """The runs' scores on a task or on several, with their verdicts against the first run."""

    kind: str
    """`task`, `group`, `suite`, `shared` or `all`."""
    name: str
    scores: list[PartScore | RunResult | None]
    verdicts: list[TaskPair | None]
    shared_only: bool = False
    """Whether a group or suite may lack tasks, for counting only those that every run has."""

    @property
    def title(self) -> str:
        """Its name in a table."""
        if self.kind not in ("group", "suite"):
            return self.name
        return f"{self.kind} {self.name}" + (" (shared tasks)" if self.shared_only else "")


def score_rows(comparison: Comparison) -> list[ScoreRow]:
    """A row for each task, group and suite, and for the whole. Empty for plain runs."""
    runs, pairs = comparison.runs, comparison.pairs
    if not (names := dict.fromkeys(name for run in runs for name in run.tasks)):
        return []
    rows = [
        ScoreRow(
            "task",
            name,
            [run.tasks.get(name) for run in runs],
            [None, *(pair.tasks.get(name) for pair in pairs)],
        )
        for name in names
    ]
    none: list[TaskPair | None] = [None] * len(runs)
    differ = not _same_tasks(runs)
    for name in runs[0].groups:
        rows.append(ScoreRow("group", name, [run.groups[name] for run in runs], none, differ))
    for name in runs[0].suites:
        verdicts = [None, *(pair.suites.get(name) for pair in pairs)]
        rows.append(ScoreRow("suite", name, [run.suites[name] for run in runs], verdicts, differ))
    if not differ:
        return [*rows, ScoreRow("all", "all tasks", list(runs), [None, *pairs])]
    if runs[0].shared:
        # A pair that shares more tasks than all runs do has its verdict on other scores.
        count = sum(all(name in run.tasks for run in runs) for name in names)
        fitting = (pair if len(pair.shared_tasks or ()) == count else None for pair in pairs)
        shared = f"the {counted(count, 'shared task')}"
        rows.append(ScoreRow("shared", shared, [run.shared for run in runs], [None, *fitting]))
    return [*rows, ScoreRow("all", "each run's own tasks", list(runs), none)]


def _same_tasks(runs: Sequence[RunResult]) -> bool:
    return all(run.tasks.keys() == runs[0].tasks.keys() for run in runs)


def _score_cell(score: PartScore | RunResult | None, verdict: TaskPair | None) -> str:
    if score is None:
        return _ABSENT
    if score.success_rate is None:
        text = f"reward {readable(score.avg_reward or 0)}"
    else:
        text = f"{score.successes}/{score.episodes}  {score.success_rate:.1%}"
        text += f" ({percent_range(score.success_ci95)})" if score.success_ci95 else ""
    return f"{text} {_MARKS[verdict.verdict]}" if verdict and verdict.verdict in _MARKS else text


def tables(comparison: Comparison) -> list[Table]:
    """The tables of tasks, results, failures, timings and differences, less any that is empty."""
    runs = comparison.runs
    changes = [[key, *map(_setting, values)] for key, values in comparison.differences.items()]
    by_task = [
        [row.title, *map(_score_cell, row.scores, row.verdicts)] for row in score_rows(comparison)
    ]
    found = [
        Table(_BY_TASK, by_task),
        Table("Results", _result_rows(runs)),
        Table("Failures", _failure_rows(runs)),
        *(
            Table(f"{title}, mean ms", _timing_rows(runs, key))
            for key, title in STEP_GROUPS.items()
        ),
        Table(_ALSO_DIFFERENT, changes),
    ]
    return [table for table in found if table.rows]


def _result_rows(runs: list[RunResult]) -> list[list[str]]:
    def column(key: str) -> list[Any]:
        return [getattr(run, key) for run in runs]

    def with_changes(values: Sequence[float | None], share: bool = False) -> list[str]:
        """Each number, and after the first its change from that, if it is of the same tasks."""
        cells = _texts(values, "{:.1%}".format if share else readable)
        for at, value in enumerate(values[1:], start=1):
            if value is not None and values[0] is not None and _same_tasks([runs[0], runs[at]]):
                cells[at] += f" ({_signed(value - values[0], share)})"
        return cells

    rows = {
        "episodes": _texts(column("episodes")),
        "successes": _texts(column("successes")),
        "success rate": with_changes(column("success_rate"), share=True),
        "95% interval": _texts(column("success_ci95"), percent_range),
        "success rule": _texts(column("success_rule"), describe_rule),
        "not ok": _texts([count or None for count in column("not_ok")]),
    }
    if any(column("success_ends_episodes")):
        rows["reward (not comparable: success ends episodes)"] = _texts(
            column("avg_reward"), readable
        )
    else:
        # An episode that is cut short is spared its costs, so a change from or to it misleads.
        whole = with_changes([None if run.not_ok else run.avg_reward for run in runs])
        rows["reward"] = [
            f"{readable(run.avg_reward or 0)} (cut short)" if run.not_ok else cell
            for run, cell in zip(runs, whole, strict=True)
        ]
    rows["max reward"] = with_changes(column("avg_max_reward"))
    rows["steps to success"] = with_changes(column("avg_steps_to_success"))
    for stage in runs[0].stages:
        shares = [run.stages[stage] for run in runs]
        rows[f"reached stage {stage}"] = with_changes(shares, share=True)
    rows["jerk"] = with_changes(column("jerk"))
    rows["jump between chunks"] = with_changes(column("boundary_jump"))
    rows["jump within chunks"] = with_changes(column("inner_jump"))
    if any(column("starved_steps")):
        rows["starved steps"] = with_changes(column("starved_steps"))
    return [[name, *cells] for name, cells in rows.items() if set(cells) != {_ABSENT}]


def _failure_rows(runs: list[RunResult]) -> list[list[str]]:
    totals = sum((Counter(run.failures) for run in runs), Counter())
    return [
        [ending, *_texts([run.failures.get(ending) for run in runs])]
        for ending, _ in totals.most_common()
    ]


def _texts(values: Sequence[Any], as_text: Callable[[Any], str] = str) -> list[str]:
    return [_ABSENT if value is None else as_text(value) for value in values]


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
    if isinstance(value, list | dict) and len(text) > 44:
        return f"{len(value)} values (#{hashlib.sha256(text.encode()).hexdigest()[:6]})"
    return re.sub(r"^([0-9a-f]{12})[0-9a-f]{28,}", r"\1", text)  # A hash, or a commit.


def _signed(change: float, share: bool) -> str:
    if share:
        return f"{100 * change:+.1f}"
    return readable(change) if change < 0 else f"+{readable(change)}"


def _p_text(p_value: float | None) -> str:
    return f"{p_value:.2g}" if p_value and p_value >= _SMALL_P else f"< {_SMALL_P}"


def verdicts(comparison: Comparison) -> list[Statement]:
    """A statement for each later run against the first."""
    first, *later = comparison.runs
    return [
        _verdict(
            pair,
            comparison.margin,
            adjusted=len(later) > 1,
            cut_short=bool(first.not_ok or run.not_ok),
            same_tasks=_same_tasks([first, run]),
        )
        for pair, run in zip(comparison.pairs, later, strict=True)
    ]


def _verdict(
    pair: Pair, margin: float | None, adjusted: bool, cut_short: bool, same_tasks: bool
) -> Statement:
    headline = {
        "b_better": f"{pair.b} is better than {pair.a}",
        "a_better": f"{pair.b} is worse than {pair.a}",
        "undecided": f"{pair.b} against {pair.a} is undecided",
    }[pair.verdict]
    if pair.shared_tasks == []:
        return Statement(pair.verdict, headline, [f"no verdict: {pair.withheld}"])
    a, b = pair.episodes_compared
    basis = f"{a} paired episodes" if pair.paired else f"{a} and {b} episodes, unpaired"
    if len(pair.tasks) > 1 or not same_tasks:
        basis += f", in {counted(len(pair.tasks), 'task' if same_tasks else 'shared task')}"
    holm = ""
    if adjusted and pair.p_value:
        holm = f", {_p_text(pair.p_adjusted)} after Holm's correction"
    details = [f"{_evidence(pair)}{holm}; {basis}"]
    if pair.reward.metric != pair.metric:
        no_test = "rewards aren't comparable, as some episodes were cut short"
        details.append(no_test if cut_short else _evidence(pair.reward))
    if pair.withheld:
        details.append(f"no verdict: {pair.withheld}")
    elif pair.episodes_needed:
        details.append(
            f"about {_needed(pair, pair.episodes_needed)} would show a difference of this size"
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
    if len(pair.tasks) > 1:
        details += _task_sentences(pair)
    if margin is not None:
        details.append(margin_sentence(pair, margin))
    return Statement(pair.verdict, headline, details)


def _needed(pair: Pair, episodes: int) -> str:
    return f"{episodes} episodes {'for each task' if len(pair.tasks) > 1 else 'each'}"


def _task_sentences(pair: Pair) -> list[str]:
    """The tasks that have a verdict, the worst regressions first, and the next largest drops."""
    shown: dict[str, list[str]] = {kind: [] for kind in _MARKS}
    drops = []
    for name, task in pair.tasks.items():
        if task.verdict in _MARKS:
            shown[task.verdict].append(
                f"{_MARKS[task.verdict]} on {name}: {_evidence(task)}, "
                f"{_p_text(task.p_adjusted)} after Holm's correction"
            )
        elif task.difference < 0:
            drops.append(f"{name} {_signed(task.difference, task.metric == 'success')}")
    unshown = f"largest drops without a verdict of their own: {listed(drops, _LARGEST_DROPS)}"
    return [*shown["a_better"], *([unshown] if drops else []), *shown["b_better"]]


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
        answer = f"inconclusive; about {_needed(pair, pair.margin_episodes_needed)} would settle it"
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
    if found.test == "none":
        return text
    return f"{text}, {found.test} p = {_p_text(found.p_value)}".replace("= <", "<")


def as_text(comparison: Comparison) -> str:
    """The leader, the tables and the verdicts for a terminal."""
    labels = [printable(run.label) for run in comparison.runs]
    rows: list[Any] = []
    before = after = ""
    for table in tables(comparison):
        cells: list[Any] = [[printable(cell) for cell in row] for row in table.rows]
        # The long cells of these two would stretch the other tables.
        if table.title == _BY_TASK:
            cells.insert(
                len({name for run in comparison.runs for name in run.tasks}), SEPARATING_LINE
            )
            before = tabulate(cells, [table.title, *labels], disable_numparse=True) + "\n\n"
        elif table.title == _ALSO_DIFFERENT:
            after = "\n\n" + tabulate(cells, [table.title, *labels], disable_numparse=True)
        else:
            rows += [SEPARATING_LINE, [table.title], *cells] if rows else cells
    blocks = [before + tabulate(rows, ["", *labels], disable_numparse=True) + after]
    if leader := leader_statement(comparison):
        blocks.insert(0, statement_text(leader))
    return "\n\n".join([*blocks, *map(statement_text, verdicts(comparison))])


def statement_text(statement: Statement) -> str:
    """A statement for a terminal: its headline, then its details indented."""
    return "\n  ".join(map(printable, [statement.headline, *statement.details]))


def as_markdown(comparison: Comparison) -> str:
    """The leader, the verdicts, the tables and the warnings as Markdown."""
    blocks = [
        "\n".join(
            [f"**{_markdown(each.headline)}**\n", *(f"- {_markdown(d)}" for d in each.details)]
        )
        for each in (leader_statement(comparison), *verdicts(comparison))
        if each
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
    """CSV of plain numbers: a row for each run, or for several tasks, the rows of `score_rows`."""
    by_task = score_rows(comparison)
    if sum(row.kind == "task" for row in by_task) > 1:
        rows = [_csv_score_row(row, comparison) for row in by_task]
    else:
        rows = _csv_run_rows(comparison)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(_inert, row) for row in (rows[0], *(each.values() for each in rows)))
    return text.getvalue().removesuffix("\n")


def _csv_score_row(row: ScoreRow, comparison: Comparison) -> dict[str, Any]:
    cells: dict[str, Any] = {"kind": row.kind, "name": row.name}
    for at, (score, verdict) in enumerate(zip(row.scores, row.verdicts, strict=True)):
        keys = ("episodes", "successes", "success_rate", "avg_reward")
        own = {key: getattr(score, key, None) for key in keys}
        interval = score and score.success_ci95
        own["success_ci95_low"], own["success_ci95_high"] = interval or (None, None)
        own["incomplete"] = comparison.runs[at].incomplete
        if at:
            own |= _csv_verdict(verdict)
            if comparison.margin is not None:
                own["within_margin"] = getattr(verdict, "within_margin", None)
        cells |= {f"{comparison.runs[at].label}.{key}": value for key, value in own.items()}
    return cells


def _csv_verdict(verdict: TaskPair | None) -> dict[str, Any]:
    keys = ("metric", "paired", "difference", "p_value", "p_adjusted", "verdict")
    cells = {key: getattr(verdict, key, None) for key in keys}
    interval = verdict and verdict.difference_ci95
    cells["difference_ci95_low"], cells["difference_ci95_high"] = interval or (None, None)
    return cells


def _csv_run_rows(comparison: Comparison) -> list[dict[str, Any]]:
    rows = []
    nested = {"success_ci95", "statuses", "stages", "timing", "tasks", "groups", "suites", "shared"}
    last = ("incomplete", "success_ends_episodes", "avg_steps_to_success")
    for run, pair in zip(comparison.runs, [None, *comparison.pairs], strict=True):
        row = run.model_dump(exclude={*nested, "failures", *last})
        row["success_ci95_low"], row["success_ci95_high"] = run.success_ci95 or (None, None)
        row |= {f"reached_stage_{stage}": share for stage, share in run.stages.items()}
        row |= {f"{g}.{phase}": mean_ms(run, g, phase) for g in STEP_GROUPS for phase in PHASES}
        row |= _csv_verdict(pair)
        row["incomplete"] = run.incomplete
        if comparison.margin is not None:
            row["margin"] = pair and comparison.margin
            for key in ("within_margin", "margin_episodes_needed"):
                row[key] = getattr(pair, key, None)
        rows.append(row | {key: getattr(run, key) for key in last})
    return rows


def _inert(value: object) -> object:
    """A spreadsheet runs text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After `\\`, a bracket or a star would be taken for its argument.
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_LATEX_WIDTH, _LATEX_PAGE = 30, 42
"""The characters of a name that needs no wrapping, and the rows that fit on a page."""
_LATEX_MARKS = {"a_better": r"$^{\downarrow}$", "b_better": r"$^{\uparrow}$"}


def as_latex(comparison: Comparison) -> str:
    """A table of scores for a paper, in the style of the package booktabs."""
    runs = comparison.runs
    whole = ScoreRow("all", "score", list(runs), [None, *comparison.pairs])
    rows = score_rows(comparison) or [whole]
    lines = [_latex_row("Task" if runs[0].tasks else "", [_latex(run.label) for run in runs])]
    for at, row in enumerate(rows):
        if not at or row.kind != rows[at - 1].kind:
            lines.append(r"\midrule")
        name = _latex(row.title)
        if len(row.title) > _LATEX_WIDTH:
            name = r"\raggedright{}" + name.replace(r"\_", r"\_\allowbreak{}")
        lines.append(_latex_row(name, map(_latex_cell, row.scores, row.verdicts)))
    lines.append(_latex_row("episodes", (str(run.episodes) for run in runs)))
    scores = [score for row in rows for score in row.scores if score]
    caption = []
    if any(score.success_rate is not None for score in scores):
        caption.append(r"Success rate in \%, with its 95\% interval.")
    if any(score.success_rate is None for score in scores):
        caption.append("$R$ is the mean reward.")
    if len(runs[0].tasks) > 1:
        caption.append("The score of several tasks is the mean over them.")
    caption += [f"The run of {_latex(run.label)} is incomplete." for run in runs if run.incomplete]
    if any(each and each.verdict in _MARKS for row in rows for each in row.verdicts):
        caption.append(
            rf"$\uparrow$ is better and $\downarrow$ is worse than {_latex(runs[0].label)}, "
            r"at 5\% after Holm's correction."
        )
    first = r"p{0.4\linewidth}" if any(len(row.title) > _LATEX_WIDTH for row in rows) else "l"
    columns, title = first + "r" * len(runs), rf"\caption{{{' '.join(caption)}}}"
    if len(rows) > _LATEX_PAGE:
        packages = "booktabs,longtable"
        start = [rf"\begin{{longtable}}{{{columns}}}", rf"{title} \\"]
        end = [r"\end{longtable}"]
    else:
        packages = "booktabs"
        start = [r"\begin{table}", r"\centering", title, rf"\begin{{tabular}}{{{columns}}}"]
        end = [r"\end{tabular}", r"\end{table}"]
    comments = [rf"Needs \usepackage{{{packages}}}", *map(printable, comparison.warnings)]
    body = [*start, r"\toprule", *lines, r"\bottomrule", *end]
    return "\n".join([*(f"% {comment}" for comment in comments), *body])


def _latex_row(name: str, cells: Iterable[str]) -> str:
    return " & ".join([name, *cells]) + r" \\"


def _latex_cell(score: PartScore | RunResult | None, verdict: TaskPair | None) -> str:
    if score is None:
        return "--"
    mark = _LATEX_MARKS.get(verdict.verdict, "") if verdict else ""
    if score.success_rate is None:
        return f"$R = {score.avg_reward:.2f}${mark}"
    text = f"{100 * score.success_rate:.1f}{mark}"
    if score.success_ci95 is None:
        return text
    low, high = (f"{100 * bound:.1f}" for bound in score.success_ci95)
    return rf"{text} {{\scriptsize [{low}, {high}]}}"


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text).translate(_LATEX_ESCAPES))
