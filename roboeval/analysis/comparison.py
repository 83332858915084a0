"""`compare`: finds the runs, labels them, and sets them side by side with their verdicts."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from roboeval.analysis.differences import (
    consequences,
    differing,
    differing_tasks,
    evaluation_of,
    same_success_signal,
    setting_text,
    settings_of,
)
from roboeval.analysis.drift import drift_warnings
from roboeval.analysis.pairs import any_raced, gate_warnings, judge
from roboeval.analysis.results import Comparison, RunResult
from roboeval.config.rollout import RUNS
from roboeval.errors import ConfigError, RunFolderError, listed, suggest
from roboeval.store.fingerprint import Fingerprint
from roboeval.store.run import Run, load_runs, readable_runs
from roboeval.store.score import score_warnings
from roboeval.store.summary import mean_of

log = logging.getLogger(__name__)


RunSource = Run | str | os.PathLike[str]

_MOST_STAGES = 10
_MOTION = ("jerk", "boundary_jump", "inner_jump", "starved_steps")


def compare(
    *runs: RunSource | list[Any] | tuple[Any, ...],
    success_reward: float | None = None,
    margin: float | None = None,
) -> Comparison:
    """Compare each later run with the first.

    Args:
        runs: `Run`s, run folders, summary files, archives, training runs' folders or checkpoint
            names, or a list of those.
        success_reward: count an episode as a success if its best step's reward is at least this.
        margin: also ask whether each later run is at most this many points of success worse than
            the first. Without a success signal, it is a percentage of the first's mean reward.
    """
    sources = [
        each for item in runs for each in (item if isinstance(item, list | tuple) else [item])
    ]
    return compare_runs(
        scored_runs(sources, success_reward, at_least=2), success_reward, margin=margin
    )


def scored_runs(
    sources: Sequence[RunSource], success_reward: float | None, at_least: int
) -> list[Run]:
    """The runs that `sources` name, rescored by `success_reward` if it is given.

    Fewer than `at_least` runs, or a run without a finished episode, is an error.
    """
    runs = select_runs(sources)
    if len(runs) < at_least:
        raise ConfigError(f"A comparison needs {at_least} runs or more, and this is {len(runs)}.")
    for run in runs:
        if not run.episodes:
            raise RunFolderError(f"{run.path} has no finished episode. Leave it out.")
    if success_reward is None:
        return runs
    if not math.isfinite(success_reward):
        raise ConfigError("--success-reward must be a finite number.")
    return [_rescored(run, success_reward) for run in runs]


def _rescored(run: Run, threshold: float) -> Run:
    def reached(status: str, best: float | None) -> bool:
        return status == "ok" and best is not None and best >= threshold

    episodes = tuple(
        each.model_copy(update={"success": reached(each.status, each.max_reward)})
        for each in run.episodes
    )
    return dataclasses.replace(run, episodes=episodes)


def check_margin(margin: float | None) -> None:
    """Refuse a margin that isn't a number of points from 0 to below 100."""
    if margin is not None and not (isinstance(margin, Real) and 0 <= margin < 100):
        raise ConfigError(
            f"--margin is in points of success, from 0 to below 100, unlike {margin!r}. "
            "For 5 points, give 5."
        )


def compare_runs(
    runs: Sequence[Run],
    success_reward: float | None,
    labels: Sequence[str] = (),
    margin: float | None = None,
) -> Comparison:
    """Compare runs that have been read and scored already.

    Args:
        runs: from `scored_runs`. Each later one is tested against the first.
        success_reward: the threshold that they were rescored by, to be named in the result.
        labels: one for each run. By default, `distinct_labels`.
        margin: as for `compare`.
    """
    check_margin(margin)
    labels, stages = labels or distinct_labels(runs), _stages(runs)
    runs, success_warnings = _with_failures_known(runs, labels)
    results = [
        _result(run, label, stages, success_reward) for run, label in zip(runs, labels, strict=True)
    ]
    pairs, pairing_warnings = judge(runs, labels, margin)
    differences = differing([settings_of(run) for run in runs]) | differing_tasks(runs)
    warnings = [
        *success_warnings,
        *_warnings(runs, results),
        *pairing_warnings,
        *consequences(differences),
        *drift_warnings(runs, labels),
    ]
    return Comparison(
        runs=results, pairs=pairs, differences=differences, warnings=warnings, margin=margin
    )


class Gate(NamedTuple):
    """Whether a comparison passes a CI check, with every warning that its reader should see."""

    passed: bool
    warnings: list[str]


def gate(comparison: Comparison, fail_on_regression: bool) -> Gate:
    """Check a comparison against its margin, if it has one, and for a regression, if asked."""
    passed = not (fail_on_regression and comparison.regressed)
    warnings = list(comparison.warnings)
    if comparison.margin is not None:
        passed = passed and comparison.within_margin
    elif fail_on_regression and passed:
        warnings += gate_warnings(comparison)
    return Gate(passed, warnings)


def _with_failures_known(runs: Sequence[Run], labels: Sequence[str]) -> tuple[list[Run], list[str]]:
    """Some tasks report success and say nothing otherwise, so a run with none seems to lack it."""
    knowing = [run for run in runs if run.success_rate is not None]
    scored, warnings = [], []
    for run, label in zip(runs, labels, strict=True):
        if run.success_rate is None and any(same_success_signal(run, other) for other in knowing):
            failed = tuple(each.model_copy(update={"success": False}) for each in run.episodes)
            scored.append(dataclasses.replace(run, episodes=failed))
            warnings.append(
                f"{label}: the task never reported success, as it did in another run, so every "
                "episode counts as a failure. Have it report False in place of None."
            )
        else:
            scored.append(run)
    return scored, warnings


def _stages(runs: Sequence[Run]) -> range:
    best = {e.max_reward for run in runs for e in run.episodes if e.max_reward is not None}
    staged = best and best <= set(range(_MOST_STAGES + 1))
    return range(1, int(max(best)) + 1) if staged else range(0)


def _result(run: Run, label: str, stages: range, success_reward: float | None) -> RunResult:
    best = [episode.max_reward for episode in run.episodes]
    rule = run.manifest.config["success_rule"] if run.manifest else "any"
    rule = rule if success_reward is None else f"max reward >= {success_reward:g}"
    method = run.manifest.timing_method if run.manifest else "unknown"
    motion: dict[str, Any] = {
        key: mean_of(getattr(e, key) for e in run.episodes) for key in _MOTION
    }
    return RunResult(
        **dict(run.score),
        label=label,
        path=str(run.path),
        step=run.step,
        success_rule=None if run.success_rate is None else rule,
        avg_reward=run.avg_reward,
        avg_max_reward=mean_of(best),
        stages={stage: sum((each or 0) >= stage for each in best) / len(best) for stage in stages},
        **motion,
        timing=run.timing,
        timing_method=method if run.timing else None,
        incomplete=run.incomplete,
    )


def _warnings(runs: Sequence[Run], results: Sequence[RunResult]) -> Iterator[str]:
    for run, result in zip(runs, results, strict=True):
        yield from (f"{result.label}: {warning}" for warning in _warnings_about(run))
    unrecorded = [
        result.label for result, run in zip(results, runs, strict=True) if not run.manifest
    ]
    if unrecorded and len(runs) > 1:
        yield (
            f"No config is recorded for {', '.join(unrecorded)}, so other differences can't be "
            "listed."
        )
    if any_raced(*runs):
        yield (
            "A race chose when some of these runs stopped. The p-values allow for that, but their "
            "success rates and intervals don't: run fresh seeds for a figure to report."
        )
    if len({result.timing_method for result in results} - {None}) > 1:
        yield "Timings come from different timing methods, so no change is given between those."


def _warnings_about(run: Run) -> Iterator[str]:
    if run.incomplete:
        yield f"{run.incomplete}, so it gets no verdict. Finish it, or run it again."
    yield from score_warnings(run.episodes)
    if run.score.not_ok:
        yield f"{run.score.faults}; none of them counts as a success."
    if run.manifest is None and run.success_rate is None:
        yield "it records no success; --success-reward R takes it from the reward."
        if len({episode.num_steps for episode in run.episodes}) > 1:
            yield "its episodes differ in length: if success ends them, summed reward misleads."


def select_runs(sources: Sequence[RunSource]) -> list[Run]:
    """Read each source. A checkpoint's name stands for its latest finished run under `runs/`."""
    names = [each for each in sources if isinstance(each, str) and _is_a_name(each)]
    by_name = _latest_by_name(names) if names else {}
    runs: list[Run] = []
    for source in sources:
        if isinstance(source, Run):
            runs.append(source)
        else:
            runs += [by_name[str(source)]] if source in by_name else load_runs(Path(source))
    return runs


def _is_a_name(text: str) -> bool:
    return not (os.path.exists(text) or os.path.dirname(text) or text.endswith((".json", ".zip")))


def _latest_by_name(names: list[str]) -> dict[str, Run]:
    known = readable_runs(RUNS) if RUNS.is_dir() else []
    finished = [run for run in known if run.status in ("finished", "imported")]
    candidates = {name: [run for run in finished if _is_called(run, name)] for name in names}
    for name, runs in candidates.items():
        if not runs:
            labels = dict.fromkeys(run.label for run in finished)
            raise RunFolderError(
                f"'{name}' is no path, and no finished run under {RUNS}/ is of a checkpoint with "
                f"that name. {suggest(name, labels)}"
            )
    everything = [run for runs in candidates.values() for run in runs]
    changed = differing([evaluation_of(run) for run in everything])
    if changed or any(len({_origin(run) for run in runs}) > 1 for runs in candidates.values()):
        lines = (
            f"\n  {os.path.relpath(run.path)}  {len(run.episodes)} episodes"
            + "".join(f", {key}={setting_text(values[at])}" for key, values in changed.items())
            for at, run in enumerate(everything)
        )
        raise RunFolderError(
            "The runs with those names differ in their evaluation configs or training runs. "
            f"Name the folders to compare:{''.join(lines)}"
        )
    return {name: _latest(name, runs) for name, runs in candidates.items()}


def _latest(name: str, runs: Sequence[Run]) -> Run:
    latest = max(runs, key=lambda run: run.started_at)
    if latest.manifest:
        taken = Fingerprint.of(latest.manifest)
        others = (Fingerprint.of(run.manifest) for run in runs if run.manifest)
        if changed := dict.fromkeys(key for other in others for key in taken.differences(other)):
            log.warning(
                "The runs of %s aren't all the same evaluation (%s). The latest is taken: %s",
                name,
                listed(changed),
                os.path.relpath(latest.path),
            )
    return latest


def _is_called(run: Run, name: str) -> bool:
    step = re.fullmatch(r"(?:step[_-]?)?(\d+)", name)
    return run.step == int(step[1]) if step else run.label == name


def _origin(run: Run) -> Path:
    path = run.manifest and run.manifest.checkpoint.path
    return Path(path).parent if path else run.path.parent


def distinct_labels(runs: Sequence[Run]) -> list[str]:
    """A label for each run: its checkpoint's name, and what tells it from any namesake."""
    changed = differing([evaluation_of(run) for run in runs])
    qualifiers = [
        [
            ", ".join(f"{key}={setting_text(values[at])}" for key, values in changed.items())
            for at in range(len(runs))
        ],
        [run.manifest.provenance.backend if run.manifest else "" for run in runs],
        [run.path.parent.name for run in runs],
        [run.path.name.removeprefix("rollout-") for run in runs],
    ]
    labels = [run.label for run in runs]
    for label, count in Counter(labels).items():
        if count == 1:
            continue
        sharing = [at for at, each in enumerate(labels) if each == label]
        candidates = [
            *([qualifier[at] for at in sharing] for qualifier in qualifiers),
            _unshared_parts([runs[at].path for at in sharing]),
            [str(at + 1) for at in sharing],
        ]
        telling = next(each for each in candidates if len(set(each)) == count)
        for at, text in zip(sharing, telling, strict=True):
            labels[at] = f"{label} ({text})" if text else label
    return labels


def _unshared_parts(paths: Sequence[Path]) -> list[str]:
    """Each path without the folders that all of them begin with, or end with."""
    rests = [path.parts for path in paths]
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while all(rests) and len({parts[end] for parts in rests}) == 1:
            rests = [parts[rest] for parts in rests]
    return ["/".join(parts) for parts in rests]
