"""From the value of `--ckpt` to one checkpoint."""

from __future__ import annotations

import fnmatch
import glob
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from roboeval.config.rollout import RUNS
from roboeval.errors import CheckpointError, suggest
from roboeval.policy.checkpoint import DEMO_FOLDER, PACKAGE_FOLDER, Checkpoint, step_in
from roboeval.policy.formats import FORMATS, main_files
from roboeval.user_code import names_a_file

log = logging.getLogger(__name__)

BUILT_IN: dict[str, str] = {}
"""Policies that are code in this package, by their name for `--ckpt`: `folder/file.py:factory`."""

_NOT_WEIGHTS = re.compile(
    r"(?<![a-z])(optim|optimi[sz]er|scheduler|scaler|rng_state|stats"
    r"|(pre|post)processor|training_args)(?![a-z])"
)
_JUST_A_STEP = re.compile(r"(step[_-]?)?\d+", re.IGNORECASE)


def find_checkpoint(name: str, backend: str | None = None) -> Checkpoint:
    if name in BUILT_IN:
        file, _, factory = BUILT_IN[name].partition(":")
        return _choose([Checkpoint(PACKAGE_FOLDER / file, factory, name)], name, backend)
    if name.startswith("demo:"):
        demos = checkpoints_under(DEMO_FOLDER)
        return _choose(_named(name.removeprefix("demo:"), demos, "the demo"), name, backend)
    if names_a_file(name):
        file, _, factory = name.rpartition(":")
        return _choose([Checkpoint(Path(os.path.abspath(file)), factory)], name, backend)
    if name.endswith(".py"):
        raise CheckpointError(f"Add the name of the function that makes the policy: {name}:NAME.")
    path = Path(os.path.abspath(Path(name).expanduser()))
    if os.path.isfile(path):
        return _choose([Checkpoint(path)], name, backend)
    if os.path.isdir(path) and (inside := checkpoints_under(path)):
        return _choose(inside, name, backend)
    for each in FORMATS:
        if missing := each.missing_from(path):
            raise CheckpointError(missing)
    if os.path.dirname(name):
        return _choose(_in_training_run(name, path), name, backend)
    if known := checkpoints_under(RUNS):
        return _choose(_named(name, known, f"{RUNS}/"), name, backend)
    if path.suffix:
        raise CheckpointError(f"There is no checkpoint at {path}.")
    where = f"the demo, and {RUNS}/ holds no checkpoint"
    demo = _choose(_named(name, checkpoints_under(DEMO_FOLDER), where), name, backend)
    log.warning("%s/ holds no checkpoint, so this is the bundled %s.", RUNS, demo.label)
    return demo


def find_checkpoints(names: Sequence[str], backend: str | None) -> list[Checkpoint]:
    """Each name may also be a glob, or a folder that holds any number."""
    found = []
    for name in names:
        if name.startswith("demo:") and "*" in name:
            many = [c for c in checkpoints_under(DEMO_FOLDER) if fnmatch.fnmatch(c.label, name)]
        elif os.path.isdir(name):
            many = checkpoints_under(Path(name))
        elif glob.has_magic(name) and not os.path.exists(name):
            paths = [Path(os.path.abspath(path)) for path in glob.glob(name, recursive=True)]
            many = [c for path in paths for c in checkpoints_under(path)]
            many += _checkpoints_among(path for path in paths if path.is_file())
        else:
            many = [find_checkpoint(name, backend)]
        if not (chosen := one_format_each(many, backend)):
            raise CheckpointError(f"There is no checkpoint in {name}.")
        found += chosen
    return list(dict.fromkeys(found))


def one_format_each(checkpoints: Sequence[Checkpoint], backend: str | None) -> list[Checkpoint]:
    groups: dict[object, list[Checkpoint]] = {}
    for each in sorted(set(checkpoints), key=_by_step):
        if backend in (None, each.backend):
            groups.setdefault((each.training_run, each.name), []).append(each)
    chosen = []
    for group in groups.values():
        one_checkpoint = sorted(each.backend for each in group) == ["onnx", "torch"]
        chosen += [_choose(group, group[0].name, backend)] if one_checkpoint else group
    return chosen


def _by_step(checkpoint: Checkpoint) -> tuple[bool, int, Path]:
    return checkpoint.step is None, checkpoint.step or 0, checkpoint.path


def checkpoints_under(root: Path) -> list[Checkpoint]:
    """Every weights file beneath `root`, outside rollout folders, in order of step."""
    found, visited = [], set()
    # Training runs are often links to a bigger disk.
    for folder, subfolders, files in os.walk(os.path.abspath(root), followlinks=True):
        real = os.path.realpath(folder)
        if real in visited or ("run.json" in files and "ep00" in subfolders):
            subfolders.clear()
            continue
        visited.add(real)
        # Real folders first: `checkpoints/last` is commonly a link to a numbered one.
        subfolders.sort(key=lambda name: (Path(folder, name).is_symlink(), name))
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "rollout-"))]
        found += _checkpoints_among(Path(folder, name) for name in files)
    return sorted(found, key=_by_step)


def _checkpoints_among(files: Iterable[Path]) -> list[Checkpoint]:
    visible = (file for file in files if not file.name.startswith("."))
    weights = [file for file in visible if not _NOT_WEIGHTS.search(file.name)]
    return [Checkpoint(file) for file in main_files(weights)]


def _in_training_run(name: str, path: Path) -> list[Checkpoint]:
    """`runs/x/step100`, or `x/step100`, is the name `step100` within one training run."""
    if not path.suffix:
        for folder in (path.parent, RUNS / os.path.dirname(name)):
            if os.path.isdir(folder):
                return _named(path.name, checkpoints_under(folder), str(folder))
    raise CheckpointError(f"There is no checkpoint at {path}.")


def _named(name: str, known: list[Checkpoint], where: str) -> list[Checkpoint]:
    matches = [found for found in known if name in (found.path.name, found.path.stem, found.name)]
    if _JUST_A_STEP.fullmatch(name):
        matches = [found for found in known if found.step == step_in(name)]
    if not matches:
        names = list(dict.fromkeys(found.name for found in known))
        raise CheckpointError(f"No checkpoint '{name}' in {where}. {suggest(name, names)}")
    return matches


def _choose(matches: list[Checkpoint], name: str, backend: str | None) -> Checkpoint:
    """The one match, or the better format of one checkpoint that is there in two."""
    if len({found.training_run for found in matches}) == 1:
        usable = [found for found in matches if backend in (None, found.backend)]
        if not usable:
            raise CheckpointError(
                f"--backend {backend} can't run {matches[0].path}. Drop the flag, or name a "
                f"{backend} file."
            )
        if len(usable) == 1:
            return usable[0]
        formats = {found.backend: found for found in usable}
        if len(usable) == len(formats) and len({found.name for found in usable}) == 1:
            return _faster_if_same(formats["torch"], formats["onnx"])
    listing = "".join(f"\n  {found.path}" for found in matches[:20])
    raise CheckpointError(f"'{name}' matches {len(matches)} files. Give one's path:{listing}")


def _faster_if_same(weights: Checkpoint, export: Checkpoint) -> Checkpoint:
    try:
        if export.format.metadata(export).get("roboeval_source_sha256") == weights.sha256():
            return export
    except (CheckpointError, OSError) as error:
        log.warning("%s The torch weights run instead.", error)
        return weights
    log.warning(
        "%s doesn't say that it was exported from %s, so the torch weights run. "
        "--backend onnx runs the ONNX file.",
        export.path.name,
        weights.path.name,
    )
    return weights
