"""`roboeval report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from roboeval.cli import options as shared


def command(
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
    from roboeval.analysis.report.page import write_report

    runs = scored_runs([run], success_reward, at_least=1)
    place = Path(run) if Path(run).exists() else runs[0].path
    place = next(each for each in (place, *place.parents) if each.exists())
    page = out or (place / "report.html" if place.is_dir() else place.with_suffix(".html"))
    print(write_report(runs, compare_runs(runs, success_reward), page, embed_videos=embed_videos))
