"""Torch's own files: safetensors, pickles, TorchScript and `torch.export` programs.

`torch_files` reads them and `torch_model` runs the result. Both import torch, and this doesn't.
"""

from __future__ import annotations

import mmap
import zipfile
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from roboeval.config.policy import SPEC_KEY
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import CheckpointError
from roboeval.policy.base import Model, PolicyFormat
from roboeval.policy.unsupported import describe_file

if TYPE_CHECKING:
    from roboeval.policy.checkpoint import Checkpoint

_PICKLE_PROTOCOL = b"\x80"
_KINDS_OF_ZIP = {"constants.pkl": "TorchScript", "archive_format": "pt2", "data.pkl": "pickle"}
"""By a name among its members. The first that is there counts."""


class TorchFormat(PolicyFormat):
    """Weights for the module that `policy.factory` builds, or a whole model."""

    backend = "torch"
    suffixes = (".safetensors", ".pt", ".pth", ".pt2", ".ckpt", ".bin", ".ts", ".jit")

    def recognises(self, path: Path, head: bytes) -> bool:
        return _kind(path, head) is not None

    def may_carry_spec(self, path: Path) -> bool:
        # Torch compresses neither a file's keys nor the names of its extra files.
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(SPEC_KEY.encode()) >= 0

    def load(self, checkpoint: Checkpoint, config: RolloutConfig) -> Model:
        path = checkpoint.path
        with path.open("rb") as file:
            kind = _kind(path, file.read(64))
        if kind in (None, "pickle") and (what := describe_file(path, kind == "pickle")):
            raise CheckpointError(what)
        from roboeval.policy.formats.torch_files import load_torch

        by_name = {".safetensors": "safetensors", ".pt2": "pt2"}.get(path.suffix, "pickle")
        return load_torch(path, kind or by_name, config)


def _kind(path: Path, head: bytes) -> str | None:
    if head[4:9] == b"\0\0\0\0{":  # The length of a JSON header, and its start.
        return "safetensors"
    if head.startswith(_PICKLE_PROTOCOL) and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        return "pickle"
    if not head.startswith(b"PK"):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            names = {PurePosixPath(name).name for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return None
    kind = next((kind for name, kind in _KINDS_OF_ZIP.items() if name in names), None)
    return "pt2" if path.suffix == ".pt2" and kind != "TorchScript" else kind
