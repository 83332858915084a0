"""Charts of success against whatever varies between the runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from roboeval.analysis.differences import differing, evaluation_of, fixed_factor, setting_text
from roboeval.analysis.report.charts import SHARE_AXIS, Chart, axis, colour, success_points, text
from roboeval.analysis.results import RunResult
from roboeval.store.run import Run

_LATENCY, _K = "latency_ms", "action_steps"
_MOST_HEAT_MAPS = 8

Point = tuple[dict[str, Any], RunResult]


def sweep_charts(runs: Sequence[Run], results: Sequence[RunResult]) -> list[Chart]:
    settings = [evaluation_of(run) for run in runs]
    varying = list(differing(settings))
    points = [
        ({"checkpoint": run.label, **{key: each[key] for key in varying if key in each}}, result)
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
        groups.setdefault(", ".join([setting["checkpoint"], *rest]), []).append((setting, result))
    return groups


def _curves(points: Sequence[Point], key: str) -> Chart:
    traces = []
    for at, (name, group) in enumerate(_grouped(points, key).items()):
        group.sort(key=lambda point: _number(point[0][key]) or 0)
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
