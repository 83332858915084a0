"""The report's charts, as Plotly figures."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from roboeval.analysis.differences import differing, evaluation_of, fixed_factor, setting_text
from roboeval.analysis.results import RunResult
from roboeval.analysis.tables import STEP_GROUPS, mean_ms
from roboeval.store import layout
from roboeval.store.episode import read_step_times, read_trajectory
from roboeval.store.run import Run
from roboeval.store.summary import PHASES

COLOURS = ("#2f6fde", "#e8871a", "#1a9e77", "#c2418c", "#7b5cd6", "#0e9fb5", "#9a7b12", "#66707f")
_PHASE_COLOURS = ("#8ecae6", "#ffcf70", "#e76f51", "#3d5a80")
_MOST_EPISODES = 50
_MOST_POINTS = 1000


class Chart(NamedTuple):
    """One Plotly figure, with its title and caption."""

    title: str
    caption: str
    traces: list[dict[str, Any]]
    layout: dict[str, Any]


def colour(position: int) -> str:
    """The colour of the run at this position."""
    return COLOURS[position % len(COLOURS)]


def text(label: str) -> str:
    """A label, escaped, since Plotly reads a subset of HTML in every label."""
    return html.escape(label, quote=False)


def axis(title: str, **settings: Any) -> dict[str, Any]:
    """A Plotly axis with a title."""
    return {"title": {"text": title}, **settings}


SHARE_AXIS = {"tickformat": ".0%", "range": [-0.04, 1.04]}


def charts(runs: Sequence[Run], results: Sequence[RunResult]) -> list[Chart]:
    """The charts of success, stages, timing and reward, leaving out any that has no data."""
    if len(runs) > len(COLOURS):  # Too many to tell apart by colour.
        success = _success(results)
        against_step = "title" in success.layout["xaxis"]
        return [success] if against_step else []
    found = [
        _success(results),
        _stages(results),
        *(_phases(results, group) for group in STEP_GROUPS),
        _latency(runs, results),
        _reward(runs, results),
    ]
    return [chart for chart in found if chart.traces]


def success_points(results: Sequence[RunResult], xs: Sequence[Any]) -> dict[str, Any]:
    """A Plotly trace of success rates at `xs`, with their intervals as error bars."""
    rates = [result.success_rate or 0 for result in results]
    bounds = [r.success_ci95 or (rate, rate) for r, rate in zip(results, rates, strict=True)]
    low, high = np.array(bounds).T
    return {
        "x": list(xs),
        "y": rates,
        "error_y": {
            "array": (high - rates).tolist(),
            "arrayminus": (rates - low).tolist(),
            "thickness": 1.5,
        },
        "text": [
            f"{text(result.label)}: {result.successes}/{result.episodes}" for result in results
        ],
        "hovertemplate": "%{text} = %{y:.1%}<extra></extra>",
    }


def _success(results: Sequence[RunResult]) -> Chart:
    known = [(at, each) for at, each in enumerate(results) if each.success_rate is not None]
    by_step = len({each.step for _, each in known} - {None}) == len(known) > 1
    if by_step:
        known.sort(key=lambda item: item[1].step or 0)
    shown = [each for _, each in known]
    traces = []
    if shown:
        points = success_points(
            shown, [each.step if by_step else text(each.label) for each in shown]
        )
        points["error_y"]["color"] = "#8a94a3"
        marker = {"size": 12, "color": [colour(at) for at, _ in known]}
        mode = "lines+markers" if by_step else "markers"
        traces = [points | {"mode": mode, "marker": marker, "line": {"color": "#c3cad5"}}]
    xaxis = axis("training step", rangemode="tozero") if by_step else {"type": "category"}
    return Chart(
        "Success against training step" if by_step else "Success",
        "Bars are 95% Wilson intervals.",
        traces,
        {"xaxis": xaxis, "yaxis": SHARE_AXIS, "showlegend": False},
    )


def _stages(results: Sequence[RunResult]) -> Chart:
    traces = [
        {
            "type": "bar",
            "name": text(result.label),
            "x": [f"stage {stage}" for stage in result.stages],
            "y": list(result.stages.values()),
            "marker": {"color": colour(at)},
        }
        for at, result in enumerate(results)
        if result.stages
    ]
    caption = "The share of episodes whose best step reached each reward."
    return Chart(
        "How far episodes get", caption, traces, {"yaxis": SHARE_AXIS | {"range": [0, 1.04]}}
    )


def _phases(results: Sequence[RunResult], group: str) -> Chart:
    timed = [result for result in results if result.timing]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": phase,
            "y": [text(result.label) for result in timed],
            "x": [mean_ms(result, group, phase) for result in timed],
            "marker": {"color": shade},
            "hovertemplate": "%{x:.3f} ms",
        }
        for phase, shade in zip(PHASES[:-1], _PHASE_COLOURS, strict=True)
        if timed
    ]
    which = "every step" if group == "all_steps_ms" else "the steps that call the model"
    settings = {
        "barmode": "stack",
        "bargap": 0.45,
        "xaxis": axis("ms"),
        "yaxis": {"type": "category", "autorange": "reversed"},
    }
    return Chart(
        f"Time by phase: {STEP_GROUPS[group].lower()}", f"Means over {which}.", traces, settings
    )


def _latency(runs: Sequence[Run], results: Sequence[RunResult]) -> Chart:
    series = [
        [read_step_times(f).loop_total_ms for f in _folders(run, layout.TIMING)] for run in runs
    ]
    style = {"mode": "markers", "marker": {"size": 3.5, "opacity": 0.7}}
    return Chart(
        "Latency of each step",
        f"loop_total, the median of up to {_MOST_EPISODES} episodes. Model calls lie higher.",
        _over_steps(series, results, np.nanmedian, style),
        {"xaxis": axis("step"), "yaxis": axis("ms", rangemode="tozero")},
    )


def _reward(runs: Sequence[Run], results: Sequence[RunResult]) -> Chart:
    series = [
        [read_trajectory(f)["reward"] for f in _folders(run, layout.TRAJECTORY)] for run in runs
    ]
    return Chart(
        "Reward over time",
        f"The mean of those among the first {_MOST_EPISODES} episodes that are still running.",
        _over_steps(series, results, np.nanmean, {"mode": "lines"}),
        {"xaxis": axis("step"), "yaxis": axis("reward", rangemode="tozero")},
    )


def _folders(run: Run, file: str) -> list[Any]:
    if run.manifest is None or run.files.folder is None:
        return []
    folders = (
        run.files.folder / layout.episode_name(e.index) for e in run.episodes[:_MOST_EPISODES]
    )
    return [folder for folder in folders if (folder / file).is_file()]


def _over_steps(
    series: list[list[np.ndarray]],
    results: Sequence[RunResult],
    average: Any,
    style: dict[str, Any],
) -> list[dict[str, Any]]:
    traces = []
    for at, (episodes, result) in enumerate(zip(series, results, strict=True)):
        if longest := max(map(len, episodes), default=0):
            # An evenly spaced sample could fall in step with the model's calls, and miss them.
            steps = np.sort(np.random.default_rng(0).permutation(longest)[:_MOST_POINTS])
            padded = [
                np.pad(e, (0, longest - len(e)), constant_values=np.nan)[steps] for e in episodes
            ]
            values = average(padded, axis=0).round(5).tolist()
            trace = {"name": text(result.label), "x": steps.tolist(), "y": values, **style}
            traces.append(trace | {"line": {"color": colour(at)}})
    return traces


_LATENCY, _K = "latency_ms", "action_steps"
_MOST_HEAT_MAPS = 8


class Point(NamedTuple):
    """One cell of a sweep: its checkpoint and varied settings, by key, and its result."""

    setting: dict[str, Any]
    result: RunResult


def sweep_charts(runs: Sequence[Run], results: Sequence[RunResult]) -> list[Chart]:
    """Curves of success against each numeric setting that varies, and latency heat maps."""
    settings = [evaluation_of(run) for run in runs]
    varying = list(differing(settings))
    points = [
        Point(
            {"checkpoint": run.label, **{key: each[key] for key in varying if key in each}}, result
        )
        for run, each, result in zip(runs, settings, results, strict=True)
        if each and result.success_rate is not None
    ]
    charts = [
        _curves(points, key)
        for key in varying
        if all(_number(p.get(key)) is not None for p, _ in points)
    ]
    if _LATENCY in varying and _K in varying:
        groups = list(_grouped(points, _LATENCY, _K).items())[:_MOST_HEAT_MAPS]
        charts += [_heat_map(name, group) for name, group in groups]
    return [chart for chart in charts if chart.traces]


def _number(value: Any) -> float | None:
    value = fixed_factor(value)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _grouped(points: Sequence[Point], *axes: str) -> dict[str, list[Point]]:
    groups: dict[str, list[Point]] = {}
    for setting, result in points:
        rest = [
            f"{key}={setting_text(v)}"
            for key, v in setting.items()
            if key not in ("checkpoint", *axes)
        ]
        groups.setdefault(", ".join([setting["checkpoint"], *rest]), []).append(
            Point(setting, result)
        )
    return groups


def _curves(points: Sequence[Point], key: str) -> Chart:
    traces = []
    for at, (name, group) in enumerate(_grouped(points, key).items()):
        group.sort(key=lambda point: _number(point.setting[key]) or 0)
        curve = success_points([result for _, result in group], [_number(s[key]) for s, _ in group])
        curve["error_y"] |= {"thickness": 1, "width": 2}
        traces.append(
            curve | {"name": text(name), "mode": "lines+markers", "line": {"color": colour(at)}}
        )
    title = {_LATENCY: "latency", _K: "k"}.get(key, key)
    layout = {"xaxis": axis(text(key)), "yaxis": SHARE_AXIS, "showlegend": True}
    return Chart(f"Success against {title}", "Bars are 95% Wilson intervals.", traces, layout)


def _heat_map(name: str, group: Sequence[Point]) -> Chart:
    rates = {(s[_LATENCY], s[_K]): result.success_rate for s, result in group}
    latencies, ks = (sorted({cell[side] for cell in rates}) for side in (0, 1))
    trace = {
        "type": "heatmap",
        "x": [f"{each:g}" for each in latencies],
        "y": [str(each) for each in ks],
        "z": [[rates.get((latency, k)) for latency in latencies] for k in ks],
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[0, "#f6d5d2"], [0.5, "#fbf3d5"], [1, "#8fd3b6"]],
        "showscale": False,
        "texttemplate": "%{z:.0%}",
        "hovertemplate": "%{x} ms, k = %{y}: %{z:.1%}<extra></extra>",
        "xgap": 3,
        "ygap": 3,
    }
    layout = {
        "xaxis": axis(_LATENCY, type="category", showgrid=False),
        "yaxis": axis("k", type="category", showgrid=False),
    }
    return Chart(
        f"Success by latency and k: {name}", "k is the steps between model calls.", [trace], layout
    )
