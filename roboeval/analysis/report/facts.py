"""The terms that a report's runs were evaluated on, in words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from roboeval.analysis.differences import settings_of
from roboeval.analysis.results import Comparison
from roboeval.analysis.tasks import task_records
from roboeval.config.env import delay_in_steps
from roboeval.errors import counted, listed, readable
from roboeval.store.fingerprint import role_of
from roboeval.store.run import Run
from roboeval.store.score import by_task, describe_rule

_ALSO_BEAR_ON_A_SCORE = (
    *("episodes", "provenance.packages.mujoco", "provenance.gl_renderer"),
    *("provenance.backend", "provenance.device"),
)


class Terms(NamedTuple):
    """The clock and the step limit of one task of one run."""

    control_hz: float
    delay_steps: int
    max_steps: int | None


def task_terms(run: Run, task: str | None) -> Terms | None:
    """None for another tool's run, which doesn't record them."""
    if run.manifest is None:
        return None
    config, record = run.manifest.config, task_records(run).get(task or "")
    control_hz = (record or run.manifest).control_hz
    delay = delay_in_steps(config.get("latency_ms") or 0, control_hz)
    return Terms(control_hz, delay, record.max_steps if record else config["max_steps"])


def facts(runs: Sequence[Run], comparison: Comparison) -> dict[str, str]:
    """What the runs were asked to do, and when, by name. What no run records is left out."""
    manifests = [run.manifest for run in runs if run.manifest]
    tasks = [(run, name, own) for run in runs for name, own in by_task(run.episodes).items()]
    terms = [each for run, name, _ in tasks if (each := task_terms(run, name))]
    several = len(names := {name for _, name, _ in tasks}) > 1
    ks = {each.config["action_steps"] for each in manifests}
    latencies = [each.config.get("latency_ms") or 0 for each in manifests]
    rules = (describe_rule(each.success_rule) for each in comparison.runs if each.success_rule)
    days = sorted({f"{each.started_at:%Y-%m-%d}" for each in manifests})
    found = {
        "Tasks": str(len(names)) if several else "",
        "Protocol": _each_once(settings_of(run).get("protocol") for run in runs),
        "Episodes": _span((len(own) for *_, own in tasks), " a task" if several else ""),
        "Step limit": _span(each.max_steps for each in terms),
        "k": _span(ks, " step a call" if ks == {1} else " steps a call"),
        "Control rate": _span((each.control_hz for each in terms), " Hz"),
        "Latency": _span(latencies, " ms") if any(latencies) else "",
        "Success": _each_once(rules),
        "Date": " to ".join(dict.fromkeys(days[:1] + days[-1:])),
    }
    return {name: text for name, text in found.items() if text}


def _each_once(texts: Iterable[str | None]) -> str:
    return listed(dict.fromkeys(filter(None, texts)))


def _span(values: Iterable[float | None], unit: str = "") -> str:
    known = sorted({value for value in values if value is not None})
    ends = dict.fromkeys(map(readable, known[:1] + known[-1:]))
    return " to ".join(ends) + unit if known else ""


def what_differs(runs: Sequence[Run], comparison: Comparison) -> str | None:
    """A sentence on what, of all that can change a score, isn't the same in every run."""
    manifests = [run.manifest for run in runs if run.manifest]
    if len(runs) < 2 or len(manifests) < len(runs):
        return None
    keys = [
        key.removeprefix("provenance.")
        for key in comparison.differences
        if key in _ALSO_BEAR_ON_A_SCORE or ((role := role_of(key)) and role.is_measurement)
    ]
    if "episodes" not in keys and len({len(run.episodes) for run in runs}) > 1:
        keys.append("episodes")
    checkpoints = {each.checkpoint.hashes for each in manifests}
    is_one = len(checkpoints) == 1 and manifests[0].checkpoint.sha256
    if not keys:
        return (
            "Nothing that can change a score differs." if is_one else "Only the checkpoint differs."
        )
    others = listed(keys, 6) if len(keys) <= 6 else counted(len(keys), "setting") + ", listed below"
    if is_one:
        return f"The checkpoint is the same. The runs differ in {others}."
    return f"Besides the checkpoint, the runs differ in {others}."
