"""`roboeval compare` and `report`."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from roboeval.cli import options as shared
from roboeval.errors import ConfigError, printable

log = logging.getLogger(__name__)


def compare_command(
    runs: Annotated[
        list[str],
        Argument(
            metavar="RUN RUN...",
            help="Run folders, summary files, archives, training runs or checkpoint names.",
        ),
    ],
    success_reward: shared.SuccessReward = None,
    json: shared.Json = False,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
    csv: Annotated[bool, Option("--csv", help="Print CSV, a row for each run.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write an HTML report.")] = None,
    embed_videos: shared.EmbedVideos = False,
    fail_on_regression: Annotated[
        bool,
        Option(
            "--fail-on-regression",
            help="Exit 1 if a later run is worse, or any is incomplete or had errors.",
        ),
    ] = False,
    margin: shared.Margin = None,
) -> None:
    """Compare each later run with the first, and say whether the data can tell them apart.

    \b
    Example:
      roboeval compare step20000 step83124 --html report.html
    """
    from roboeval.analysis import tables
    from roboeval.analysis.comparison import compare_runs, gate, scored_runs

    if json + markdown + csv > 1:
        raise ConfigError("Choose one of --json, --markdown and --csv.")
    if embed_videos and not html:
        raise ConfigError("--embed-videos is for a report. Add --html FILE.")
    scored = scored_runs(runs, success_reward, at_least=2)
    comparison = compare_runs(scored, success_reward, margin=margin)
    if html:
        from roboeval.analysis.report.page import write_report

        log.info("report  %s", write_report(scored, comparison, html, embed_videos=embed_videos))
    if json:
        print(comparison.model_dump_json(indent=2))
    elif markdown:
        print(tables.as_markdown(comparison))
    elif csv:
        print(tables.as_csv(comparison))
    else:
        print(tables.as_text(comparison))
    outcome = gate(comparison, fail_on_regression)
    for warning in outcome.warnings:
        log.warning("%s", printable(warning))
    raise Exit(not outcome.passed)


def report_command(
    run: Annotated[
        str, Argument(metavar="RUN", help="A run, or a folder or an archive of several.")
    ],
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="[default: report.html in RUN, or beside it]"),
    ] = None,
    success_reward: shared.SuccessReward = None,
    embed_videos: shared.EmbedVideos = False,
) -> None:
    """Write an HTML report with charts and videos. It needs no network.

    \b
    Example:
      roboeval report runs/demo
    """
    from roboeval.analysis.comparison import compare_runs, scored_runs
    from roboeval.analysis.report.page import default_page, write_report

    runs = scored_runs([run], success_reward, at_least=1)
    page = out or default_page(Path(run), runs[0])
    print(write_report(runs, compare_runs(runs, success_reward), page, embed_videos=embed_videos))
