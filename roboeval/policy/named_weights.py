"""`file.py:name@WEIGHTS`: a Python policy, with the file or folder of weights that it loads."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from roboeval.errors import CheckpointError
from roboeval.policy.checkpoint import Checkpoint

_TRAINING_STATE = ("training_state", "train_state", "__pycache__")


@dataclass(frozen=True, kw_only=True)
class WithWeights(Checkpoint):
    """A Python policy that is given a path to load. Those files are hashed, and give its step.

    Args:
        weights: The absolute path of a file or a folder.
    """

    weights: Path

    @property
    def reference(self) -> str:
        return f"{super().reference}@{self.weights}"

    @property
    def companions(self) -> list[Path]:
        if not self.weights.is_dir():
            return [self.weights]
        files = []
        for folder, subfolders, names in os.walk(self.weights, followlinks=True):
            # Results may be written beside the weights. Zarr's hidden files are part of them.
            subfolders[:] = [
                name
                for name in subfolders
                if not (name.startswith((".", "rollout-")) or name in (*_TRAINING_STATE, "sweep"))
            ]
            files += [Path(folder, name) for name in names]
        return sorted(file for file in files if file != self.path and file.is_file())

    @property
    def step(self) -> int | None:
        return Checkpoint(self.weights).step

    @property
    def name(self) -> str:
        if self.step is not None:
            inside = self.weights / "any" if self.weights.is_dir() else self.weights
            return f"step{self.step}{Checkpoint(inside).variant}"
        return self.weights.name if self.weights.is_dir() else self.weights.stem

    @property
    def training_run(self) -> Path:
        return Checkpoint(self.weights).training_run

    def check_downloaded(self) -> None:
        super().check_downloaded()
        if not self.weights.is_dir():
            Checkpoint(self.weights).check_downloaded()
        elif not self.companions:
            raise CheckpointError(f"{self.weights} holds no weights: it is empty.")
