"""A comparison for a terminal, as Markdown and as CSV. Users' text stays text in each."""

from __future__ import annotations

import csv
import io
import re
from typing import Any

from tabulate import SEPARATING_LINE, tabulate

from roboeval.analysis.results import Comparison
from roboeval.analysis.tables import STEP_GROUPS, mean_ms, tables, verdicts
from roboeval.messages import printable
from roboeval.store.timing import PHASES


def as_text(comparison: Comparison) -> str:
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
    """A row for each run, with plain numbers. Its verdict is against the first."""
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
