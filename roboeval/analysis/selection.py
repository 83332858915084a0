"""From the arguments of `compare` to runs, each with a label of its own."""

from __future__ import annotations

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from roboeval.analysis.differences import differing, evaluation_of, setting_text
from roboeval.config.rollout import RUNS
from roboeval.errors import RunFolderError, listed, suggest
from roboeval.store.fingerprint import Fingerprint
from roboeval.store.reading import load_runs, readable_runs
from roboeval.store.run import Run

log = logging.getLogger(__name__)

RunSource = Run | str | os.PathLike[str]


def select_runs(sources: Sequence[RunSource]) -> list[Run]:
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
    """The checkpoint's name, and where runs share it, the first thing that tells them apart."""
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
