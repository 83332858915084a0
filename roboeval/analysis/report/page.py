"""Writing the report: one HTML file that needs no network."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from roboeval.analysis.report.charts import COLOURS, charts, colour
from roboeval.analysis.report.grid import grid_rows
from roboeval.analysis.report.sweep_charts import sweep_charts
from roboeval.analysis.results import Comparison
from roboeval.analysis.tables import tables, verdicts
from roboeval.errors import ConfigError
from roboeval.store.files import atomic
from roboeval.store.run import Run
from roboeval.store.score import describe_rule


def write_report(
    runs: Sequence[Run], comparison: Comparison, page: Path, *, embed_videos: bool = False
) -> Path:
    page = Path(os.path.abspath(page))
    if page.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"A report's name must end in .html, unlike {page}.")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    figures = [*sweep_charts(runs, comparison.runs), *charts(runs, comparison.runs)]
    content = environment.get_template("page.html").render(
        tasks=list(dict.fromkeys(run.manifest.task for run in runs if run.manifest)),
        comparison=comparison,
        verdicts=verdicts(comparison),
        tables=tables(comparison),
        charts=figures,
        crowded=len(runs) > len(COLOURS),
        colour=colour,
        describe_rule=describe_rule,
        plotly=get_plotlyjs(),
        data={
            "charts": [{"traces": chart.traces, "layout": chart.layout} for chart in figures],
            "runs": [
                {"label": run.label, "colour": colour(at)} for at, run in enumerate(comparison.runs)
            ],
            "rows": grid_rows(runs, page, embed_videos),
        },
    )
    page.parent.mkdir(parents=True, exist_ok=True)
    with atomic(page) as file:
        file.write(content.encode())
    return page
