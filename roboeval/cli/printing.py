"""The results of a rollout and of a sweep, for a terminal."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabulate import tabulate
from tqdm import tqdm

from roboeval.errors import first_line, percent_range, printable
from roboeval.store.manifest import Latency
from roboeval.store.run import Run
from roboeval.store.score import Score, describe_rule
from roboeval.store.summary import PHASES, RolloutSummary, TimingSummary

if TYPE_CHECKING:  # A rollout doesn't wait for scipy.
    from roboeval.sweep.grid import Cell
    from roboeval.sweep.race import Outcome
    from roboeval.sweep.sweep import Sweep


def describe_run(run: Run) -> str:
    manifest, summary = run.manifest, run.summary
    assert manifest is not None
    assert summary is not None
    config, provenance = manifest.config, manifest.provenance
    facts = {
        "checkpoint": f"{manifest.checkpoint.label} ({short_path(config['ckpt'])})",
        "task": f"{config['env']}, up to {config['max_steps']} steps at {manifest.control_hz:g} Hz",
        "policy": f"{provenance.backend} on {provenance.device}, horizon "
        f"{config['policy']['horizon']}, a model call every {config['action_steps']} steps",
        "latency": _latency(run, config),
        "success": _success(run.score, config["success_rule"]),
        "not ok": run.score.faults,
        "reward": _reward(summary),
    }
    phases = _phase_table(summary.timing_summary) + _percentiles(manifest.forward_step_ms)
    lines = "\n".join(f"{name:<11} {fact}" for name, fact in facts.items() if fact)
    return f"{lines}\n\n{phases}\n\nfolder      {short_path(run.path)}"


def short_path(path: str | Path) -> str:
    inside = Path(path).is_relative_to(Path.cwd())
    return os.path.relpath(path) if inside else str(path)


def _reward(summary: RolloutSummary) -> str:
    rewards, best = summary.episode_rewards, summary.avg_max_reward
    text = f"mean {summary.avg_reward:.6g}, from {min(rewards):.6g} to {max(rewards):.6g}"
    return text if best is None else f"{text}; max reward {best:.3g} on average"


def _latency(run: Run, config: dict[str, Any]) -> str:
    starved = sum(episode.starved_steps or 0 for episode in run.episodes)
    text = f"{config['latency_ms']:g} ms, {config['latency_mode']}; {starved} steps held still"
    return text if config["latency_ms"] else ""


def _percentiles(latency: Latency | None) -> str:
    if latency is None:
        return ""
    return (
        f"\nforward steps: p50 {latency.p50:.2f}, p95 {latency.p95:.2f}, p99 {latency.p99:.2f} ms; "
        f"{latency.share_over_control_period:.1%} of steps took over the control period"
    )


def size_text(size: int) -> str:
    return str(tqdm.format_sizeof(size, "B"))


def _success(score: Score, rule: str) -> str:
    if score.success_rate is None:
        return "unknown: the environment gives no success signal"
    interval = "no interval, as the episodes are identical"
    if score.success_ci95:
        interval = f"95% interval {percent_range(score.success_ci95)}"
    rule = describe_rule(rule)
    return f"{score.successes}/{score.episodes} = {score.success_rate:.1%}, {interval} ({rule})"


def _phase_table(timing: TimingSummary) -> str:
    rows = []
    for phase in PHASES:
        every = getattr(timing.all_steps_ms, phase)
        calls = getattr(timing.model_forward_steps_ms, phase)
        rows.append([phase, every.mean, every.std, every.max, calls.mean, calls.std, calls.max])
    groups = (f"{timing.count} steps", f"{timing.model_forward_count} forward steps")
    headers = ["\nms", *(h for group in groups for h in (f"{group}\nmean", "\nstd", "\nmax"))]
    return tabulate(rows, headers, floatfmt=".3f", missingval="-")


def describe_cell(cell: Cell, run: Run) -> str:
    """One line, for a watch to print as each cell ends."""
    row = _row(cell, run)
    label = row.pop("")
    return f"{label}: " + ", ".join(f"{name} {value}" for name, value in row.items())


def describe_grid(sweep: Sweep) -> str:
    rows = [_row(cell, run) for cell, run in sweep.runs.items()]
    return tabulate(rows, "keys", disable_numparse=True) + _left_out(sweep)


def describe_race(sweep: Sweep, outcome: Outcome) -> str:
    names = ", ".join(printable(cell.label) for cell in outcome.standing)
    if len(outcome.standing) > 1:
        kept, ending = "tied", f"Still tied at the budget: {names}"
    elif sweep.failures:  # What wasn't run wasn't beaten.
        kept, ending = "remains", f"{names or 'No cell'} remains"
    else:
        kept, ending = "winner", f"{names} wins"
    results = dict.fromkeys(outcome.standing, kept) | dict.fromkeys(outcome.dropped, "dropped")
    rows = []
    for cell, run in sweep.runs.items():
        row = _row(cell, run)
        del row["95% interval"]  # It assumes a number of episodes that was fixed beforehand.
        rows.append(row | {"race": results.get(cell, "left out")})
    used = sum(len(run.episodes) for run in sweep.runs.values())
    table = tabulate(rows, "keys", disable_numparse=True)
    return f"{table}\n\n{ending}, after {used} episodes in all.{_left_out(sweep)}"


def _left_out(sweep: Sweep) -> str:
    lines = [printable(f"{each.label}: {first_line(each.error)}") for each in sweep.failures]
    return "\n  ".join(["\n\nLeft out:", *lines]) if lines else ""


def _row(cell: Cell, run: Run) -> dict[str, object]:
    score = run.score
    return {
        "": printable(cell.label),
        "episodes": score.episodes,
        "success": "-" if score.success_rate is None else f"{score.success_rate:.1%}",
        "95% interval": percent_range(score.success_ci95) if score.success_ci95 else "-",
        "reward": f"{run.avg_reward:.6g}" + (" (cut short)" if score.not_ok else ""),
        "not ok": score.not_ok,
    }
