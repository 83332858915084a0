"""Sending a run's checkpoint and code to a machine that shares no files with this one."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from roboeval.engine.jobs import Plan
from roboeval.errors import ConfigError
from roboeval.policy.checkpoint import Checkpoint
from roboeval.user_code import names_a_file

MAX_CODE_BYTES = 200_000_000
_CODE_AND_ASSETS = (
    *(".py", ".xml", ".mjcf", ".urdf", ".stl", ".obj", ".msh", ".skn", ".png", ".ktx"),
    *(".yaml", ".yml", ".json"),
)

Parcel = dict[str, bytes]
"""Contents by path, relative to the root of the file system."""


def pack(plan: Plan) -> Parcel:
    source, config = plan.source, plan.config
    folders = {file.parent for file in config.code_files.values()}
    if isinstance(source, Checkpoint) and source.factory:
        folders.add(source.path.parent)
    code = {file for folder in folders for file in _code_in(folder)}
    weights = [source.path, *source.companions] if isinstance(source, Checkpoint) else []
    return {_rootless(file): file.read_bytes() for file in {*code, *weights}}


def _code_in(folder: Path) -> Iterator[Path]:
    size = 0
    for inner, subfolders, names in os.walk(folder):
        if {"pyvenv.cfg", "run.json"} & set(names) and Path(inner) != folder:
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files = [Path(inner, name) for name in names if name.lower().endswith(_CODE_AND_ASSETS)]
        for file in files:
            size += file.stat().st_size
            if size > MAX_CODE_BYTES:
                raise ConfigError(
                    f"The code and assets under {folder} are over {MAX_CODE_BYTES:,} bytes, too "
                    "much to send. Give them a folder of their own, or install them on the nodes."
                )
            yield file


def _rootless(path: Path) -> str:
    return path.relative_to(path.anchor).as_posix()


def unpack(plan: Plan, parcel: Parcel, root: Path) -> Plan:
    """Write the files under `root`, and return the plan with its paths moved there."""
    for name, content in parcel.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)

    def moved(reference: str | None) -> str | None:
        if reference and names_a_file(reference):
            return str(root / _rootless(Path(reference)))
        return reference

    source, config = plan.source, plan.config
    if isinstance(source, Checkpoint):
        source = dataclasses.replace(source, path=root / _rootless(source.path))
    policy = config.policy.model_copy(update={"factory": moved(config.policy.factory)})
    config = config.model_copy(update={"env": moved(config.env), "policy": policy})
    (root / ".run").mkdir()
    return dataclasses.replace(
        plan, source=source, code={}, config=config, folder=root / ".run", home=Path.cwd()
    )
