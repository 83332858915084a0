"""The table of checkpoint formats. A new format is one file in this folder and one row here."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from roboeval.policy.base import PolicyFormat
from roboeval.policy.formats.lerobot import LeRobotFormat
from roboeval.policy.formats.onnx import OnnxFormat
from roboeval.policy.formats.python import PythonFormat
from roboeval.policy.formats.rsl_rl import RslRlFormat
from roboeval.policy.formats.sb3 import Sb3Format
from roboeval.policy.formats.torch import TorchFormat

FORMATS: list[PolicyFormat] = [
    PythonFormat(),
    LeRobotFormat(),
    Sb3Format(),
    RslRlFormat(),
    TorchFormat(),
    OnnxFormat(),
]
"""The first that recognises a file has it, so one that is stored in another's files comes first."""


def format_of(path: Path) -> PolicyFormat:
    """The format of a checkpoint's main file."""
    return _recognised(path) or _presumed(path)


def main_files(files: Iterable[Path]) -> list[Path]:
    """Those among some files that are checkpoints, and not just a part of another."""
    suffixes = tuple(suffix for each in FORMATS for suffix in each.suffixes)
    recognised = {file: _recognised(file) for file in files if file.name.endswith(suffixes)}
    formats = {file: found or _presumed(file) for file, found in recognised.items()}
    # Listing a graph's files means reading all of it, and no format recognises their raw bytes.
    any_raw = None in recognised.values()
    parts = {
        part
        for file, each in formats.items()
        if any_raw or not isinstance(each, OnnxFormat)
        for part in each.companions(file)
    }
    return [f for f, each in formats.items() if f.name.endswith(each.suffixes) and f not in parts]


def _recognised(path: Path) -> PolicyFormat | None:
    try:
        with path.open("rb") as file:
            head = file.read(64)
        return next((each for each in FORMATS if each.recognises(path, head)), None)
    except OSError:  # Loading it will say why.
        return None


def _presumed(path: Path) -> PolicyFormat:
    """The format that is to say what is wrong with a damaged, missing or unknown file."""
    return {".py": PythonFormat, ".onnx": OnnxFormat}.get(path.suffix, TorchFormat)()
